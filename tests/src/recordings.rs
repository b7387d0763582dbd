//! What must hold for any recording, whatever is in it.

use std::{
    fs,
    io::{Read, Write},
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, read::MultiGzDecoder, write::GzEncoder};
use serde_json::{Value, json};

use crate::{pattern, podpath::Outcome, settings};

pub fn new_path() -> PathBuf {
    static NUMBER: AtomicU32 = AtomicU32::new(0);
    format!("/run/{}.gz", NUMBER.fetch_add(1, Ordering::Relaxed)).into()
}

/// Runs podpath in the test's empty network namespace, with none of the node's files.
pub fn offline(arguments: &str, files: &[&Path]) -> Result<Outcome> {
    Outcome::of(Command::new(&settings().podpath).args(arguments.split_whitespace()).args(files).output()?)
}

pub fn report(files: &[&Path]) -> Result<Value> {
    offline("report --format json", files)?.finding()
}

pub fn unpack(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    MultiGzDecoder::new(fs::File::open(path)?).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn list<'a>(document: &'a Value, field: &str) -> &'a [Value] {
    document[field].as_array().map_or(&[], Vec::as_slice)
}

/// Checks that the recording's report has the findings that were printed live, field for field, and no others.
pub fn must_replay(path: &Path, live: &[Value]) -> Result<()> {
    let report = report(&[path])?;
    ensure!(report["recordings"][0]["ending"] == "whole", "{}", report["recordings"]);
    let replayed = [list(&report, "findings"), list(&report, "passed")].concat();
    let is_alike = |one: &Value, other: &Value| {
        ["source", "destination", "cause", "culprit"].iter().all(|field| one[field] == other[field])
    };
    // A report has the latest figures of what has gone on, which need not have been printed.
    let is_printed = |finding: &Value| {
        let is_repeated = finding["connections"].as_u64() > Some(1);
        let is_remeasured = finding["cause"] == "packet-loss" || finding["cause"] == "slow-queue";
        let is_same = |printed: &Value| {
            let mut fields = finding.as_object().into_iter().flatten();
            fields.all(|(name, value)| {
                name == "connections" || name == "backends" && is_repeated || printed[name] == *value
            })
        };
        live.iter().any(|printed| is_same(printed) || is_remeasured && is_alike(printed, finding))
    };
    for finding in &replayed {
        ensure!(is_printed(finding), "only the recording gives:\n{}", pattern::show(finding));
    }
    for finding in live.iter().filter(|finding| finding["verdict"] != "delivered") {
        ensure!(
            replayed.iter().any(|other| is_alike(finding, other)),
            "the recording does not give:\n{}",
            pattern::show(finding)
        );
    }
    // Checking redaction doubles the time in a VM, so the basic tests leave it to the other kernels.
    if settings().basic { Ok(()) } else { must_survive_redaction(&[path], &report) }
}

/// Checks that the files, redacted together, give the same diagnosis and keep none of the lab's names and addresses.
pub fn must_survive_redaction(files: &[&Path], before: &Value) -> Result<()> {
    const SECRETS: [&[u8]; 14] = [
        b"shop",
        b"cart",
        b"orders",
        b"3f1c9a2b7d0",
        b"10.0.1.21",
        b"10.244.1.5",
        b"fd00:1::",
        b"fd00:244",
        &[10, 0, 1, 21],
        &[10, 96, 0, 20],
        &[0xfd, 0, 0x02, 0x44, 0, 1],
        &[172, 20, 0, 10],
        &[10, 244, 1, 5],
        &[2, 0, 0, 0, 0xee, 0x15],
    ];
    let copies: Vec<_> = files.iter().map(|_| new_path()).collect();
    let outputs: String = copies.iter().map(|copy| format!(" -o {}", copy.display())).collect();
    let outcome = offline(&format!("redact{outputs}"), files)?;
    ensure!(outcome.status == Some(0), "{outcome:#?}");
    for bytes in copies.iter().map(|copy| unpack(copy)) {
        let bytes = bytes?;
        for secret in SECRETS {
            // A random address can begin with a real one's digits.
            let is_longer = |next: u8| next.is_ascii_digit() && secret.starts_with(b"10.");
            let found = bytes
                .windows(secret.len() + 1)
                .position(|window| window.starts_with(secret) && !is_longer(window[secret.len()]));
            let around =
                found.map(|at| String::from_utf8_lossy(&bytes[at.saturating_sub(80)..bytes.len().min(at + 40)]));
            ensure!(around.is_none(), "{} is left in {around:?}", secret.escape_ascii());
        }
    }
    let after = report(&copies.iter().map(PathBuf::as_path).collect::<Vec<_>>())?;
    let pick = |items: &[Value], fields: &[&str]| -> Vec<Value> {
        items.iter().map(|item| fields.iter().map(|field| item[field].clone()).collect()).collect()
    };
    let outline = |finding: &Value| {
        let words = finding["summary"].as_str().map(|summary| summary.split(' ').count());
        let hops = pick(list(finding, "hops"), &["step", "basis", "rule", "mark", "reason", "place"]);
        json!([finding["verdict"], finding["cause"], words, pick(list(finding, "evidence"), &["basis"]), hops])
    };
    let outline = |report: &Value| {
        let findings: Vec<_> = list(report, "findings").iter().chain(list(report, "passed")).map(outline).collect();
        (findings, pick(list(report, "flows"), &["state", "packets", "cause"]))
    };
    ensure!(
        outline(before) == outline(&after),
        "redacting has changed\n{:#}\ninto\n{:#}",
        before["findings"],
        after["findings"]
    );
    Ok(())
}

/// Copies a recording, and lets `edit` change the copy's header.
pub fn copy_edited(path: &Path, copy: &Path, edit: impl FnOnce(&mut Value) -> Result<()>) -> Result<()> {
    let bytes = unpack(path)?;
    let [magic, header, blocks] = bytes.splitn(3, |&byte| byte == b'\n').collect::<Vec<_>>()[..] else {
        anyhow::bail!("the recording has no header")
    };
    let mut header: Value = serde_json::from_slice(header)?;
    edit(&mut header)?;
    let mut packer = GzEncoder::new(fs::File::create(copy)?, Compression::best());
    packer.write_all(&[magic, header.to_string().as_bytes(), blocks].join(&b'\n'))?;
    packer.finish()?;
    Ok(())
}

/// Makes a copy that seems to come from another machine, whose clocks are minutes off.
pub fn with_skew(path: &Path) -> Result<PathBuf> {
    const SKEW_NANOSECONDS: u64 = 437_000_000_000;
    let copy = new_path();
    copy_edited(path, &copy, |header| {
        let read = |field: &str| header["clock"][field].as_u64().context("the header has no clock");
        header["clock"] = json!({
            "unix_nanoseconds": read("unix_nanoseconds")? - SKEW_NANOSECONDS,
            "uptime_nanoseconds": read("uptime_nanoseconds")? + SKEW_NANOSECONDS,
            "boot": 1,
        });
        Ok(())
    })?;
    Ok(copy)
}
