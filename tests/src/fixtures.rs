//! Keeps the tests' recordings, each with its findings, so that the analysis can be tested without a kernel.

use std::{cell::RefCell, collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::{recordings, scenario::has_kprobes, settings};

/// The fields of a finding that do not depend on its wording.
const STABLE_FIELDS: [&str; 8] =
    ["verdict", "cause", "source", "destination", "backend", "protocol", "node", "connections"];

struct Naming {
    prefix: String,
    /// How many recordings of each kind have been kept under this prefix.
    counts: BTreeMap<&'static str, u32>,
}

thread_local! {
    /// Each test has a thread of its own. One that sets no name keeps no fixtures.
    static NAMING: RefCell<Option<Naming>> = const { RefCell::new(None) };
}

/// From now on, this thread's fixtures have names that begin with `prefix`.
pub fn name_after(prefix: &str) {
    NAMING.set(Some(Naming { prefix: prefix.to_owned(), counts: BTreeMap::new() }));
}

/// `PREFIX.KIND`, then `PREFIX.KIND-2` and so on.
fn next_name(kind: &'static str) -> Option<String> {
    NAMING.with_borrow_mut(|naming| {
        let Naming { prefix, counts } = naming.as_mut()?;
        let count = counts.entry(kind).or_default();
        *count += 1;
        let number = if *count == 1 { String::new() } else { format!("-{count}") };
        let kernel = if has_kprobes() { ".kprobes" } else { "" };
        Some(format!("{prefix}.{kind}{number}{kernel}"))
    })
}

/// Does nothing without `--fixtures`. The files are reported together, in this order.
pub fn keep(kind: &'static str, files: &[&Path]) -> Result<()> {
    let Some(parent) = &settings().fixtures else { return Ok(()) };
    let Some(name) = next_name(kind) else { return Ok(()) };
    let folder = parent.join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;

    let mut copies = Vec::new();
    for (index, file) in files.iter().enumerate() {
        let copy = folder.join(format!("{}.gz", index + 1));
        recordings::copy_edited(file, &copy, shorten_kernel_release)?;
        copies.push(copy);
    }
    let report = recordings::report(&copies.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
    let outlines = |field| recordings::list(&report, field).iter().map(outline).collect::<Vec<_>>();
    let findings = json!({"findings": outlines("findings"), "passed": outlines("passed")});
    Ok(fs::write(folder.join("findings.json"), format!("{findings:#}\n"))?)
}

/// What follows the version number can identify the machine that made the recording.
fn shorten_kernel_release(header: &mut Value) -> Result<()> {
    let kernel = &mut header["versions"]["kernel"];
    let release = kernel.as_str().context("the header names no kernel")?;
    *kernel = release.split(['-', '+']).next().into();
    Ok(())
}

fn outline(finding: &Value) -> Value {
    let mut outline = Map::new();
    for field in STABLE_FIELDS {
        if let Some(value) = finding.get(field) {
            outline.insert(field.to_owned(), value.clone());
        }
    }
    outline.insert("hops".to_owned(), recordings::list(finding, "hops").iter().map(hop_line).collect());
    outline.into()
}

/// As in `request n1 out eth0` and `request n1 dnat 172.20.0.10:80 10.0.2.20:8080`.
fn hop_line(hop: &Value) -> String {
    let fields = ["direction", "name", "step", "device", "from", "to"];
    fields.iter().filter_map(|field| hop[field].as_str()).collect::<Vec<_>>().join(" ")
}
