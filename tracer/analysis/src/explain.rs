//! Makes findings: runs the causes on a case, and adds the path and the circumstances.

use std::sync::Arc;

use podpath_model::{NetnsId, NodeState, Observer, Point, Protocol};

use crate::{
    AddressFamily, Confidence, Culprit, Destination, Device, Diagnosis, DnsQuery, ErrorReply, FailedPacket, FailedRead,
    Finding, Hop, LegKind, Outcome, PacketKind, RuledOut, Task, Timing, Verdict,
    case::{Case, FlowCase, SymptomCase},
    causes::{self, Diagnosed},
    changes,
    datapaths::{cilium, encryption, mesh, outside, policy_checks, tunnel},
    expected,
    flow::{Direction, DropKind, FailureKind, Flow, Path, SymptomKind},
    hops::{hops, hops_with_rules},
    names::netns_name,
};

/// Who tried to reach what.
pub struct Ends {
    pub source: String,
    pub destination: Destination,
    pub protocol: Protocol,
}

pub fn failure(case: Case) -> Finding {
    let outer = encryption::outer_packet(&case);
    let Case { state, flows, failure, .. } = case;
    let mut finding = of_packet(case);
    if let Some(outer) = outer.filter(|_| finding.culprit.is_off_node()) {
        let since = failure.path.first().time;
        let hops =
            encryption::blame_dropped_ciphertext(&mut finding, (state, flows), (outer, failure.direction), since);
        finding.hops.extend(hops.unwrap_or_default());
    }
    finding
}

fn of_packet(case: Case) -> Finding {
    let (cause, mut diagnosis) = diagnose(&case);
    let is_beyond_node = diagnosis.culprit.is_off_node() && case.vanished();
    let ruled_out = if is_beyond_node { ruled_out(&case) } else { Vec::new() };
    if is_beyond_node
        && diagnosis.confidence == Confidence::Suspected
        && let Some(task) = egress_programs_to_check(&case)
    {
        diagnosis = diagnosis.quick_fix(task);
    }
    let policy_checks = policy_checks::of_failure(&case);
    let Case { state, flows, flow, failure, .. } = case;
    let outcome = match failure.kind {
        _ if diagnosis.verdict == Verdict::Refused && failure.answer.is_some() => Outcome::Refused,
        FailureKind::Unanswered => Outcome::NoReply { tries: Some(flow.tries(failure.direction)) },
        _ => Outcome::Dropped { place: case.hops.last().map_or(&state.name, |hop| &hop.name).clone() },
    };

    let mut hops = Vec::new();
    if let (Direction::Reply, Some(request)) = (failure.direction, &flow.request.path) {
        hops = hops_with_rules(state, flow, Direction::Request, request);
    }
    let mut own_hops = case.hops;
    if let Culprit::RoutingLoop { place, device, .. } = &diagnosis.culprit {
        keep_two_laps(&mut own_hops, place, device);
    }
    hops.extend(own_hops);
    // An error that was made where the packet was dropped has no path worth showing.
    if let (FailureKind::Refused, Some(answer)) = (failure.kind, &failure.answer) {
        hops.extend(hops_with_rules(state, flow, Direction::Reply, answer));
    }

    let last = failure.path.last();
    let packet = FailedPacket {
        kind: PacketKind::of(&failure.path.first().packet),
        direction: failure.direction,
        answer: failure.answer.as_ref().map(|answer| ErrorReply::of(&answer.last().packet)),
    };
    Finding {
        packet: Some(packet),
        query: failure
            .path
            .dns()
            .filter(|query| query.code.is_none() && flow.landmarks.is_none())
            .map(|query| DnsQuery::of(query, None)),
        leg: mesh::is_proxys_own(state, flow).then_some(LegKind::ProxysOwn),
        ruled_out,
        policy_checks,
        time: last.time,
        wall_time: state.clock.wall(last.time),
        backends: flows.backend_counts(flow),
        changes: changes::behind(state, flow, &failure.path),
        failed_reads: failed_reads(state, failure.path.last_netns()),
        ..of_flow(state, flow, outcome, (cause, diagnosis), hops)
    }
}

/// A loop through `device` has dozens of laps, and the rest say nothing new.
fn keep_two_laps(hops: &mut Vec<Hop>, place: &str, device: &Device) {
    let starts_lap =
        |hop: &Hop| hop.name == place && hop.route().is_some_and(|route| route.device.as_ref() == Some(device));
    let starts: Vec<_> = (0..hops.len()).filter(|&index| starts_lap(&hops[index])).collect();
    if let [_, second, .., last] = starts[..] {
        hops.drain(second..last);
    }
}

/// A condition of the expected path that fails comes before whatever then happened to the packet.
fn diagnose(case: &Case) -> Diagnosed {
    let mut ends = case.ends().to_vec();
    // After SNAT the packet needs the way that the node's own address has.
    let source = case.last().packet.sender();
    if source != ends[0].address && case.state.node.owns(source) && case.vanished() {
        ends.push(expected::End::between(ends[1].address, source));
    }
    // The tunnel found no route to a peer that only a program knows.
    if tunnel::lacked_route(case) {
        ends.push(expected::End::anywhere(AddressFamily::of(source).anywhere()));
    }
    let server = case.flow.destination().address;
    // A node that also has a pod's address answers in its place.
    let is_from_server = |answer: &Arc<Path>| {
        let is_by_node = answer.first().netns == Some(case.state.node.id) && answer.first().ingress.is_none();
        answer.first().packet.sender() == server && !(is_by_node && case.state.pod_at(server).is_some())
    };
    let seen = causes::of_failure(case);
    let legs = match case.drop_kind() {
        _ if seen.0.misdirects => &ends[..1],
        // The server has refused it, so the path works.
        _ if case.verdict() == Verdict::Refused && case.failure.answer.as_ref().is_some_and(is_from_server) => &[],
        // A filter that came after the route lookup may have dropped it only because it was routed wrongly.
        Some(DropKind::Netfilter) if case.ended_in_node() && case.route().is_some() => &ends[..],
        // A device without a carrier has a queue that drops everything.
        Some(DropKind::Qdisc) if case.link().is_some_and(|link| !link.has_carrier) => &ends[..],
        Some(_) if cilium::knows_no_such_pod(case) => &ends[..],
        // Any other filter acted before anything ahead could, but it may have checked the way back to the sender.
        Some(DropKind::Netfilter | DropKind::TcIngress | DropKind::TcEgress | DropKind::Qdisc) => &ends[..1],
        _ => &ends[..],
    };
    let mut fault = expected::first_fault(case.state, legs);
    if let Some((_, diagnosis)) = fault.as_mut().filter(|_| case.verdict().is_failure()) {
        diagnosis.verdict = if case.verdict() == Verdict::Lost { Verdict::Lost } else { Verdict::Dropped };
    }
    prefer_expected(fault, seen)
}

/// If both blame the same culprit, the one that has seen the packet says more, and the other may have a command.
pub fn prefer_expected(fault: Option<Diagnosed>, (cause, mut diagnosis): Diagnosed) -> Diagnosed {
    match fault {
        Some(fault) if fault.0 != cause || fault.1.culprit != diagnosis.culprit => return fault,
        Some((_, expected))
            if diagnosis.advice.commands().next().is_none() && expected.advice.commands().next().is_some() =>
        {
            diagnosis.advice.quick = expected.advice.quick
        }
        _ => {}
    }
    (cause, diagnosis)
}

/// podpath's tc program runs before the others. One of those can take the packet without a drop, and then it never left.
fn egress_programs_to_check(case: &Case) -> Option<Task> {
    let device = case.device().filter(|_| case.last().point == Point::Transmit(Observer::Tc))?;
    let attached = case.snapshot()?.programs_at(device.index, false).into_iter();
    let programs: Vec<_> = attached.filter(|program| !cilium::is_own(program)).map(str::to_owned).collect();
    (!programs.is_empty()).then_some(Task::CheckEgressPrograms { device, programs })
}

fn ruled_out(case: &Case) -> Vec<RuledOut> {
    let mut ruled_out = expected::ruled_out(case.state, &case.ends());
    ruled_out.push(RuledOut::Drop { node: case.state.name.clone() });
    ruled_out
}

/// For a flow that has not failed. `is_probe` says that `why` made it, and that its socket got the answer.
pub fn working_flow(state: &NodeState, flow: &Flow, is_probe: bool) -> Finding {
    // Live tracing has too many working flows to search the rules for each.
    let hops_of = if is_probe { hops_with_rules } else { hops };
    let mut hops = Vec::new();
    for direction in [Direction::Request, Direction::Reply] {
        if let Some(path) = &flow.side(direction).path {
            hops.extend(hops_of(state, flow, direction, path));
        }
    }
    let case = FlowCase { state, flow, is_probe };
    let (cause, mut diagnosis) = causes::of_flow(&case);
    let policy_checks = policy_checks::of_flow(state, flow);
    // A connection that is older than a policy may go on, so only a new one shows that the policy is not enforced.
    let opens = |path: &Arc<Path>| PacketKind::of(&path.first().packet) == PacketKind::Syn;
    if diagnosis.verdict == Verdict::Delivered && (is_probe || flow.request.path.as_ref().is_some_and(opens)) {
        diagnosis = policy_checks::weigh_delivery(&policy_checks, diagnosis);
    }
    if is_probe && diagnosis.verdict == Verdict::Delivered {
        diagnosis = outside::warn(state, flow, diagnosis);
    }
    let outcome = match diagnosis.verdict {
        _ if !case.is_answered() => Outcome::NoReplyYet,
        Verdict::Delivered | Verdict::Degraded => Outcome::Answered { after: flow.connect_time().filter(|_| is_probe) },
        _ => Outcome::AnsweredByProxy,
    };
    let timing = Timing::of(&[flow]).map(Box::new);
    let mut finding = Finding { policy_checks, timing, ..of_flow(state, flow, outcome, (cause, diagnosis), hops) };
    add_symptom(&mut finding, state, flow);
    finding
}

/// Makes the flow's symptom the finding's cause, unless that is a failure already.
pub fn add_symptom(finding: &mut Finding, state: &NodeState, flow: &Flow) {
    let Some(symptom) = flow.symptom().filter(|_| !finding.verdict.is_failure()) else { return };
    let Some((cause, diagnosis)) = causes::of_symptom(&SymptomCase { state, flow, symptom: &symptom.kind }) else {
        return;
    };
    finding.replace_cause(cause, diagnosis);
    finding.node.clone_from(&state.name);
    (finding.time, finding.wall_time) = (symptom.time, state.clock.wall(symptom.time));
    finding.outcome = match &symptom.kind {
        SymptomKind::Queued(wait) => Outcome::Queued { wait: wait.duration(), is_worsening: symptom.is_worsening },
        SymptomKind::Reset(reset) => Outcome::Reset { idle: reset.pause.map(Into::into) },
        SymptomKind::ZeroWindow(_) => Outcome::ZeroWindow,
        SymptomKind::NoResponse { .. } => Outcome::NoResponse,
        SymptomKind::SlowResponse(time) => Outcome::SlowResponse(*time),
        SymptomKind::DnsError { query, code } => {
            finding.query = Some(DnsQuery::of(query, Some(*code)));
            Outcome::DnsCode(code.to_string())
        }
    };
}

fn of_flow(state: &NodeState, flow: &Flow, outcome: Outcome, diagnosed: Diagnosed, hops: Vec<Hop>) -> Finding {
    let ends = Ends { source: flow.source_name(state), destination: flow.asked_for(), protocol: flow.tuple.protocol };
    Finding { backend: flow.backend.map(|_| flow.server()), hops, ..without_packet(state, ends, outcome, diagnosed) }
}

pub fn without_packet(state: &NodeState, ends: Ends, outcome: Outcome, (cause, diagnosis): Diagnosed) -> Finding {
    let Diagnosis { verdict, confidence, culprit, effect, notes, advice, evidence } = diagnosis;
    Finding {
        verdict,
        cause,
        confidence,
        culprit,
        effect,
        notes,
        advice,
        evidence,
        ruled_out: Vec::new(),
        policy_checks: Vec::new(),
        outcome,
        lookup: None,
        query: None,
        timing: None,
        loss_pattern: None,
        leg: None,
        tried: None,
        source: ends.source,
        destination: ends.destination,
        backend: None,
        backends: Vec::new(),
        protocol: ends.protocol,
        packet: None,
        hops: Vec::new(),
        changes: Vec::new(),
        node: state.name.clone(),
        time: state.now,
        wall_time: state.clock.wall(state.now),
        missing_probes: state.coverage.missing.clone(),
        failed_reads: failed_reads(state, None),
        lost_events: state.gaps.lost_events,
    }
}

/// Those of the node, and of the pod that the packet ended in.
fn failed_reads(state: &NodeState, ended_in: Option<NetnsId>) -> Vec<FailedRead> {
    let pod = ended_in.filter(|&netns| netns != state.node.id);
    let snapshots = [state.node.id].into_iter().chain(pod).filter_map(|netns| state.snapshot(netns));
    let failures = snapshots.flat_map(|snapshot| snapshot.failures().map(|failure| (snapshot.netns, failure)));
    let read = |(netns, (part, error)): (_, (_, &str))| FailedRead {
        place: netns_name(state, netns),
        part,
        error: error.to_owned(),
    };
    failures.map(read).collect()
}
