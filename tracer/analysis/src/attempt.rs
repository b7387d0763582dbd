//! Decides when `why` knows enough about one connection, and what to say.

use std::{sync::Arc, time::Duration};

use podpath_model::{AttemptStart, NetnsId, NodeState, SocketOutcome, Time};

use crate::{
    Address, Analysis, Basis, Conclusion, Destination, Device, Effect, Evidence, Fact, Finding, Hop, HopStep,
    NamedAddress, Note, Outcome, Verdict,
    case::{Case, ProbeCase},
    causes, expected,
    explain::{self, Ends},
    flow::{Direction, End, Failure, FailureKind, Flow, FlowId, Flows, REPLY_TIMEOUT, REPLY_TIMEOUT_IN_TRANSIT},
};

/// How long the probes get to catch up with what the socket already knows.
const GRACE: Duration = Duration::from_millis(300);

pub struct Attempt {
    start: AttemptStart,
    pub outcome: SocketOutcome,
    /// When the socket stopped waiting.
    decided: Option<Time>,
    had_veth: bool,
}

impl Attempt {
    pub fn new(start: AttemptStart, state: &NodeState) -> Self {
        Self { had_veth: has_veth(state, start.netns), start, outcome: SocketOutcome::Waiting, decided: None }
    }

    /// `None` while it is too early to say.
    pub fn conclude(&mut self, analysis: &mut Analysis) -> Option<Conclusion> {
        let now = analysis.state.now;
        if self.outcome != SocketOutcome::Waiting {
            self.decided.get_or_insert(now);
        }
        let is_overdue = self.decided.is_some_and(|decided| now.since(decided) >= GRACE);
        let flow = self.flow(analysis);
        let id = flow.map(|flow| flow.id);
        let failure = flow.and_then(|flow| flow.failure.as_ref());
        let has_failed = failure.is_some_and(|failure| failure.kind != FailureKind::Unanswered);

        let mut finding = match self.outcome {
            SocketOutcome::Answered => self.answered(analysis, id, is_overdue)?,
            _ if self.is_pod_gone(&analysis.state) => self.without_pod(&analysis.state),
            _ if has_failed => Finding::clone(analysis.failure_of(id?)?),
            SocketOutcome::Waiting => self.silence(analysis, id)?,
            _ if is_overdue => self.untraced_failure(analysis, self.decided?)?,
            _ => return None,
        };
        finding.source.clone_from(&self.start.source);
        if let Some(flow) = id.and_then(|id| analysis.flows.get(id)).filter(|flow| flow.tuple.dst != self.start.target)
        {
            self.note_socket_translation(&analysis.state, flow, &mut finding);
        }
        Some(Conclusion { flow: id, finding })
    }

    /// The socket keeps the namespace alive, so the veth is the first thing to go.
    fn is_pod_gone(&self, state: &NodeState) -> bool {
        state.netns(self.start.netns).is_none() || self.had_veth && !has_veth(state, self.start.netns)
    }

    fn without_pod(&self, state: &NodeState) -> Finding {
        explain::without_packet(
            state,
            self.ends(state),
            Outcome::NoReply { tries: None },
            causes::of_probe(&ProbeCase::PodGone),
        )
    }

    fn ends(&self, state: &NodeState) -> Ends {
        let destination = Destination::Address(self.asked_for(state));
        Ends { source: self.start.source.clone(), destination, protocol: self.start.protocol }
    }

    /// A load balancer at the socket may have changed the destination, so the flow is known by its source.
    fn flow<'a>(&self, analysis: &'a Analysis) -> Option<&'a Flow> {
        let own = analysis.state.netns(self.start.netns);
        let is_ours = |flow: &&Flow| {
            (flow.tuple.protocol, flow.tuple.src.port) == (self.start.protocol, self.start.local_port)
                && own.is_none_or(|netns| netns.owns(flow.tuple.src.address))
        };
        // When ARP fails in the pod, the error comes before the drop of the SYN, and starts a flow that has no request.
        analysis.flows.iter().filter(is_ours).min_by_key(|flow| (flow.request.path.is_none(), flow.id))
    }

    fn answered(&self, analysis: &mut Analysis, id: Option<FlowId>, is_overdue: bool) -> Option<Finding> {
        let (state, started) = (&analysis.state, self.start.started);
        let flow = id.and_then(|id| analysis.flows.get(id));
        if !is_overdue && flow.is_none_or(|flow| flow.reply.path.is_none()) {
            return None;
        }
        let is_ready = match flow.and_then(|flow| flow.request.path.as_deref()) {
            Some(path) => analysis.snapshots.are_ready(state, path, started),
            // The pod's rules tell whether a proxy may have answered.
            None => analysis.snapshots.are_newer_than(state, Some(self.start.netns), started, started),
        };
        let traced =
            |flow| astray_ack(state, &analysis.flows, flow).unwrap_or_else(|| explain::working_flow(state, flow, true));
        is_ready.then(|| flow.map_or_else(|| self.untraced(state), traced))
    }

    fn silence(&self, analysis: &mut Analysis, id: Option<FlowId>) -> Option<Finding> {
        let (state, AttemptStart { started, timeout, .. }) = (&analysis.state, &self.start);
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
        let Some((id, (direction, path))) = id.zip(latest) else {
            return self.untraced_failure(analysis, *started + limit);
        };
        if !analysis.snapshots.are_ready(state, &path, *started + limit) {
            return None;
        }
        analysis.flows.give_up(id, direction, path);
        analysis.explain(id).map(Arc::unwrap_or_clone)
    }

    fn asked_for(&self, state: &NodeState) -> NamedAddress {
        let AttemptStart { protocol, target, .. } = self.start;
        let name = state.service_at(protocol, target).map(|service| service.name.clone());
        NamedAddress { address: Address::of(target, protocol), name }
    }

    /// A cgroup program chose the backend before there was a packet, so no packet has the address that was asked for.
    fn note_socket_translation(&self, state: &NodeState, flow: &Flow, finding: &mut Finding) {
        let asked = self.asked_for(state);
        let used = NamedAddress { address: Address::of(flow.tuple.dst, flow.tuple.protocol), name: None };
        let fact = Fact::BalancedAtSocket { asked: asked.address, used: used.clone() };
        finding.evidence.insert(0, Evidence { basis: Basis::Observed, fact });
        if let Some(first) = finding.hops.first() {
            let step = HopStep::Dnat { from: asked.address, to: used, at_socket: true };
            finding.hops.insert(0, Hop::new(first.direction, first.place, first.name.clone(), first.netns, step));
        }
        finding.destination = Destination::Address(asked);
        finding.backend = Some(flow.server());
    }

    /// The conditions of the pod's wiring need its own snapshot and the node's.
    fn untraced_failure(&self, analysis: &mut Analysis, waiting_since: Time) -> Option<Finding> {
        let is_ready = analysis.snapshots.are_newer_than(
            &analysis.state,
            Some(self.start.netns),
            self.start.started,
            waiting_since,
        );
        is_ready.then(|| self.untraced(&analysis.state))
    }

    /// A fault in the wiring of the pod that asks, or of a pod on this node that it asks for.
    fn wiring_fault(&self, state: &NodeState) -> Option<causes::Diagnosed> {
        let AttemptStart { netns, protocol, local_port, target, .. } = self.start;
        let own =
            expected::End::of_pod(state.pod_in(netns).filter(|_| self.outcome != SocketOutcome::Answered)?).into_iter();
        let to_target = |end| expected::End {
            other: target.address,
            dialled: target.address,
            protocol,
            ports: (target.port, local_port),
            ..end
        };
        let mut ends: Vec<_> =
            own.filter(|end| expected::is_same_family(end.address, target.address)).map(to_target).collect();
        // A pod on the same bridge is asked for its MAC before any packet is sent.
        let server = ends
            .first()
            .filter(|_| state.pod_at(target.address).is_some())
            .map(|own| expected::End::between(target.address, own.address));
        ends.extend(server);
        let (cause, mut diagnosis) = expected::first_fault(state, &ends)?;
        diagnosis.verdict =
            if matches!(self.outcome, SocketOutcome::NotSent(_)) { Verdict::NoPath } else { Verdict::Dropped };
        Some((cause, diagnosis))
    }

    /// From the socket alone.
    fn untraced(&self, state: &NodeState) -> Finding {
        let by_socket = causes::of_probe(&ProbeCase::Untraced { state, attempt: &self.start, outcome: &self.outcome });
        let (cause, diagnosis) = explain::prefer_expected(self.wiring_fault(state), by_socket);
        let outcome = match self.outcome {
            SocketOutcome::Waiting => Outcome::NoReply { tries: None },
            SocketOutcome::Answered if diagnosis.verdict == Verdict::Delivered => Outcome::Answered { after: None },
            SocketOutcome::Answered => Outcome::AnsweredByProxy,
            SocketOutcome::NotSent(_) => Outcome::NothingSent,
            SocketOutcome::Failed(_) if diagnosis.verdict == Verdict::Refused => Outcome::Refused,
            SocketOutcome::Failed(_) => Outcome::NothingSent,
        };
        explain::without_packet(state, self.ends(state), outcome, (cause, diagnosis))
    }
}

fn has_veth(state: &NodeState, netns: NetnsId) -> bool {
    state.pod_in(netns).is_some_and(|pod| !pod.devices.is_empty())
}

/// A handshake is answered before its ACK is sent. If the ACK then takes another ENI than the SYN did, one that does not
/// have its source address, the connection is of no use.
fn astray_ack(state: &NodeState, flows: &Flows, flow: &Flow) -> Option<Finding> {
    let syn_exit = flow.syn_exit?;
    let path = flow.request.path.clone().filter(|path| path.last().device != Some(syn_exit))?;
    let failure =
        Failure { kind: FailureKind::Unanswered, direction: Direction::Request, path, answer: None, is_over: false };
    let mut finding = explain::failure(Case::new(state, flows, flow, &failure));
    if !matches!(finding.effect, Some(Effect::LeftByWrongEni { .. })) {
        return None;
    }
    finding.outcome = Outcome::AckAstray;
    finding.notes.push(Note::SynLeftBy(Device::of(state, state.node.id, syn_exit)));
    Some(finding)
}
