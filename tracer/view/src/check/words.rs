//! The sentences of `check`.

use std::collections::{BTreeMap, BTreeSet};

use podpath_analysis::{
    AddressFamily,
    check::{Check, Pattern, Place, Presence, Problem, Role, Side, Symptom, Test, TestKind},
};
use podpath_model::connectivity::Outcome;

use crate::words::{self, counted};

const MAX_NAMES: usize = 5;

pub fn kind(kind: TestKind) -> &'static str {
    match kind {
        TestKind::Gateway => "the gateway",
        TestKind::SameNode => "pods on the same node",
        TestKind::OtherPod => "pods on other nodes",
        TestKind::OtherNode => "other nodes",
        TestKind::DnsReplica => "DNS replicas",
        TestKind::Dns => "DNS",
        TestKind::ApiServer => "the API server",
        TestKind::Outside => "the outside",
    }
}

pub fn outcome(test: &Test) -> &str {
    match &test.outcome {
        _ if test.is_denied => "a NetworkPolicy denies it",
        Outcome::Passed { at_full_size: true } => "passed, at full size too",
        Outcome::Passed { .. } => "passed",
        Outcome::Lossy => "some tries failed",
        Outcome::Silent => "no answer",
        Outcome::LargeRequestLost => "a full-size packet is lost",
        Outcome::LargeReplyLost => "a full-size reply is lost",
        Outcome::Failed(text) | Outcome::NotMade(text) => text,
    }
}

/// "traffic between nodes fails, to and from pods on secondary ENIs (12 tests)".
pub fn pattern(check: &Check, pattern: &Pattern) -> String {
    let sided = |side, what: &str| match side {
        Side::Either => format!(", to and from {what}"),
        Side::Client => format!(", from {what}"),
        Side::Server => format!(", to {what}"),
    };
    let node = |node: usize| &check.nodes[node].name;
    let host = |host: usize| match &check.hosts[host] {
        host if host.role == Role::Node => format!("{} itself", host.label),
        host => match (host.node, host.eni) {
            (Some(on), Some(number @ 1..)) => format!("{} (on ENI {number} of {})", host.label, node(on)),
            (Some(on), _) => format!("{} (on {})", host.label, node(on)),
            (None, _) => host.label.clone(),
        },
    };
    let place = match pattern.place {
        Place::Everywhere if pattern.is_across_nodes => String::new(),
        Place::Everywhere => ", wherever it was tried".to_owned(),
        Place::Pods(side) => sided(side, "pods"),
        Place::SecondaryEnis(side) => sided(side, "pods on secondary ENIs"),
        Place::AcrossZones => ", from one zone to another".to_owned(),
        Place::Node(index, side) => sided(side, node(index)),
        Place::Zone(index, side) => {
            sided(side, &format!("the zone {}", check.nodes[index].zone.as_deref().unwrap_or("?")))
        }
        Place::Host(index, side) => sided(side, &host(index)),
        Place::BetweenNodes(one, other) => format!(", between {} and {}", node(one), node(other)),
        Place::BetweenHosts(from, to) => format!(", from {} to {}", host(from), host(to)),
    };
    let family = match pattern.family {
        Some(AddressFamily::Ipv4) => "IPv4 ",
        Some(AddressFamily::Ipv6) => "IPv6 ",
        None => "",
    };
    let to = match pattern.kind {
        Some(to) => format!(" to {}", kind(to)),
        None if pattern.is_across_nodes => " that leaves its node".to_owned(),
        None => String::new(),
    };
    let symptom = match pattern.symptom {
        Symptom::Unreachable => "fails",
        Symptom::Size => "loses full-size packets",
        Symptom::Loss => "fails at times",
    };
    format!("{family}traffic{to} {symptom}{place} ({})", counted(pattern.tests.len() as u32, "test"))
}

/// "12 of 40 nodes: table 2 has no route".
pub fn heading(check: &Check, problem: &Problem) -> String {
    let Some(first) = problem.findings.first() else {
        let what = problem.patterns.first().or(problem.alike.first()).map(|first| pattern(check, first));
        return format!("No cause found: {}", what.unwrap_or_else(|| node_names(check, &problem.nodes)));
    };
    let place = match asked_nodes(check) {
        all if all > 1 && problem.nodes.len() > 1 => format!("{} of {all} nodes", problem.nodes.len()),
        _ => first.node.clone(),
    };
    let what = words::culprit_clause(first).unwrap_or_else(|| words::headline(first));
    // The network between two nodes is on neither.
    if first.culprit.is_off_node() { what } else { format!("{place}: {what}") }
}

/// What belongs under a problem's heading, by label.
pub fn details(check: &Check, problem: &Problem) -> [(&'static str, Vec<String>); 4] {
    let of_patterns = |patterns: &[Pattern]| {
        let shown = patterns.iter().take(MAX_NAMES).map(|one| pattern(check, one));
        shown.chain(more(patterns.len())).collect::<Vec<_>>()
    };
    let alike = |first| match problem.alike.len() {
        1 => pattern(check, first),
        count => format!("{count} more patterns of that form, such as: {}", pattern(check, first)),
    };
    let has_own_heading = !problem.findings.is_empty();
    let others = problem.findings.iter().skip(1);
    let also = others.take(MAX_NAMES).map(|other| format!("on {}: {}", other.node, words::summary(other)));
    [
        (
            "Nodes",
            Vec::from_iter((has_own_heading && problem.nodes.len() > 1).then(|| node_names(check, &problem.nodes))),
        ),
        ("Pattern", if has_own_heading { of_patterns(&problem.patterns) } else { Vec::new() }),
        ("Not traced", Vec::from_iter(problem.alike.first().map(alike))),
        ("Also", also.chain(more(problem.findings.len().saturating_sub(1))).collect()),
    ]
}

fn more(count: usize) -> Option<String> {
    (count > MAX_NAMES).then(|| format!("and {} more", count - MAX_NAMES))
}

fn node_names(check: &Check, nodes: &BTreeSet<usize>) -> String {
    let names: Vec<_> = nodes.iter().take(MAX_NAMES).map(|&node| check.nodes[node].name.as_str()).collect();
    [names.join(", ")].into_iter().chain(more(nodes.len())).collect::<Vec<_>>().join(" ")
}

fn asked_nodes(check: &Check) -> usize {
    check.nodes.iter().filter(|node| !matches!(node.presence, Presence::NotAsked)).count()
}

/// What passed, and what was not tested, by label.
pub fn coverage(check: &Check) -> [(&'static str, Vec<String>); 3] {
    let mut by_kind = BTreeMap::<_, (usize, usize)>::new();
    for test in check.tests.iter().filter(|test| test.has_passed() || test.has_failed()) {
        let (passed, made) = by_kind.entry(test.kind).or_default();
        (*passed, *made) = (*passed + usize::from(test.has_passed()), *made + 1);
    }
    let share = |(&of, &(passed, made)): (_, &(usize, usize))| match passed {
        0 => None,
        _ if passed == made => Some(kind(of).to_owned()),
        _ => Some(format!("{} ({passed} of {made})", kind(of))),
    };
    let mut passed: Vec<_> = by_kind.iter().filter_map(share).collect();
    let large = check.tests.iter().filter(|test| test.outcome == Outcome::Passed { at_full_size: true }).count();
    let too_large = check.tests.iter().filter(|test| Symptom::of(test) == Some(Symptom::Size)).count();
    passed.extend((large > 0).then(|| match too_large {
        0 => "full-size packets both ways".to_owned(),
        _ => format!("full-size packets ({large} of {})", large + too_large),
    }));

    let denied: BTreeSet<_> = check.tests.iter().filter(|test| test.is_denied).map(|test| test.kind).collect();
    let denied = (!denied.is_empty()).then(|| {
        let count = counted(check.tests.iter().filter(|test| test.is_denied).count() as u32, "test");
        let kinds: Vec<_> = denied.into_iter().map(kind).collect();
        format!("{count}, to {}. A NetworkPolicy says so, and that is no fault.", kinds.join(", "))
    });
    [
        ("Passed", Vec::from_iter((!passed.is_empty()).then(|| passed.join(", ")))),
        ("Denied", Vec::from_iter(denied)),
        ("Not tested", gaps(check)),
    ]
}

fn gaps(check: &Check) -> Vec<String> {
    let mut by_reason = BTreeMap::<_, BTreeSet<_>>::new();
    let with_pods: BTreeSet<_> =
        check.hosts.iter().filter(|host| host.role == Role::Delegate).filter_map(|host| host.node).collect();
    for (index, node) in check.nodes.iter().enumerate() {
        let reason = match &node.presence {
            Presence::Failed(error) => error,
            Presence::Running(_) if !with_pods.contains(&index) => {
                "no pod there can be tested from. `kubectl podpath check --test-pods` starts some"
            }
            _ => continue,
        };
        by_reason.entry(reason).or_default().insert(index);
    }
    let of_nodes =
        by_reason.iter().take(MAX_NAMES).map(|(reason, nodes)| format!("{}: {reason}", node_names(check, nodes)));
    let mut gaps: Vec<_> = of_nodes.chain(more(by_reason.len())).collect();
    let unknown = [TestKind::OtherPod, TestKind::Dns, TestKind::ApiServer].into_iter();
    let unknown: Vec<_> = unknown.filter(|&of| check.tests.iter().all(|test| test.kind != of)).map(kind).collect();
    if check.has_tested_pods() && !unknown.is_empty() {
        gaps.push(format!("{}: no address is known", unknown.join(", ")));
    }
    let mut not_made = BTreeMap::<_, u32>::new();
    for test in check.tests.iter().filter(|test| matches!(test.outcome, Outcome::NotMade(_))) {
        *not_made.entry(outcome(test)).or_default() += 1;
    }
    gaps.extend(
        not_made.into_iter().take(MAX_NAMES).map(|(reason, count)| format!("{}: {reason}", counted(count, "test"))),
    );
    gaps
}

/// The last line.
pub fn totals(check: &Check) -> String {
    let made = check.tests.iter().filter(|test| !matches!(test.outcome, Outcome::NotMade(_))).count();
    let failed = check.tests.iter().filter(|test| test.has_failed()).count();
    let running = check.nodes.iter().filter(|node| node.inventory().is_some()).count();
    let sampled = if check.is_sampled { ", on a sample of the pairs" } else { "" };
    let extent = format!("{} from {}", counted(made as u32, "test"), counted(running as u32, "node"));
    match check.problems.len() {
        0 => format!("No fault was found in {extent}{sampled}."),
        count => format!("{}. {failed} of {extent} failed{sampled}.", counted(count as u32, "problem")),
    }
}
