//! Decides when `why` knows enough about how one connection opened, and what to say.

use std::{sync::Arc, time::Duration};

use podpath_model::{
    AttemptId, AttemptStart, Check, Endpoint, NetnsId, NodeState, Protocol, SETTLE, SocketOutcome, Time,
};

use super::checks;
use crate::{
    Address, Analysis, Basis, Destination, Device, Diagnosis, Effect, Evidence, Fact, Finding, Hop, HopStep, LegKind,
    NamedAddress, Note, Outcome, Verdict,
    case::{Case, Checks, ProbeCase, Unsent},
    causes, expected,
    explain::{self, Ends},
    flow::{Direction, End, Failure, FailureKind, Flow, FlowId, Flows, REPLY_TIMEOUT, REPLY_TIMEOUT_IN_TRANSIT},
};

/// How long the probes get to catch up with what the socket already knows.
pub const GRACE: Duration = Duration::from_millis(300);

/// The ACK that ends a handshake is sent as the socket learns of the answer, and its path settles this much later.
const ACK_SETTLES: Duration = SETTLE.saturating_add(Duration::from_millis(2));

pub struct Attempt {
    pub start: AttemptStart,
    pub outcome: SocketOutcome,
    /// When the socket stopped waiting.
    decided: Option<Time>,
    had_veth: bool,
    pub flow: Option<FlowId>,
    /// About the first packet and its answer.
    pub opening: Option<Arc<Finding>>,
    pub checks: Checks,
    /// When the last of those was noted.
    pub checked: Time,
    /// About all that was tried. `None` while it is too early to say.
    pub finding: Option<Arc<Finding>>,
    /// Set if the connection is not podpath's, but the one that a proxy has made for that attempt.
    pub proxied: Option<AttemptId>,
}

impl Attempt {
    pub fn new(start: AttemptStart, state: &NodeState) -> Self {
        Self {
            had_veth: has_veth(state, start.netns),
            checked: start.started,
            start,
            outcome: SocketOutcome::Waiting,
            decided: None,
            flow: None,
            opening: None,
            checks: Checks::default(),
            finding: None,
            proxied: None,
        }
    }

    pub fn note(&mut self, check: Check, now: Time) {
        match check {
            Check::SynRepeated(count) => self.checks.repeated_syns = count,
            Check::Size(size) => self.checks.size = Some(size),
            Check::Web(web) => self.checks.web = Some(web),
            Check::Dns(answer) => self.checks.dns = Some(answer),
        }
        self.checked = now;
        self.finding = None;
    }

    /// Makes the finding, if it is time. `recent` has the flows that can be the attempt's.
    pub fn review(&mut self, analysis: &mut Analysis, recent: &[FlowId]) {
        if self.opening.is_none() {
            self.flow = self.find_flow(analysis, recent);
            self.opening = self.conclude(analysis).map(Arc::new);
        }
        if self.finding.is_none() {
            self.finding = checks::conclude(self, analysis);
        }
    }

    /// `None` while it is too early to say.
    fn conclude(&mut self, analysis: &mut Analysis) -> Option<Finding> {
        let (now, id) = (analysis.state.now, self.flow);
        if self.outcome != SocketOutcome::Waiting {
            self.decided.get_or_insert(now);
        }
        let is_overdue = self.decided.is_some_and(|decided| now.since(decided) >= GRACE);
        let failure = id.and_then(|id| analysis.flows.get(id)?.failure.as_ref());
        let has_failed = failure.is_some_and(|failure| failure.kind != FailureKind::Unanswered);

        let finding = match self.outcome {
            SocketOutcome::Answered => self.answered(analysis, is_overdue)?,
            _ if self.is_pod_gone(&analysis.state) => self.without_pod(&analysis.state),
            _ if has_failed => Finding::clone(analysis.failure_of(id?)?),
            SocketOutcome::Waiting => self.silence(analysis, id)?,
            _ if is_overdue => self.untraced_failure(analysis, self.decided?)?,
            _ => return None,
        };
        Some(self.as_asked(analysis, finding))
    }

    /// Names the finding's ends as the user knows them.
    pub fn as_asked(&self, analysis: &Analysis, mut finding: Finding) -> Finding {
        let (state, start) = (&analysis.state, &self.start);
        finding.source.clone_from(&start.source);
        let is_translated =
            |flow: &&Flow| Address::of(flow.tuple.dst, start.protocol) != Address::of(start.target, start.protocol);
        if let Some(flow) = self.flow.and_then(|id| analysis.flows.get(id)).filter(is_translated) {
            self.note_socket_translation(state, flow, &mut finding);
        }
        let observed = |fact| Evidence { basis: Basis::Observed, fact };
        if start.asked() != start.target {
            let name = state.pod_name(start.target.address).cloned();
            finding.backend = Some(NamedAddress { address: Address::of(start.target, start.protocol), name });
            finding.destination = Destination::Address(named(state, start.protocol, start.asked()));
            finding.evidence.extend(self.proxied.is_none().then(|| observed(Fact::TriedDirectly(start.asked()))));
        }
        finding.evidence.extend(start.exemption.map(|exemption| observed(Fact::PastProxy(exemption))));
        finding.leg = self.proxied.map(|_| LegKind::ProxysOwn).or(start.exemption.map(|_| LegKind::PastProxy));
        finding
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
        let destination = Destination::Address(named(state, self.start.protocol, self.start.target));
        Ends { source: self.start.source.clone(), destination, protocol: self.start.protocol }
    }

    /// A load balancer at the socket may have changed the destination, so the flow is known by its source.
    fn find_flow(&self, analysis: &Analysis, recent: &[FlowId]) -> Option<FlowId> {
        let own = analysis.state.netns(self.start.netns);
        let is_ours = |flow: &&Flow| {
            (flow.tuple.protocol, flow.tuple.src.port) == (self.start.protocol, self.start.local_port)
                && flow.last_seen >= self.start.started
                && own.is_none_or(|netns| netns.owns(flow.tuple.src.address))
        };
        // When ARP fails in the pod, the error comes before the drop of the SYN, and starts a flow that has no request.
        let flows = recent.iter().filter_map(|&id| analysis.flows.get(id)).filter(is_ours);
        let first = flows.clone().min_by_key(|flow| (flow.request.path.is_none(), flow.id))?;
        // A repeated SYN can go to another backend, as a second flow. Take the flow that ended as the socket did.
        let is_answered = self.outcome == SocketOutcome::Answered;
        let is_other_pick = |flow: &&Flow| flow.tuple == first.tuple && flow.backend != first.backend;
        let agrees_with_socket = |flow: &&Flow| flow.active_failure().is_none() == is_answered;
        Some([first].into_iter().chain(flows.filter(is_other_pick)).find(agrees_with_socket).unwrap_or(first).id)
    }

    fn answered(&self, analysis: &mut Analysis, is_overdue: bool) -> Option<Finding> {
        let Analysis { state, flows, snapshots, .. } = analysis;
        let flow = self.flow.and_then(|id| flows.get(id));
        let has_settled =
            state.now.since(self.decided?) >= ACK_SETTLES && flow.is_some_and(|flow| flow.reply.path.is_some());
        // The rules of the pods at both ends tell whether a proxy has answered.
        let server = flow.and_then(|flow| state.pod_at(flow.destination().address)?.netns);
        let has_rules = [Some(self.start.netns), server]
            .map(|pod| snapshots.are_newer_than(state, pod, Time::default(), self.start.started));
        if !(has_settled || is_overdue || snapshots.are_over) || has_rules.contains(&false) {
            return None;
        }
        let Some(flow) = flow else { return Some(self.untraced(state)) };
        // A handshake is answered before its ACK is sent, and is of no use without it.
        let is_of_ack = |failure: &Failure| {
            failure.direction == Direction::Request
                && failure.path.first().packet.segment().is_some_and(|segment| !segment.syn && !segment.fin)
        };
        if flow.active_failure().is_some_and(is_of_ack) {
            return analysis.failure_of(self.flow?).map(|finding| Finding::clone(finding));
        }
        Some(astray_ack(state, flows, flow).unwrap_or_else(|| explain::working_flow(state, flow, true)))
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
        analysis.flows.set_failure(id, Failure::of_silence(direction, path));
        analysis.explain(id).map(Arc::unwrap_or_clone)
    }

    /// A cgroup program chose the backend before there was a packet, so no packet has the address that was asked for.
    fn note_socket_translation(&self, state: &NodeState, flow: &Flow, finding: &mut Finding) {
        let asked = named(state, self.start.protocol, self.start.target);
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
        if netns == state.node.id {
            return self.node_fault(state);
        }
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

    /// What rejects the node's own call may be innocent, as Calico's blackhole is when a pod's route is missing.
    fn node_fault(&self, state: &NodeState) -> Option<causes::Diagnosed> {
        let unsent = Unsent::of(&ProbeCase::Untraced { state, attempt: &self.start, outcome: &self.outcome })?;
        unsent.route.filter(|route| route.device.is_none())?;
        let (cause, diagnosis) = expected::first_fault(state, &[expected::End::anywhere(self.start.target.address)])?;
        Some((cause, Diagnosis { verdict: Verdict::NoPath, ..diagnosis }))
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

fn named(state: &NodeState, protocol: Protocol, target: Endpoint) -> NamedAddress {
    let name = state.service_at(protocol, target).map(|service| service.name.clone());
    NamedAddress { address: Address::of(target, protocol), name }
}

fn has_veth(state: &NodeState, netns: NetnsId) -> bool {
    state.pod_in(netns).is_some_and(|pod| !pod.devices.is_empty())
}

/// The ACK has taken another ENI than the SYN did, one that does not have its source address.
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
