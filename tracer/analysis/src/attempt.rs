//! Decides when `why` knows enough about its connection, and what to say.

use std::{sync::Arc, time::Duration};

use podpath_model::{AttemptStart, NodeState, SocketOutcome, Time};

use super::{
    Analysis, Basis, Conclusion, Finding, Hop, HopStep,
    case::bare_finding,
    causes::{self, no_path},
    words::backend_label,
};
use crate::flow::{Direction, End, FailureKind, Flow, FlowId, REPLY_TIMEOUT, REPLY_TIMEOUT_IN_TRANSIT};

/// How long the probes get to catch up with what the socket already knows.
const GRACE: Duration = Duration::from_millis(300);

pub struct Attempt {
    attempt: AttemptStart,
    pub outcome: SocketOutcome,
    /// When the socket stopped waiting.
    decided: Option<Time>,
}

impl Attempt {
    pub fn new(attempt: AttemptStart) -> Self {
        Self { attempt, outcome: SocketOutcome::Waiting, decided: None }
    }

    /// `None` while it is too early to say.
    pub fn conclude(&mut self, analysis: &mut Analysis) -> Option<Conclusion> {
        let (state, attempt) = (&analysis.state, &self.attempt);
        if self.outcome != SocketOutcome::Waiting {
            self.decided.get_or_insert(state.now);
        }
        let is_overdue = self.decided.is_some_and(|decided| state.now.since(decided) >= GRACE);
        // A socket's load balancer may have changed the destination, so the flow is known by its source.
        let own = state.netns(attempt.netns);
        let is_ours = |flow: &&Flow| {
            (flow.tuple.protocol, flow.tuple.src.port) == (attempt.protocol, attempt.local_port)
                && own.is_none_or(|netns| netns.owns(flow.tuple.src.address))
        };
        let flow = analysis.flows.iter().filter(is_ours).min_by_key(|flow| flow.id);
        let has_failed =
            |flow: &&Flow| flow.failure.as_ref().is_some_and(|failure| failure.kind != FailureKind::Unanswered);
        let (id, explained) =
            (flow.map(|flow| flow.id), flow.filter(has_failed).map(|flow| analysis.failure_of(flow.id).cloned()));
        let mut finding = match (&self.outcome, explained) {
            (SocketOutcome::Answered, _) => match flow {
                Some(flow) if flow.reply.path.is_some() || is_overdue => {
                    let is_ready = |path| analysis.snapshots.are_ready(state, path, attempt.started);
                    flow.request
                        .path
                        .as_deref()
                        .is_none_or(is_ready)
                        .then(|| causes::healthy::finding(state, flow, true))?
                }
                _ => is_overdue.then(|| self.untraced(state))?,
            },
            (_, Some(finding)) => Arc::unwrap_or_clone(finding?),
            (SocketOutcome::Waiting, None) => self.silence(analysis, id)?,
            (_, None) => is_overdue.then(|| self.untraced(state))?,
        };
        finding.source.clone_from(&attempt.source);
        if let Some(flow) = id.and_then(|id| analysis.flows.get(id)).filter(|flow| flow.tuple.dst != attempt.target) {
            self.note_socket_translation(&analysis.state, flow, &mut finding);
        }
        Some(Conclusion { flow: id, finding })
    }

    fn silence(&self, analysis: &mut Analysis, id: Option<FlowId>) -> Option<Finding> {
        let (state, AttemptStart { started, timeout, .. }) = (&analysis.state, &self.attempt);
        // If the answer was seen on its way, that is the packet in question.
        let latest = id.and_then(|id| analysis.flows.get(id)).and_then(|flow| {
            [Direction::Reply, Direction::Request]
                .into_iter()
                .find_map(|direction| Some((direction, flow.side(direction).path.clone()?)))
        });
        let in_transit = latest.as_ref().is_none_or(|(_, path)| path.end == End::InTransit);
        let limit = timeout.unwrap_or(if in_transit { REPLY_TIMEOUT_IN_TRANSIT } else { REPLY_TIMEOUT });
        if state.now.since(*started) < limit {
            return None;
        }
        let Some((id, (direction, path))) = id.zip(latest) else { return Some(self.untraced(state)) };
        analysis.snapshots.are_ready(state, &path, *started + limit).then_some(())?;
        analysis.flows.give_up(id, direction, path);
        analysis.explain(id).map(Arc::unwrap_or_clone)
    }

    fn asked_for(&self, state: &NodeState) -> String {
        let AttemptStart { protocol, target, .. } = self.attempt;
        state
            .service_at(protocol, target)
            .map_or_else(|| target.to_string(), |service| format!("{}:{}", service.name, target.port))
    }

    /// A cgroup program chose the backend before there was a packet, so no packet has the address that was asked for.
    fn note_socket_translation(&self, state: &NodeState, flow: &Flow, finding: &mut Finding) {
        let (asked, used) = (self.attempt.target.to_string(), flow.tuple.dst.to_string());
        finding.note_observed(format!(
            "the socket asked for {asked}, and its packets went to {used}: it is balanced at the socket"
        ));
        (finding.destination, finding.backend) = (self.asked_for(state), Some(backend_label(flow)));
        if let Some(first) = finding.hops.first().cloned() {
            let step = HopStep::Dnat { from: asked, to: format!("{used}, at the socket") };
            finding.hops.insert(
                0,
                Hop {
                    step,
                    basis: Basis::Observed,
                    seen_by: None,
                    microseconds: None,
                    by: None,
                    link: None,
                    is_minor: false,
                    ..first
                },
            );
        }
    }

    /// From the socket alone.
    fn untraced(&self, state: &NodeState) -> Finding {
        let (AttemptStart { source, protocol, .. }, destination) = (&self.attempt, self.asked_for(state));
        let (headline, explanation) = no_path::untraced(state, &self.attempt, &self.outcome, &destination);
        bare_finding(state, (source.clone(), destination), *protocol, headline, explanation)
    }
}
