//! Follows the connection that a proxy in the client's pod makes for one of `why`'s.

use std::time::Duration;

use podpath_model::{AttemptStart, Endpoint, Protocol, SocketOutcome};

use super::{attempt::Attempt, flows_since};
use crate::{Analysis, Culprit, datapaths::mesh, flow::Flow};

/// A connection that starts later than this after podpath's is not taken for the proxy's answer to it.
const WINDOW: Duration = Duration::from_secs(1);

/// Adds each such connection to the attempts, and keeps their outcomes current.
pub fn follow(attempts: &mut Vec<Attempt>, analysis: &Analysis) {
    let is_unfollowed = |attempt: &&Attempt| {
        is_redirected(attempt)
            && analysis.state.now.since(attempt.start.started) < WINDOW
            && attempts.iter().all(|other| other.proxied != Some(attempt.start.id))
    };
    if let Some(leg) = attempts.iter().filter(is_unfollowed).find_map(|attempt| next_leg(attempt, attempts, analysis)) {
        attempts.push(leg);
    }
    for leg in attempts.iter_mut().filter(|leg| leg.proxied.is_some() && leg.opening.is_none()) {
        let flow = leg.flow.and_then(|id| analysis.flows.get(id));
        if flow.is_some_and(|flow| flow.handshake.is_some() && flow.failure.is_none()) {
            leg.outcome = SocketOutcome::Answered;
        }
    }
}

pub fn is_redirected(attempt: &Attempt) -> bool {
    attempt.opening.as_ref().is_some_and(|opening| matches!(opening.culprit, Culprit::Proxy { is_inbound: false, .. }))
}

/// A proxy picks a backend itself, and may dial the port of the server's proxy.
fn next_leg(attempt: &Attempt, all: &[Attempt], analysis: &Analysis) -> Option<Attempt> {
    let (state, start) = (&analysis.state, &attempt.start);
    let is_for_target = |to: Endpoint| {
        let mut servers =
            all.iter().filter(|other| other.start.asked() == start.target).map(|other| other.start.target);
        servers.any(|server| {
            server.address == to.address
                && (server.port == to.port || mesh::INBOUND_PORTS.iter().any(|&(port, _)| port == to.port))
        })
    };
    let is_next = |flow: &&Flow| {
        flow.tuple.protocol == Protocol::Tcp
            && flow.first_seen >= start.started
            && flow.first_seq.is_some()
            && state.netns(start.netns).is_some_and(|pod| pod.owns(flow.tuple.src.address))
            && all.iter().all(|other| other.start.local_port != flow.tuple.src.port)
            && is_for_target(flow.tuple.dst)
            && mesh::clients_proxy(state, flow).is_none()
    };
    let flow =
        flows_since(analysis, start.started).into_iter().filter_map(|id| analysis.flows.get(id)).find(is_next)?;
    let start = AttemptStart {
        local_port: flow.tuple.src.port,
        target: flow.tuple.dst,
        started: flow.first_seen,
        backend_of: Some(start.target),
        ..start.clone()
    };
    let mut leg = Attempt::new(start, state);
    leg.proxied = Some(attempt.start.id);
    Some(leg)
}
