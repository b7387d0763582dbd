//! A DNAT rule that is not kube-proxy's took a connection for a pod or Service somewhere else, where it failed.

use super::{Cause, Class};
use crate::{
    AppliedBy, Confidence, Culprit, Diagnosis, Effect, NamedRule, Task,
    case::Case,
    expected::{Namespaces, PeerRouting},
    flow::DropKind,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("foreign-dnat", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let request = if case.is_request() { &case.hops } else { return None };
    let (place, rule, basis) = request.iter().find_map(|hop| match &hop.by {
        Some(AppliedBy::NatRule { rule, basis, .. }) if !is_for_services_or_ports(rule) => {
            Some((&hop.name, rule, *basis))
        }
        _ => None,
    })?;
    // Anybody may forward one of the node's own ports. A pod's or a Service's address is already spoken for.
    let (state, asked) = (case.state, case.flow.tuple.dst);
    let namespaces = Namespaces::of(state);
    let is_remote_pod =
        PeerRouting::of(&namespaces, asked.address).is_some_and(|peers| peers.covers(&namespaces, asked.address));
    let is_spoken_for = case.flow.parties.service.is_some() || state.pod_at(asked.address).is_some() || is_remote_pod;
    let reached_nothing =
        case.vanished() || case.failure.answer.is_some() || case.drop_kind() == Some(DropKind::NeighbourUnresolved);
    if !reached_nothing || state.node.owns(asked.address) && !is_spoken_for {
        return None;
    }
    let confidence = if is_spoken_for { basis.into() } else { Confidence::Suspected };
    let culprit = Culprit::RewritingRule { place: place.clone(), rule: rule.clone() };
    Some(
        Diagnosis::new(case.verdict(), confidence, culprit)
            .so(Effect::SentElsewhere)
            .quick_fix(Task::ReviewRule(rule.clone())),
    )
}

/// kube-proxy's own, and those that publish a container's port on its node.
fn is_for_services_or_ports(rule: &NamedRule) -> bool {
    const CHAINS: [&str; 4] = ["KUBE-", "CNI-", "DOCKER", "cali-"];
    rule.table == "kube-proxy" || rule.chains.iter().any(|chain| CHAINS.iter().any(|start| chain.starts_with(start)))
}
