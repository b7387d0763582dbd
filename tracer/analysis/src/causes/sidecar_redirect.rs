//! A rule in the client's pod hands the connection to a proxy there, which accepts it whether or not the target exists.

use podpath_model::{Endpoint, NetnsId, NodeState, Protocol, SocketOutcome};

use super::{Cause, Class};
use crate::{
    Address, Confidence, Culprit, Diagnosis, Effect, Note, Task, Verdict,
    case::{Case, FlowCase, ProbeCase},
    datapaths::mesh,
    flow,
    flow::Flow,
    names::netns_name,
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_flow: Some(describe),
    on_probe: Some(untraced),
    ..Cause::new("sidecar-redirect", Class::Root)
};

/// The proxy has not started.
fn explain(case: &Case) -> Option<Diagnosis> {
    if !case.is_request() || case.failure.answer.is_none() || !flow::found_no_tcp_socket(case.last()) {
        return None;
    }
    let (netns, proxy) = redirection(case.state, case.flow)?;
    let diagnosis = Diagnosis::new(Verdict::Refused, Confidence::Proven, culprit(case.state, netns, Some(proxy)));
    Some(diagnosis.note(Note::ProxyNotListening).quick_fix(Task::StartProxy))
}

fn describe(case: &FlowCase) -> Option<Diagnosis> {
    let (netns, proxy) = redirection(case.state, case.flow).filter(|_| case.is_answered())?;
    Some(not_tested(Confidence::Proven, culprit(case.state, netns, Some(proxy))))
}

/// With no packet to go by, a redirect anywhere in the pod's rules is reason enough for doubt.
fn untraced(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Untraced { state, attempt, outcome: SocketOutcome::Answered } = case else { return None };
    let is_from_pod = attempt.protocol == Protocol::Tcp && attempt.netns != state.node.id;
    let ruleset = state.snapshot(attempt.netns)?.ruleset.value()?;
    (is_from_pod && mesh::has_redirect(ruleset))
        .then(|| not_tested(Confidence::Suspected, culprit(state, attempt.netns, None)))
}

fn not_tested(confidence: Confidence, culprit: Culprit) -> Diagnosis {
    Diagnosis::new(Verdict::Unknown, confidence, culprit).so(Effect::TargetNotTested).quick_fix(Task::TestThroughProxy)
}

fn culprit(state: &NodeState, netns: NetnsId, proxy: Option<Endpoint>) -> Culprit {
    let ruleset = state.snapshot(netns).and_then(|snapshot| snapshot.ruleset.value());
    Culprit::Proxy {
        place: netns_name(state, netns),
        address: proxy.map(|proxy| Address::of(proxy, Protocol::Tcp)),
        mesh: ruleset.and_then(|ruleset| mesh::recognise(ruleset)),
    }
}

/// The client's namespace and the proxy's address, if a TCP connection to elsewhere was turned back into that namespace.
fn redirection(state: &NodeState, flow: &Flow) -> Option<(NetnsId, Endpoint)> {
    let proxy = flow.backend.filter(|_| flow.tuple.protocol == Protocol::Tcp)?;
    let request = flow.request.path.as_ref()?;
    let netns = state.netns(request.first().netns?)?;
    // A Service that picks its own caller comes back too, but by way of the node.
    let never_left = request.events().all(|event| event.netns.is_none_or(|id| id == netns.id));
    let was_for_elsewhere = netns.owns(flow.tuple.src.address) && !netns.owns(flow.tuple.dst.address);
    // On the node, any other address of its own is a hostNetwork backend.
    let is_proxy = proxy.address.is_loopback() || netns.id != state.node.id && netns.owns(proxy.address);
    (never_left && was_for_elsewhere && is_proxy).then_some((netns.id, proxy))
}
