//! The answer of `doctor` for a whole cluster.

use std::collections::BTreeSet;

use podpath_analysis::Finding;
use serde::Serialize;

use super::{clean, counted, json, json::FindingJson, text};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    Broken,
    Unexamined,
    Healthy,
}

#[derive(Serialize)]
pub struct Checkup {
    pub name: String,
    pub condition: Condition,
    pub causes: BTreeSet<&'static str>,
    /// Why it could not be examined.
    pub error: Option<String>,
}

pub fn json(nodes: &[Checkup], findings: &[Finding]) -> String {
    let findings: Vec<_> = findings.iter().map(FindingJson::from).collect();
    json::document(&serde_json::json!({ "nodes": nodes, "findings": findings }))
}

/// The table comes last, where the eye is. Healthy nodes are only counted.
pub fn text(nodes: &[Checkup], findings: &[Finding], width: usize, verbose: bool) -> String {
    let mut ailing: Vec<_> = nodes.iter().filter(|node| node.condition != Condition::Healthy).collect();
    ailing.sort_by_key(|node| node.condition);
    let name_width = ailing.iter().map(|node| node.name.len()).max().unwrap_or(0);
    let row = |node: &&Checkup| {
        let (word, detail) = match &node.error {
            Some(error) => ("UNEXAMINED", error.clone()),
            None => ("BROKEN", node.causes.iter().copied().collect::<Vec<_>>().join(", ")),
        };
        format!("{word:10}  {:name_width$}  {}\n", clean(&node.name), clean(&detail))
    };
    let details = if findings.is_empty() { String::new() } else { text::list(findings, None, width, verbose) + "\n\n" };
    let (rows, all) = (ailing.iter().map(row).collect::<String>(), counted(nodes.len() as u32, "node"));
    format!("{details}{rows}No fault shows on {} of {all}.", nodes.len() - ailing.len())
}
