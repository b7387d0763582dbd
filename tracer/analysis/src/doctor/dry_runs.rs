//! The faults that only a packet's way through the firewall and the routes shows.

use std::sync::Arc;

use podpath_model::{DropSite, FirewallTable, NodeState, PacketEvent, Point, Record};

use super::trials::{self, Trial, is_outside};
use crate::{
    Basis, Confidence, Culprit, Destination, Evidence, Fact, Finding, Outcome,
    case::{Case, NodeCase},
    dry_run::{self, Trip},
    explain, firewall,
    flow::{Direction, End, Failure, FailureKind, Flow, Flows, Path},
};

/// One lost jump breaks every Service, and a few of them say enough.
const MAX_OF_A_CAUSE: usize = 3;

/// Adds the faults that are not among the findings yet.
pub fn add_faults(node: NodeCase, findings: &mut Vec<Finding>) {
    let Some(ruleset) = node.snapshot.ruleset.value() else { return };
    // A recording lists only the Services that had traffic, and must give the same findings.
    let mut state = node.state.clone();
    let entries = ruleset.tables.iter().flat_map(FirewallTable::service_entries);
    state.apply(&Record::Services(entries.map(|(service, _)| service).collect()));

    for trial in trials::choose(node) {
        let Some(fault) = first_fault(&state, trial) else { continue };
        let of_cause = findings.iter().filter(|known| known.cause == fault.cause).count();
        if of_cause < MAX_OF_A_CAUSE && findings.iter().all(|known| !is_same_fault(&known.culprit, &fault.culprit)) {
            findings.push(fault);
        }
    }
}

fn is_same_fault(one: &Culprit, other: &Culprit) -> bool {
    match (one, other) {
        (Culprit::MissingSnat { purpose, .. }, Culprit::MissingSnat { purpose: other, .. }) => purpose == other,
        _ => one == other,
    }
}

fn first_fault(state: &NodeState, trial: Trial) -> Option<Finding> {
    let (tuple, no_flows) = (trial.connection.tuple, Flows::default());
    let mut flow = Flow::made_up(tuple, state);
    for Trip { direction, path, .. } in dry_run::run(state, trial.connection, None) {
        let path = Arc::new(path);
        flow.add_made_up(direction, &path, state);
        if path.end != End::Dropped && !trial.is_thorough {
            continue;
        }
        let path = at_closed_port(state, direction, &path).map_or(path, Arc::new);
        let failure = Failure { kind: FailureKind::of_silence(&path), direction, path, answer: None, is_over: false };
        let mut case = Case::new(state, &no_flows, &flow, &failure);
        case.is_dry_run = true;
        let finding = explain::failure(case);
        if is_fault(&finding, is_outside(tuple.src.address) || is_outside(tuple.dst.address)) {
            return Some(as_supposed(finding, state, trial));
        }
    }
    None
}

/// The request with the drop that it would meet, if it has arrived where nothing listens.
fn at_closed_port(state: &NodeState, direction: Direction, path: &Path) -> Option<Path> {
    let last = path.last();
    let port = last.conntrack.filter(|_| direction == Direction::Request && path.end == End::Arrived)?.reply.src.port;
    let mut listeners = state.snapshot(last.netns?)?.listeners.value()?.iter();
    if listeners.any(|listener| (listener.protocol, listener.endpoint.port) == (last.packet.tuple.protocol, port)) {
        return None;
    }
    let site = DropSite { reason: Some("NO_SOCKET".into()), ..DropSite::default() };
    let events = path.events().cloned().chain([PacketEvent { point: Point::Drop(site), ..last.clone() }]);
    Some(Path::made_of(events.collect(), End::Dropped))
}

/// Much of what stops a packet is meant to: a network policy, a closed port, a firewall against the outside.
fn is_fault(finding: &Finding, is_with_outside: bool) -> bool {
    let is_unmeant = match &finding.culprit {
        Culprit::FirewallRule { place, rule } => {
            // A pod may allow only some traffic, as one with a VPN does.
            let names_address =
                rule.rule.as_ref().is_some_and(|(_, rule)| firewall::ranges_named(rule).next().is_some());
            !is_with_outside
                && rule.owner.is_none_or(|owner| !owner.is_clusters())
                && (*place == finding.node || names_address)
        }
        Culprit::Route { .. } => !is_with_outside || finding.advice.commands().next().is_some(),
        Culprit::RewritingRule { .. }
        | Culprit::NotrackRule { .. }
        | Culprit::MissingFirewallRule { .. }
        | Culprit::MissingSetMember { .. }
        | Culprit::MissingSnat { .. }
        | Culprit::MissingServiceRule { .. }
        | Culprit::Sysctl { .. } => true,
        _ => false,
    };
    is_unmeant && finding.verdict.is_failure() && finding.confidence > Confidence::Suspected
}

/// Takes away every claim to have seen something.
fn as_supposed(mut finding: Finding, state: &NodeState, trial: Trial) -> Finding {
    for hop in &mut finding.hops {
        (hop.basis, hop.seen_by, hop.microseconds, hop.link) = (Basis::Inferred, None, None, None);
    }
    finding.evidence.retain(|evidence| evidence.basis == Basis::Inferred);
    finding.evidence.push(Evidence { basis: Basis::Inferred, fact: Fact::DryRun });
    let tuple = trial.connection.tuple;
    if is_outside(tuple.src.address) {
        finding.source = "outside".to_owned();
    }
    if let Destination::Address(asked) = &mut finding.destination {
        asked.address.port = asked.address.port.filter(|&port| port != trials::ANY_PORT);
    }
    if is_outside(tuple.dst.address) {
        finding.destination = Destination::AsTyped("outside".to_owned());
    }
    Finding {
        confidence: Confidence::Inferred,
        outcome: Outcome::DryRun,
        time: state.now,
        wall_time: state.clock.wall(state.now),
        changes: Vec::new(),
        missing_probes: Vec::new(),
        ..finding
    }
}
