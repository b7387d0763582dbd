//! Decides when `why` knows enough about its connection, and what to say.

use std::time::Duration;

use super::{
    Analysis, Basis, Finding, Hop, HopStep,
    case::{Case, bare_finding},
    causes::{self, no_path},
    inspections::Inspections,
    words::backend_label,
};
use crate::{
    flow::{Direction, End, Failure, FailureKind, Flow, PATIENCE, PATIENCE_IN_TRANSIT},
    trace::{Attempt, NodeState, Protocol, SocketOutcome, Time},
};

/// How long the probes get to catch up with what the socket already knows.
const GRACE: Duration = Duration::from_millis(300);

/// How long silence is waited out.
#[derive(Clone, Copy)]
pub struct Patience {
    usually: Duration,
    /// While the packet is still inside the node, as when it waits for a neighbour.
    in_transit: Duration,
}

impl Patience {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { usually: timeout.unwrap_or(PATIENCE), in_transit: timeout.unwrap_or(PATIENCE_IN_TRANSIT) }
    }
}

pub struct Inquiry {
    pub attempt: Attempt,
    patience: Patience,
    started: Time,
    /// When the socket stopped waiting.
    decided: Option<Time>,
}

impl Inquiry {
    pub fn new(attempt: Attempt, patience: Patience, started: Time) -> Self {
        Self { attempt, patience, started, decided: None }
    }

    /// `None` while it is too early to say.
    pub fn conclude(&mut self, analysis: &mut Analysis) -> Option<Finding> {
        let mut inspections = std::mem::take(&mut analysis.inspections);
        let finding = self.try_conclude(analysis, &mut inspections);
        analysis.inspections = inspections;
        finding
    }

    fn try_conclude(&mut self, analysis: &Analysis, inspections: &mut Inspections) -> Option<Finding> {
        let (state, attempt) = (&analysis.state, &self.attempt);
        if attempt.outcome != SocketOutcome::Waiting {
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
        let explained = flow.filter(has_failed).map(|flow| analysis.failure_of(flow.id));

        let mut finding = match (&attempt.outcome, explained) {
            (SocketOutcome::Answered, _) => match flow {
                Some(flow) if flow.reply.path.is_some() || is_overdue => {
                    let is_ready = |path| inspections.are_ready(state, path, self.started);
                    flow.request
                        .path
                        .as_deref()
                        .is_none_or(is_ready)
                        .then(|| causes::healthy::finding(state, flow, true))?
                }
                _ => is_overdue.then(|| self.untraced(state))?,
            },
            (_, Some(finding)) => Finding::clone(finding?),
            (SocketOutcome::Waiting, None) => self.silence(analysis, inspections, flow)?,
            (_, None) => is_overdue.then(|| self.untraced(state))?,
        };
        finding.source.clone_from(&attempt.source);
        if let Some(flow) = flow.filter(|flow| flow.tuple.dst != attempt.target) {
            self.note_socket_translation(state, flow, &mut finding);
        }
        Some(finding)
    }

    fn silence(&self, analysis: &Analysis, inspections: &mut Inspections, flow: Option<&Flow>) -> Option<Finding> {
        let state = &analysis.state;
        // If the answer was seen on its way, that is the packet in question.
        let latest = flow.and_then(|flow| {
            [Direction::Reply, Direction::Request]
                .into_iter()
                .find_map(|direction| Some((direction, flow.side(direction).path.clone()?)))
        });
        let in_transit = latest.as_ref().is_none_or(|(_, path)| path.end == End::InTransit);
        let limit = if in_transit { self.patience.in_transit } else { self.patience.usually };
        if state.now.since(self.started) < limit {
            return None;
        }
        let Some((flow, (direction, path))) = flow.zip(latest) else { return Some(self.untraced(state)) };
        inspections.are_ready(state, &path, self.started + limit).then_some(())?;
        let failure = Failure { kind: FailureKind::of_silence(&path), direction, path, answer: None, is_over: false };
        Some(Case::new(state, &analysis.flows, flow, &failure).finding())
    }

    fn asked_for(&self, state: &NodeState) -> String {
        let Attempt { protocol, target, .. } = self.attempt;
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
                    is_minor: false,
                    ..first
                },
            );
        }
    }

    /// From the socket alone.
    fn untraced(&self, state: &NodeState) -> Finding {
        let (Attempt { source, protocol, .. }, destination) = (&self.attempt, self.asked_for(state));
        let (headline, explanation) = no_path::untraced(state, &self.attempt, &destination);
        bare_finding(state, (source.clone(), destination), *protocol, headline, explanation)
    }
}

/// For a pod that cannot send at all. `has_namespace` is false when even its sandbox is gone.
pub fn without_address(state: &NodeState, ends: (String, String), protocol: Protocol, has_namespace: bool) -> Finding {
    let explanation = no_path::without_address(&ends.0, has_namespace);
    bare_finding(state, ends, protocol, "nothing could be sent".to_owned(), explanation)
}
