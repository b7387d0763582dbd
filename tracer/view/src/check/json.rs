//! `check` as JSON.

use podpath_analysis::{
    AddressFamily,
    check::{Check, Pattern, Presence, Problem, Symptom, Test, TestKind},
};
use serde::Serialize;

use super::words;
use crate::json::{FindingJson, document};

#[derive(Serialize)]
struct CheckJson<'a> {
    findings: Vec<FoundJson<'a>>,
    unexplained: Vec<UnexplainedJson<'a>>,
    nodes: Vec<NodeJson<'a>>,
    sampled: bool,
    checks: Vec<TestJson<'a>>,
}

#[derive(Serialize)]
struct FoundJson<'a> {
    #[serde(flatten)]
    finding: FindingJson<'a>,
    /// Only a cause's first finding has them.
    #[serde(flatten)]
    extent: Option<ExtentJson<'a>>,
}

#[derive(Serialize)]
struct UnexplainedJson<'a> {
    remark: &'a str,
    #[serde(flatten)]
    extent: ExtentJson<'a>,
}

#[derive(Serialize)]
struct ExtentJson<'a> {
    nodes: Vec<&'a str>,
    patterns: Vec<PatternJson>,
}

#[derive(Serialize)]
struct PatternJson {
    text: String,
    symptom: Symptom,
    traced: bool,
    /// Places in `checks`.
    checks: Vec<usize>,
}

#[derive(Serialize)]
struct NodeJson<'a> {
    name: &'a str,
    zone: Option<&'a str>,
    error: Option<&'a str>,
}

#[derive(Serialize)]
struct TestJson<'a> {
    kind: TestKind,
    source: &'a str,
    node: &'a str,
    eni: Option<u32>,
    destination: &'a str,
    destination_node: Option<&'a str>,
    family: AddressFamily,
    result: &'static str,
    detail: &'a str,
}

pub fn json(check: &Check) -> String {
    let found = |problem| {
        let mut extent = Some(extent(check, problem));
        problem.findings.iter().map(move |finding| FoundJson { finding: finding.into(), extent: extent.take() })
    };
    let unexplained =
        |problem| Some(UnexplainedJson { extent: extent(check, problem), remark: problem.remark.as_deref()? });
    let nodes = check.nodes.iter().filter_map(|node| {
        let error = match &node.presence {
            Presence::Running(_) => None,
            Presence::Failed(error) => Some(error.as_str()),
            Presence::NotAsked => return None,
        };
        Some(NodeJson { name: &node.name, zone: node.zone.as_deref(), error })
    });
    document(&CheckJson {
        findings: check.problems.iter().flat_map(found).collect(),
        unexplained: check.problems.iter().filter_map(unexplained).collect(),
        nodes: nodes.collect(),
        sampled: check.is_sampled,
        checks: check.tests.iter().map(|one| test(check, one)).collect(),
    })
}

fn extent<'a>(check: &'a Check, problem: &Problem) -> ExtentJson<'a> {
    let pattern = |one: &Pattern, traced| PatternJson {
        text: words::pattern(check, one),
        symptom: one.symptom,
        traced,
        checks: one.tests.clone(),
    };
    let traced = problem.patterns.iter().map(|one| pattern(one, true));
    ExtentJson {
        nodes: problem.nodes.iter().map(|&node| check.nodes[node].name.as_str()).collect(),
        patterns: traced.chain(problem.alike.iter().map(|one| pattern(one, false))).collect(),
    }
}

fn test<'a>(check: &'a Check, test: &'a Test) -> TestJson<'a> {
    let (from, to) = (&check.hosts[test.from], &check.hosts[test.to]);
    let result = match test {
        _ if test.is_denied => "denied",
        _ if test.has_failed() => "failed",
        _ if test.has_passed() => "passed",
        _ => "skipped",
    };
    TestJson {
        kind: test.kind,
        source: &from.label,
        node: &check.nodes[check.node_of_client(test)].name,
        eni: from.eni,
        destination: &to.label,
        destination_node: to.node.map(|node| check.nodes[node].name.as_str()),
        family: AddressFamily::of(test.source),
        result,
        detail: words::outcome(test),
    }
}
