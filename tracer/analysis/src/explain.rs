//! Makes findings: runs the causes on a case, and adds the path and the circumstances.

use podpath_model::{NetnsId, NodeState, Protocol};

use crate::{
    Culprit, Destination, Device, Diagnosis, ErrorReply, FailedPacket, FailedRead, Finding, Hop, Outcome, PacketKind,
    Verdict,
    case::{Case, FlowCase},
    causes::{self, Diagnosed},
    changes,
    flow::{Direction, FailureKind, Flow},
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
    let (cause, diagnosis) = causes::of_failure(&case);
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
    let (cause, diagnosis) = causes::of_flow(&case);
    let outcome = match (&flow.request.path, &flow.reply.path) {
        _ if !case.is_answered() => Outcome::NoReplyYet,
        _ if diagnosis.verdict != Verdict::Delivered => Outcome::AnsweredByProxy,
        (Some(request), Some(reply)) if is_probe => {
            Outcome::Answered { after: Some(reply.last().time.since(request.first().time)) }
        }
        _ => Outcome::Answered { after: None },
    };
    of_flow(state, flow, outcome, (cause, diagnosis), hops)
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
        outcome,
        lookup: None,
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
        lost_events: state.lost_events,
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
