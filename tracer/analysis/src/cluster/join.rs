//! One finding, with one path from pod to pod, from what each node saw of a connection.

use std::time::Duration;

use podpath_model::{BlindSpot, KernelProbe, NetnsId, Packet, Time};

use super::{ClockSync, Cluster, FlowRef, Member};
use crate::{
    Basis, Class, Confidence, CoverageGap, Culprit, Evidence, Fact, Finding, Hop, HopStep, Outcome, PlaceKind, Timing,
    Verdict,
    case::{Absence, Case, FarNode},
    causes,
    causes::{foreign_dnat, sidecar_redirect},
    datapaths::{encryption, mesh},
    explain,
    flow::{Direction, End, Failure, FailureKind, Flow, SymptomKind},
    hops::hops_with_rules,
};

/// Packets that arrived this long before a loss still show what the path carries.
const RECENT: Duration = Duration::from_secs(5);

/// A connection on one node.
#[derive(Clone, Copy)]
struct Leg<'a> {
    node: usize,
    member: &'a Member,
    flow: &'a Flow,
}

impl Cluster {
    /// `own` is what the flow's own node has found.
    pub(super) fn join(&self, flow_ref: FlowRef, own: &Finding) -> Finding {
        let leg =
            |(flow_ref, flow): (FlowRef, _)| Leg { node: flow_ref.node, member: &self.members[flow_ref.node], flow };
        let legs: Vec<_> = self.chain(flow_ref).into_iter().map(leg).collect();
        let Some(asking) = legs.iter().position(|leg| leg.node == flow_ref.node) else { return own.clone() };
        // The packets of `why` got through, or could not be sent, so no other node has a failure to add.
        let is_settled =
            own.verdict == Verdict::NoPath || own.tried.is_some() && own.packet.is_none() && !own.culprit.is_off_node();
        let (culprit, failure) = culprit(&legs, asking)
            .filter(|_| !is_settled)
            .map_or((asking, None), |(index, failure)| (index, Some(failure)));
        let Leg { member, flow, .. } = legs[culprit];
        let unanswered =
            failure.as_ref().filter(|failure| failure.kind == FailureKind::Unanswered && failure.path.end == End::Left);
        let case = unanswered.map(|failure| Case::new(&member.analysis.state, &member.analysis.flows, flow, failure));
        let mut finding = match &failure {
            _ if culprit == asking => own.clone(),
            Some(failure) if flow.failure.is_none() || flow.is_size_probe(&failure.path.first().packet) => {
                explain::failure(Case::new(&member.analysis.state, &member.analysis.flows, flow, failure))
            }
            _ => Finding::clone(&member.analysis.describe(flow)),
        };
        let unreached = case.and_then(|case| self.explain_gap(&legs, culprit, case, &mut finding));
        if let Some(failure) = &failure {
            self.consult_other_nodes(legs[culprit].node, flow, failure, &mut finding);
        }
        if matches!(finding.culprit, Culprit::DnatElsewhere { .. }) {
            name_far_dnat(&legs, &mut finding);
        }
        let direction = failure.as_ref().map(|failure| failure.direction);
        finding.hops = hops(&legs, culprit, direction, std::mem::take(&mut finding.hops));
        if let Some((receiver, direction)) = unreached.zip(direction) {
            finding.hops.push(crossing(direction, member, receiver, false));
        }
        if let Some(failure) = &failure {
            self.follow_ciphertext(legs[culprit].node, flow, failure, &mut finding);
        }
        let (first, last) = (legs[0], legs[legs.len() - 1]);
        if asking > 0 || culprit > 0 {
            let asked = (asking == 0).then(|| (own.source.clone(), own.destination.clone()));
            (finding.source, finding.destination) =
                asked.unwrap_or_else(|| (first.flow.source_name(&first.member.analysis.state), first.flow.asked_for()));
        }
        if legs.len() > 1 {
            finding.backend = Some(last.flow.server());
            finding.backends = first.member.analysis.flows.backend_counts(first.flow);
        }
        if failure.is_none() && legs.len() > 1 {
            add_far_times(&mut finding, own, &legs);
        }
        if own.tried.is_some() {
            keep_what_why_knows(&mut finding, own, legs[asking + 1..].last().filter(|_| failure.is_none()));
        }
        finding.lost_events =
            legs.iter().fold(0, |lost, leg| lost.saturating_add(leg.member.analysis.state.gaps.lost_events));
        finding
    }

    /// Returns the node that the packet never reached, if its recording proves that.
    fn explain_gap<'a>(
        &'a self,
        legs: &[Leg<'a>],
        sender: usize,
        case: Case<'a>,
        finding: &mut Finding,
    ) -> Option<&'a Member> {
        let (from, packet, direction) = (legs[sender], &case.last().packet, case.failure.direction);
        let next = if direction == Direction::Request { legs.get(sender + 1) } else { legs[..sender].last() };
        let (_, destination) = packet.wire_ends();
        let by_address = || self.members.iter().position(|member| member.analysis.state.hosts(destination));
        let node = next.map(|next| next.node).or_else(by_address).filter(|&node| node != from.node)?;
        let (to, state) = (&self.members[node], &self.members[node].analysis.state);
        if next.is_some_and(|next| has_received(next.flow, direction, packet)) {
            return None;
        }
        // A node does not look inside packets to a port that it has no tunnel on.
        if let Some(outer) = packet.tunnel
            && !outer.encapsulation.is_encrypted()
            && to.analysis.flows.find(outer.tuple()).is_some()
        {
            reconsider(finding, case, FarNode::GotOuterPacket(state));
            return None;
        }
        let wait = from.flow.side(direction).wait.as_ref();
        let first_sent = case.failure.path.first().time;
        let sent = wait
            .map_or([first_sent; 2], |wait| [wait.since, wait.latest])
            .map(|time| to.offset.own(from.member.offset.common(time)));
        let encrypted = packet.tunnel.filter(|outer| outer.encapsulation.is_encrypted());
        if encrypted.is_some_and(|outer| encryption::was_seen(&to.analysis.flows, outer, sent[0])) {
            return None;
        }
        let name = &state.name;
        let clocks = match coverage(from.member, (node, to), sent, (from.flow, packet)) {
            Ok(clocks) => clocks,
            Err(gap) => {
                finding
                    .evidence
                    .push(Evidence { basis: Basis::Inferred, fact: Fact::ArrivalUnknown { node: name.clone(), gap } });
                return None;
            }
        };
        let before = Time(sent[0].0.saturating_sub(RECENT.as_nanos() as u64));
        let passed = |since| to.arrivals.largest_since(since, from.node, packet);
        let absence = Absence { node: name, largest_passed: passed(before), others_pass: passed(sent[0]).is_some() };
        reconsider(finding, case, FarNode::NeverGotIt(absence));
        finding.outcome = Outcome::NeverReached { node: name.clone() };
        let basis = if matches!(clocks, ClockSync::Synchronised(_)) { Basis::Inferred } else { Basis::Observed };
        finding.evidence.push(Evidence { basis, fact: Fact::NeverArrived { node: name.clone(), clocks } });
        Some(to)
    }
}

/// Splits the network's share with what the other nodes have timed. A long queue on any of them is the finding.
fn add_far_times(finding: &mut Finding, own: &Finding, legs: &[Leg]) {
    let flows: Vec<_> = legs.iter().map(|leg| leg.flow).collect();
    let by_socket = own.tried.as_ref().and_then(|tried| tried.web.as_ref()?.first_byte_time);
    let joined = Timing::of(&flows).map(|timing| by_socket.map_or(timing, |time| timing.with_first_byte(time)));
    finding.timing = joined.map(Box::new).or(finding.timing.take());
    for Leg { member, flow, .. } in legs {
        // `why` has its own checks of what a server does.
        let is_queue = flow.symptom().is_some_and(|symptom| matches!(symptom.kind, SymptomKind::Queued(_)));
        if is_queue || own.tried.is_none() {
            explain::add_symptom(finding, &member.analysis.state, flow);
        }
    }
}

fn name_far_dnat(legs: &[Leg], finding: &mut Finding) {
    for Leg { member, flow, .. } in legs {
        let state = &member.analysis.state;
        let hops = flow.request.path.as_ref().map(|path| hops_with_rules(state, flow, Direction::Request, path));
        if let Some(rule) = hops.as_deref().and_then(foreign_dnat::first_rule) {
            finding.replace_cause(&foreign_dnat::CAUSE, foreign_dnat::blame(rule, finding.verdict, finding.confidence));
            return finding.node.clone_from(&state.name);
        }
    }
}

/// Only the node that ran `why` knows what else it has tried. `server` is the leg on the server's node, if the packets
/// have got through.
fn keep_what_why_knows(finding: &mut Finding, own: &Finding, server: Option<&Leg>) {
    finding.lookup.clone_from(&own.lookup);
    finding.tried.clone_from(&own.tried);
    finding.leg = own.leg;
    finding.backends.clear();
    if let Outcome::Sometimes { .. } = own.outcome {
        (finding.verdict, finding.outcome) = (own.verdict, own.outcome.clone());
    }
    let may_be_proxy =
        matches!(own.culprit, Culprit::None | Culprit::Application { .. } | Culprit::Proxy { address: None, .. });
    let proxy =
        server.filter(|_| may_be_proxy).and_then(|leg| mesh::servers_proxy(&leg.member.analysis.state, leg.flow));
    let web = own.tried.as_ref().and_then(|tried| tried.web.as_ref());
    if let Some(diagnosis) = proxy.and_then(|proxy| sidecar_redirect::behind(&proxy, web)) {
        finding.replace_cause(&sidecar_redirect::CAUSE, diagnosis);
        if web.is_none() {
            finding.outcome = Outcome::AnsweredByProxy;
        }
    }
}

/// Runs the causes again with what the far node saw. The first finding, made from the state of its own time, stands
/// unless that gives a stronger one. A culprit that was found on the node stands in any case.
pub(super) fn reconsider<'a>(finding: &mut Finding, mut case: Case<'a>, far_node: FarNode<'a>) {
    if finding.cause.class == Class::Root && finding.confidence > Confidence::Suspected {
        return;
    }
    case.far_node = Some(far_node);
    let (cause, diagnosis) = causes::of_failure(&case);
    // The far node's policies were only suspected, and have not seen a packet that never got that far.
    let is_cleared = matches!(finding.culprit, Culprit::NetworkPolicy { .. });
    if is_cleared || causes::strength(cause, diagnosis.confidence) > causes::strength(finding.cause, finding.confidence)
    {
        finding.replace_cause(cause, diagnosis);
    }
}

/// Picks the leg whose failure to explain: one that dropped the packet, or else the last one that saw it.
fn culprit(legs: &[Leg], asking: usize) -> Option<(usize, Failure)> {
    let own = legs[asking].flow.failure.as_ref();
    let size_probe = own
        .filter(|own| own.direction == Direction::Request)
        .map(|own| &own.path.first().packet)
        .filter(|packet| legs[asking].flow.is_size_probe(packet));
    let failure = |index: usize| match size_probe {
        _ if index == asking => own.cloned(),
        // Only `why` knows that it went unanswered.
        Some(packet) => {
            Some(Failure::of_silence(Direction::Request, legs[index].flow.size_probe_like(packet)?.clone()))
        }
        None => legs[index].flow.active_failure().cloned(),
    };
    let dropped = [asking]
        .into_iter()
        .chain(0..legs.len())
        .find(|&index| failure(index).is_some_and(|failure| failure.kind == FailureKind::Dropped));
    let index = dropped.or_else(|| (0..legs.len()).rfind(|&index| failure(index).is_some()))?;
    let found = failure(index)?;
    let lost_reply = |path| Failure {
        kind: FailureKind::Unanswered,
        direction: Direction::Reply,
        path,
        answer: None,
        is_over: false,
    };
    // A reply travels towards the first leg, and a node on its way may not have given up on it yet.
    if (found.kind, found.direction, found.is_over) == (FailureKind::Unanswered, Direction::Reply, false) {
        let sent_on = |earlier: usize| {
            let path = &legs[earlier].flow.reply.wait.as_ref()?.path;
            let is_same =
                path.end == End::Left && has_received(legs[earlier].flow, Direction::Reply, &found.path.last().packet);
            is_same.then(|| (earlier, lost_reply(path.clone())))
        };
        if let Some(last_seen) = (0..index).rev().map_while(sent_on).last() {
            return Some(last_seen);
        }
    }
    // A DNS reply or an ACK gets no answer, so the node that sent it cannot tell that it was lost.
    let is_unanswered =
        (found.kind, found.direction, found.is_over) == (FailureKind::Unanswered, Direction::Request, false);
    let next = legs
        .get(index + 1)
        .filter(|next| is_unanswered && has_received(next.flow, Direction::Request, &found.path.last().packet));
    match next
        .and_then(|next| next.flow.reply.path.clone())
        .filter(|reply| reply.end == End::Left && reply.last().packet.segment().is_none())
    {
        Some(path) => Some((index + 1, lost_reply(path))),
        None => Some((index, found)),
    }
}

/// Offloads split data differently on each node, so TCP data is matched by its sequence numbers.
fn has_received(flow: &Flow, direction: Direction, packet: &Packet) -> bool {
    if direction == Direction::Request && flow.is_size_probe(packet) {
        return flow.size_probe_like(packet).is_some();
    }
    let side = flow.side(direction);
    let Some(segment) = packet.segment().filter(|segment| !segment.syn) else { return side.last_packet.is_some() };
    let is_acknowledged =
        flow.side(direction.opposite()).counts.ack.is_some_and(|ack| ack.wrapping_sub(segment.seq) as i32 > 0);
    let seen = side
        .wait
        .iter()
        .map(|wait| &wait.path)
        .chain(&side.path)
        .chain(flow.failure.iter().map(|failure| &failure.path));
    is_acknowledged || seen.into_iter().any(|path| path.first().packet.resends(packet))
}

/// Checks that the receiver would have seen a packet sent at either of these times. Returns how their clocks relate.
fn coverage(
    sender: &Member,
    (node, receiver): (usize, &Member),
    sent: [Time; 2],
    (flow, packet): (&Flow, &Packet),
) -> Result<ClockSync, CoverageGap> {
    let sync = sender.offset.ties.get(node).copied().flatten();
    let sync = sync.ok_or(CoverageGap::ClocksUnrelated)?;
    let (state, span, margin) = (&receiver.analysis.state, &receiver.offset.span, sync.margin());
    // A packet that is not decrypted shows only as its ciphertext.
    let encrypted = packet.tunnel.filter(|outer| outer.encapsulation.is_encrypted());
    let on_wire = encrypted.map_or(packet.tuple, |outer| outer.tuple());
    let selected_since = state.selected_since(on_wire).ok_or(CoverageGap::FilteredOut)?;
    let is_covered =
        |time: &Time| span.start.max(selected_since) + margin <= *time && *time + margin <= span.end.min(state.now);
    // Data that is sent again is reported only if it has been seen before.
    let is_data = packet.segment().is_some_and(|segment| !segment.syn);
    let covered = sent.into_iter().find(is_covered).filter(|_| !is_data || sent.iter().all(is_covered));
    let time = covered.ok_or(CoverageGap::NotTracingThen)?;
    let since = Time(time.0.saturating_sub(margin.as_nanos() as u64));
    match state.blind_spot([packet.tuple, on_wire], since, &[KernelProbe::Devices]) {
        Some(BlindSpot::LostEvents) => Err(CoverageGap::LostEvents),
        Some(BlindSpot::Missing(_)) => Err(CoverageGap::NoDeviceProbes),
        // A connection that has ended can have looked healthy from there.
        None if flow.has_opened_and_closed() && state.gaps.last_summed.is_some() => Err(CoverageGap::Summed),
        None => Ok(sync),
    }
}

pub(super) fn crossing(direction: Direction, from: &Member, to: &Member, arrived: bool) -> Hop {
    let [from, to] = [from, to].map(|member| member.analysis.state.name.clone());
    Hop::new(direction, PlaceKind::Network, String::new(), NetnsId::default(), HopStep::Network { from, to, arrived })
}

/// The request's hops through every leg and the reply's hops back, as far as the leg that failed, whose hops are `own`.
fn hops(legs: &[Leg], culprit: usize, failed: Option<Direction>, own: Vec<Hop>) -> Vec<Hop> {
    let last = if failed == Some(Direction::Request) { culprit } else { legs.len() - 1 };
    let first = if failed.is_some() { culprit } else { 0 };
    let stages = (0..=last)
        .map(|index| (Direction::Request, index))
        .chain((first..=last).rev().map(|index| (Direction::Reply, index)));
    let (mut all, mut previous) = (Vec::new(), None);
    for (direction, index) in stages {
        let Leg { member, flow, .. } = legs[index];
        let told: Vec<_> = match &flow.side(direction).path {
            _ if index == culprit => own.iter().filter(|hop| hop.direction == direction).cloned().collect(),
            Some(path) => hops_with_rules(&member.analysis.state, flow, direction, path),
            None => Vec::new(),
        };
        if !told.is_empty()
            && let Some((_, from)) = previous.replace((direction, member)).filter(|(earlier, _)| *earlier == direction)
        {
            all.push(crossing(direction, from, member, true));
        }
        all.extend(told);
    }
    all
}
