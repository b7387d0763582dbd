//! Findings as JSON.

use super::clean::is_unsafe;
use crate::{diagnose::Finding, trace::Feature};

pub fn document(finding: &Finding) -> String {
    inert(&serde_json::to_string_pretty(finding).expect("a finding has only text keys"))
}

pub fn list(findings: &[Finding], kernel: Option<&[Feature]>) -> String {
    let mut document = serde_json::json!({ "findings": findings });
    if let Some(kernel) = kernel {
        document["kernel"] = serde_json::json!(kernel);
    }
    inert(&format!("{document:#}"))
}

pub fn line(finding: &Finding) -> String {
    inert(&serde_json::to_string(finding).expect("a finding has only text keys"))
}

/// JSON escapes only the ASCII controls, and terminals obey others too.
fn inert(json: &str) -> String {
    let escape = |character: char| {
        if is_unsafe(character) && character != '\n' {
            format!("\\u{:04x}", u32::from(character))
        } else {
            character.to_string()
        }
    };
    json.chars().map(escape).collect()
}
