//! Findings and reports as JSON.

use std::io::{self, Read, Write};

use podpath_analysis::{Finding, playback::Report};
use podpath_model::Feature;
use serde::Serialize;

use super::clean::is_unsafe;

pub fn document(value: &impl Serialize) -> String {
    inert(serde_json::to_string_pretty(value).expect("it has only text keys"))
}

pub fn line(value: &impl Serialize) -> String {
    inert(serde_json::to_string(value).expect("it has only text keys"))
}

pub fn list(findings: &[Finding], kernel: Option<&[Feature]>) -> String {
    let mut list = serde_json::json!({ "findings": findings });
    if let Some(kernel) = kernel {
        list["kernel"] = serde_json::json!(kernel);
    }
    document(&list)
}

/// `flows` has a [`line`] for each, with commas between. They can be too many to hold in memory.
pub fn report(report: &Report, mut flows: impl Read, out: &mut impl Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Head<'a, F, P, R> {
        findings: &'a F,
        omitted_findings: u64,
        passed: &'a P,
        recordings: &'a R,
    }
    let Report { findings, passed, recordings, omitted, .. } = report;
    let head = document(&Head { findings, omitted_findings: *omitted, passed, recordings });
    write!(out, "{},\n  \"flows\": [", head.trim_end_matches('}').trim_end())?;
    io::copy(&mut flows, out)?;
    writeln!(out, "\n  ]\n}}")
}

/// JSON escapes only the ASCII controls, and terminals obey others too.
fn inert(json: String) -> String {
    if json.bytes().all(|byte| byte < 0x7f) {
        return json;
    }
    let escape = |character: char| {
        if is_unsafe(character) && character != '\n' {
            format!("\\u{:04x}", u32::from(character))
        } else {
            character.to_string()
        }
    };
    json.chars().map(escape).collect()
}
