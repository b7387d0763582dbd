//! One of the two rules that every kernel starts with is gone, so its table is never tried.

use podpath_model::{Netns, RuleAction, TableId};

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Edit, RoutingRule, Verdict,
    case::{Case, RoutingDrop},
    expected::{PodLeg, RemoteLeg},
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_pod_leg: Some(of_pod),
    on_remote_leg: Some(of_way_out),
    ..Cause::new("missing-routing-rule", Class::Root)
};

const DEFAULT_RULES: [(TableId, u32); 2] = [(TableId::LOCAL, 0), (TableId::MAIN, 32766)];

/// The node found no route for a packet, and the table that was not tried has one.
fn explain(case: &Case) -> Option<Diagnosis> {
    let (node, drop) = (&case.state.node, RoutingDrop::of(case).filter(|drop| drop.onward.winner().is_none())?);
    let would_route = |rule: &RoutingRule| {
        node.routes.iter().any(|route| route.table == rule.table && route.dst.contains(&drop.key.dst))
    };
    let rule = missing(node, AddressFamily::of(drop.key.dst)).filter(would_route)?;
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, culprit(case.place(), rule)).so(case.dropped());
    Some(diagnosis.quick_fix(case.here(Edit::AddRule(rule))))
}

fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    let family = AddressFamily::of(leg.end.address);
    if let Some(rule) = missing(leg.inside, family) {
        return Some(leg.blame(culprit(leg.pod.label(), rule)).quick_fix(leg.in_pod(Edit::AddRule(rule))));
    }
    // The AWS CNI has rules of its own for the main table, and routing alone does not need the local one.
    let is_needed = |rule: &RoutingRule| match rule.table {
        TableId::LOCAL => leg.outward_route().next_hop().is_some_and(|gateway| leg.node().owns(gateway)),
        _ => leg.inward_route().winner().is_none(),
    };
    let rule = missing(leg.node(), family).filter(|rule| leg.routed_by().is_some() && is_needed(rule))?;
    Some(leg.blame(culprit(leg.node_name(), rule)).quick_fix(leg.on_node(Edit::AddRule(rule))))
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    // Without the local table the node answers no ARP, so nothing comes back.
    let is_needed = |rule: &RoutingRule| rule.table == TableId::LOCAL || leg.wire_route().winner().is_none();
    let rule = missing(leg.node(), AddressFamily::of(leg.wire_query().key.dst)).filter(is_needed)?;
    Some(leg.blame(culprit(leg.node_name(), rule)).quick_fix(leg.on_node(Edit::AddRule(rule))))
}

/// Either rule may have been moved to another priority.
fn missing(netns: &Netns, family: AddressFamily) -> Option<RoutingRule> {
    let of_family = || netns.rules.iter().filter(|rule| AddressFamily::of(rule.src.addr()) == family);
    // A kernel without policy routing lists no rules at all.
    of_family().next()?;
    let is_there = |table| {
        of_family().any(|rule| {
            rule.action == RuleAction::Lookup(table)
                && rule.src.prefix_len() == 0
                && rule.dst.is_none()
                && rule.mark.is_none()
        })
    };
    let has_routes = |table| netns.routes.iter().any(|route| route.table == table);
    let (table, priority) = DEFAULT_RULES.into_iter().find(|&(table, _)| has_routes(table) && !is_there(table))?;
    Some(RoutingRule { selector: None, family, table, priority })
}

fn culprit(place: String, rule: RoutingRule) -> Culprit {
    Culprit::MissingRule { place, rule }
}
