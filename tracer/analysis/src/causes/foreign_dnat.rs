//! A DNAT rule that is not kube-proxy's took a connection somewhere else, where it failed.

use podpath_model::Point;

use super::{Cause, Class};
use crate::{
    AppliedBy, Confidence, Culprit, Diagnosis, Effect, Hop, HopStep, NamedRule, Task, Verdict,
    case::Case,
    datapaths::{cilium, mesh},
    expected::{Namespaces, PeerRouting},
    flow::DropKind,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), misdirects: true, ..Cause::new("foreign-dnat", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let request = if case.is_request() && !case.has_worked() { &case.hops } else { return None };
    let Some(named) = first_rule(request) else { return on_another_host(case) };
    // A mesh's redirect is meant, and removing it would take the pod's protection away.
    if mesh::servers_proxy(case.state, case.flow).is_some() {
        return None;
    }
    let is_spoken_for = is_spoken_for(case);
    // Anybody may forward one of the node's own ports.
    if !is_spoken_for && case.state.node.owns(case.flow.tuple.dst.address) {
        return None;
    }
    let confidence = match case.drop_kind() {
        Some(DropKind::NoSocket | DropKind::TcpLookup | DropKind::NeighbourUnresolved | DropKind::LocalSource) => {
            Confidence::Inferred
        }
        Some(DropKind::Qdisc | DropKind::CpuBacklog | DropKind::ListenOverflow | DropKind::ReceiveBufferFull) => {
            return None;
        }
        // A rule for an outside address is likely meant, and then a filter or route in its way is what to change.
        Some(_) if is_spoken_for || super::no_such_pod::explain(case).is_some() || cilium::knows_no_such_pod(case) => {
            Confidence::Inferred
        }
        Some(_) => return None,
        None if case.failure.answer.is_some() => Confidence::Inferred,
        None if !case.vanished() => return None,
        None if is_spoken_for && !case.is_dry_run => Confidence::Inferred,
        None => Confidence::Suspected,
    };
    Some(blame(named, case.verdict(), confidence))
}

/// The first such rule on a request's way, and its place.
pub fn first_rule(request: &[Hop]) -> Option<(&str, &NamedRule)> {
    request.iter().find_map(|hop| Some((&*hop.name, foreign_rule(hop)?)))
}

pub fn blame((place, rule): (&str, &NamedRule), verdict: Verdict, confidence: Confidence) -> Diagnosis {
    let culprit = Culprit::RewritingRule { place: place.to_owned(), rule: rule.clone().into() };
    Diagnosis::new(verdict, confidence, culprit)
        .so(Effect::SentElsewhere)
        .quick_fix(Task::ReviewRule(rule.clone().into()))
}

/// A request for a pod has left the node, and come back with another destination. A load balancer does that to its own
/// address by design, but nothing should to a pod's.
fn on_another_host(case: &Case) -> Option<Diagnosis> {
    let (state, asked) = (case.state, case.flow.tuple.dst.address);
    let mut events = case.failure.path.events().filter(|event| event.netns == Some(state.node.id));
    events.find(|event| {
        matches!(event.point, Point::Transmit(_))
            && state.is_at_uplink(event)
            && event.packet.tuple.dst.address == asked
    })?;
    let back = events.find(|event| matches!(event.point, Point::Receive(_)) && state.is_at_uplink(event))?;
    let is_for_pod = case.flow.parties.service.is_none() && is_spoken_for(case);
    (is_for_pod && back.packet.tuple.dst.address != asked).then(|| {
        Diagnosis::new(case.verdict(), Confidence::Inferred, Culprit::DnatElsewhere { address: asked })
            .so(Effect::SentElsewhere)
            .quick_fix(Task::TraceThere(asked))
    })
}

/// The rule that changed the destination here, unless it is kube-proxy's, a proxy's, or publishes a container's port.
fn foreign_rule(hop: &Hop) -> Option<&NamedRule> {
    const CHAINS: [&str; 4] = ["KUBE-", "CNI-", "DOCKER", "cali-"];
    let (HopStep::Dnat { to, .. }, Some(AppliedBy::NatRule { rule, .. })) = (&hop.step, &hop.by) else { return None };
    let is_known = rule.table == "kube-proxy"
        || rule.chains.iter().any(|chain| CHAINS.iter().any(|start| chain.starts_with(start)));
    let is_to_proxy = to.address.ip.is_loopback() && hop.place == crate::PlaceKind::Pod;
    (!is_known && !is_to_proxy).then_some(rule)
}

/// Whether the client asked for a Service or a pod.
pub fn is_spoken_for(case: &Case) -> bool {
    let (state, asked) = (case.state, case.flow.tuple.dst.address);
    let namespaces = Namespaces::of(state);
    let is_remote_pod = PeerRouting::of(&namespaces, asked).is_some_and(|peers| peers.covers(&namespaces, asked));
    case.flow.parties.service.is_some()
        || state.pod_at(asked).is_some()
        || state.pod_name(asked).is_some()
        || is_remote_pod
}
