//! Findings and reports as JSON.

mod finding;
mod policy;
mod statistics;
mod tried;

use std::io::{self, Read, Write};

use podpath_analysis::{Checked, Finding, FlowSummary, playback::Report};
use podpath_model::Feature;
use serde::Serialize;

pub(crate) use self::finding::FindingJson;
use self::statistics::{DnsJson, PairJson};
use super::clean::is_unsafe;

pub(crate) fn document(value: &impl Serialize) -> String {
    inert(serde_json::to_string_pretty(value).expect("it has only text keys"))
}

pub fn finding(finding: &Finding) -> String {
    document(&FindingJson::from(finding))
}

pub fn finding_line(finding: &Finding) -> String {
    line(&FindingJson::from(finding))
}

/// A line for each flow, after a comma.
pub fn flow_lines(flows: &[FlowSummary]) -> String {
    const USUAL_LINE_BYTES: usize = 400;
    let mut lines = Vec::with_capacity(flows.len() * USUAL_LINE_BYTES);
    for flow in flows {
        lines.extend_from_slice(b",\n    ");
        serde_json::to_writer(&mut lines, flow).expect("it has only text keys");
    }
    inert(String::from_utf8(lines).expect("JSON is text"))
}

fn line(value: &impl Serialize) -> String {
    inert(serde_json::to_string(value).expect("it has only text keys"))
}

pub fn list(findings: &[Finding], doctor: Option<(&[Feature], Checked)>) -> String {
    #[derive(Serialize)]
    struct List<'a> {
        findings: Vec<FindingJson<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        kernel: Option<&'a [Feature]>,
        #[serde(skip_serializing_if = "Option::is_none")]
        checked: Option<Checked>,
    }
    let (kernel, checked) = doctor.unzip();
    document(&List { findings: findings.iter().map(Into::into).collect(), kernel, checked })
}

/// `flows` has the [`flow_lines`], which can be too many to hold in memory.
pub fn report(report: &Report, mut flows: impl Read, out: &mut impl Write) -> io::Result<()> {
    #[derive(Serialize)]
    struct Head<'a, F, P, R> {
        findings: &'a F,
        omitted_findings: u64,
        passed: &'a P,
        recordings: &'a R,
        pairs: Vec<PairJson<'a>>,
        dns: DnsJson<'a>,
    }
    let Report { findings, passed, recordings, omitted, .. } = report;
    let findings: &Vec<_> = &findings.iter().map(FindingJson::from).collect();
    let passed: &Vec<_> = &passed.iter().map(|finding| FindingJson::from(&**finding)).collect();
    let (pairs, dns) = (report.pairs.iter().map(Into::into).collect(), (&report.dns).into());
    let head = document(&Head { findings, omitted_findings: *omitted, passed, recordings, pairs, dns });
    write!(out, "{},\n  \"flows\": [", head.strip_suffix('}').unwrap_or(&head).trim_end())?;
    let mut first_comma = flows.by_ref().take(1);
    io::copy(&mut first_comma, &mut io::sink())?;
    io::copy(&mut flows, out)?;
    writeln!(out, "\n  ]\n}}")
}

/// JSON escapes only the ASCII controls, and terminals obey others too.
fn inert(json: String) -> String {
    if json.is_ascii() && !json.contains('\x7f') {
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
