//! What the full-size packets, the request and the DNS answer of an attempt add to how it opened.

use std::{net::IpAddr, sync::Arc};

use podpath_model::{
    Endpoint, Handshake, IfIndex, Judgement, NodeState, PacketEvent, Point, Protocol, Role, SETTLE, SizeResult,
    SocketOutcome, Tunnel, WayBack, WebFailure,
};

use super::attempt::{Attempt, GRACE};
use crate::{
    Address, Analysis, Culprit, Destination, Device, Finding, NamedAddress, Note, Outcome, Verdict,
    case::{Case, CheckCase, ProbeCase},
    causes, explain,
    flow::{Direction, End, Failure, FailureKind, Flow, Path},
};

/// `None` while it is too early to say.
pub fn conclude(attempt: &Attempt, analysis: &mut Analysis) -> Option<Arc<Finding>> {
    let (opening, checks) = (attempt.opening.as_ref()?, &attempt.checks);
    let is_about_data = checks.size.is_some() || checks.web.is_some();
    if opening.verdict.is_failure() || !is_about_data && checks.dns.is_none() && checks.repeated_syns == 0 {
        return Some(opening.clone());
    }
    let flow = attempt.flow.and_then(|id| analysis.flows.get(id));
    // Only the reset itself tells who sent it, and the socket may know of it before the trace does.
    let awaits_reset = checks.web.as_ref().is_some_and(|web| matches!(web.failure, Some((_, WebFailure::Reset))))
        && flow.and_then(|flow| flow.landmarks.as_ref()?.reset.as_ref()).is_none();
    let wait = if awaits_reset { GRACE } else { SETTLE };
    if is_about_data && analysis.state.now.since(attempt.checked) <= wait && !analysis.snapshots.are_over {
        return None;
    }
    if let Some(failure) = flow.and_then(|flow| lost_packet(attempt, flow)) {
        return of_lost_packet(attempt, analysis, failure).map(Arc::new);
    }

    let proxy = Some(&opening.culprit).filter(|culprit| matches!(culprit, Culprit::Proxy { .. }));
    let case = CheckCase {
        state: &analysis.state,
        flow,
        asked: attempt.start.asked(),
        server: server(attempt),
        checks,
        proxy,
    };
    let mut finding = Finding::clone(opening);
    let status = checks.web.as_ref().and_then(|web| web.status);
    let has_ended_well = checks.web.as_ref().is_some_and(|web| web.failure.is_none());
    if let Some((cause, diagnosis)) = causes::of_check(&case) {
        finding.replace_cause(cause, diagnosis);
        finding.outcome = match (&checks.dns, status) {
            (Some(answer), _) => Outcome::DnsCode(answer.code.clone()),
            _ if matches!(finding.culprit, Culprit::Mtu { .. } | Culprit::PathMtu { .. }) => {
                Outcome::LargeRepliesDoNotFit
            }
            (_, Some(status)) if has_ended_well => Outcome::HttpStatus(status),
            _ => Outcome::FailedAfterHandshake,
        };
    } else if let Some(status) = status.filter(|_| has_ended_well) {
        finding.replace_cause(causes::NONE, causes::delivered().note(proxy.map(|_| Note::ThroughProxy)));
        finding.outcome = Outcome::HttpStatus(status);
        // The proxy is no backend.
        finding.backend.take_if(|_| matches!(proxy, Some(Culprit::Proxy { is_inbound: false, .. })));
    } else if checks.web.is_some()
        || checks.size.is_some_and(|size| matches!(size.result, SizeResult::Lost { .. } | SizeResult::Stalled))
    {
        // Something was lost, and the trace does not have it.
        let unseen =
            ProbeCase::Untraced { state: &analysis.state, attempt: &attempt.start, outcome: &SocketOutcome::Waiting };
        let (cause, diagnosis) = causes::of_probe(&unseen);
        finding.replace_cause(cause, diagnosis);
        finding.outcome = Outcome::FailedAfterHandshake;
    }
    if let Some((timing, first_byte)) =
        finding.timing.as_mut().zip(checks.web.as_ref().and_then(|web| web.first_byte_time))
    {
        **timing = timing.with_first_byte(first_byte);
    }
    if finding.verdict == Verdict::Delivered {
        add_notes(&mut finding, &case);
    }
    Some(finding.into())
}

/// The backend that the attempt got to, or else its target.
pub fn server(attempt: &Attempt) -> NamedAddress {
    let target = NamedAddress { address: Address::of(attempt.start.target, attempt.start.protocol), name: None };
    let Some(opening) = &attempt.opening else { return target };
    let is_own_proxy = matches!(opening.culprit, Culprit::Proxy { is_inbound: false, .. });
    match (&opening.backend, &opening.destination) {
        (Some(backend), _) if !is_own_proxy => backend.clone(),
        (_, Destination::Address(asked)) => asked.clone(),
        _ => target,
    }
}

/// The packet whose loss has made a check fail, if the trace has one.
fn lost_packet(attempt: &Attempt, flow: &Flow) -> Option<Failure> {
    let landmarks = flow.landmarks.as_ref()?;
    let unanswered = |path: &Arc<Path>| Failure::of_silence(Direction::Request, path.clone());
    match attempt.checks.size.map(|size| size.result) {
        Some(SizeResult::Lost { size, .. }) => return landmarks.size_probe(size).map(unanswered),
        Some(SizeResult::Stalled) => return landmarks.size_probes.first().map(unanswered),
        _ => {}
    }
    if let Some((_, WayBack::EchoLost)) = attempt.checks.size.and_then(|size| size.way_back) {
        let dropped = landmarks.echoes.iter().find(|echo| echo.end == End::Dropped)?;
        return Some(Failure::of_silence(Direction::Reply, dropped.clone()));
    }
    let (_, failure) = attempt.checks.web.as_ref()?.failure.as_ref()?;
    let is_of_request =
        |failure: &&Failure| failure.kind == FailureKind::Dropped && !flow.is_size_probe(&failure.path.first().packet);
    let dropped = flow.failure.as_ref().filter(is_of_request).cloned();
    match failure {
        // A rule that rejects the data drops it too.
        WebFailure::Reset => dropped.filter(|dropped| dropped.direction == Direction::Request),
        WebFailure::Silence { was_acknowledged: true } => dropped.filter(|dropped| !dropped.is_over),
        WebFailure::Silence { .. } => dropped.or_else(|| Some(unanswered(&flow.request.wait.as_ref()?.path))),
        _ => None,
    }
}

fn of_lost_packet(attempt: &Attempt, analysis: &mut Analysis, failure: Failure) -> Option<Finding> {
    if !analysis.snapshots.are_ready(&analysis.state, &failure.path, attempt.checked) {
        return None;
    }
    // Other nodes' records are joined to the flow's failure.
    analysis.flows.set_failure(attempt.flow?, failure.clone());
    let mut case = Case::new(&analysis.state, &analysis.flows, analysis.flows.get(attempt.flow?)?, &failure);
    let lost = attempt.checks.size.and_then(|check| match check.result {
        SizeResult::Lost { size, largest_passed } => Some((size, largest_passed)),
        _ => None,
    });
    case.largest_passed = lost.map(|(_, largest_passed)| largest_passed);
    let mut finding = explain::failure(case);
    if let (Some((size, _)), Outcome::NoReply { .. }) = (lost, &finding.outcome) {
        finding.outcome = Outcome::LargePacketLost { size };
    }
    Some(attempt.as_asked(analysis, finding))
}

/// The two that matter most, since a summary is short.
fn add_notes(finding: &mut Finding, case: &CheckCase) {
    let repeats = case.checks.repeated_syns;
    let parted = case.flow.and_then(|flow| parted_ways(case.state, flow)).and_then(|[first, later]| {
        let device = |path: &Path| Some(Device::of(case.state, case.state.node.id, exit(case.state, path)?.0));
        Some(Note::PartedWays { first: device(first)?, later: device(later)? })
    });
    let size = case.checks.size.map(|check| match check.result {
        SizeResult::Passed => {
            Note::FullSizePassed { bytes: check.full, both_ways: matches!(check.way_back, Some((_, WayBack::Passed))) }
        }
        SizeResult::Discovered { mtu } => Note::MtuDiscovered { full: check.full, mtu },
        _ => Note::SizeUntested,
    });
    finding.notes.retain(|note| size.is_none() || !matches!(note, Note::OnlyHandshakeTried));
    finding.notes.splice(..0, [(repeats > 0).then_some(Note::SynRepeated(repeats)), parted].into_iter().flatten());
    finding.notes.extend(size);
    finding.notes.truncate(2);
}

/// The device that a packet left the node by, and the far end of its tunnel.
fn exit(state: &NodeState, path: &Path) -> Option<(IfIndex, Option<IpAddr>)> {
    let is_sent =
        |event: &&PacketEvent| event.netns == Some(state.node.id) && matches!(event.point, Point::Transmit(_));
    let sent = path.events().rfind(is_sent).filter(|_| matches!(path.end, End::Left | End::Arrived))?;
    Some((sent.device?, sent.packet.tunnel.map(|outer| outer.dst.address)))
}

/// The connection's first packet, and a later one that left the node by another way.
pub fn parted_ways<'a>(state: &NodeState, flow: &'a Flow) -> Option<[&'a Arc<Path>; 2]> {
    let landmarks = flow.landmarks.as_ref()?;
    let first = landmarks.request.as_ref()?;
    let first_exit = exit(state, first)?;
    let mut later = flow.request.path.iter().chain(&landmarks.size_probes);
    Some([first, later.find(|path| exit(state, path).is_some_and(|exit| exit != first_exit))?])
}

/// `None` while it is too early to say.
pub fn judge(attempt: &Attempt, analysis: &Analysis) -> Option<Judgement> {
    let is_failure = attempt.finding.as_ref()?.verdict.is_failure();
    let (state, flow) = (&analysis.state, attempt.flow.and_then(|id| analysis.flows.get(id)));
    let handshake = flow.and_then(|flow| handshake(state, flow));
    let echoes = flow.and_then(|flow| flow.landmarks.as_ref()).into_iter().flat_map(|landmarks| &landmarks.echoes);
    let largest_echo = echoes.filter(|echo| echo.end != End::Dropped).map(|echo| echo.first().packet.payload).max();
    Some(Judgement { is_failure, handshake, largest_echo, way_in: flow.and_then(|flow| way_in(state, flow)) })
}

fn handshake(state: &NodeState, flow: &Flow) -> Option<Handshake> {
    let landmarks = flow.landmarks.as_ref().filter(|_| flow.tuple.protocol == Protocol::Tcp)?;
    let (syn, syn_ack) = (landmarks.request.as_ref()?, landmarks.reply.as_ref()?.last().packet.segment()?);
    let is_at_device = |event: &PacketEvent| {
        event
            .netns
            .zip(event.device)
            .and_then(|(netns, device)| state.role(netns, device))
            .is_some_and(|role| role != Role::Loopback)
    };
    // The numbers decide whether the peer's application gets a byte, so they must be those of the handshake itself.
    let opening = syn.first().packet.segment().filter(|segment| segment.opens())?;
    let seq = opening.seq.wrapping_add(1);
    (syn_ack.syn && syn_ack.ack == Some(seq) && syn.events().any(is_at_device)).then_some(Handshake {
        tuple: flow.tuple,
        seq,
        ack: syn_ack.seq.wrapping_add(1),
        flow_label: syn.first().packet.ip_id,
    })
}

fn way_in(state: &NodeState, flow: &Flow) -> Option<(IpAddr, u32)> {
    let reply = Some(flow.landmarks.as_ref()?.reply.as_ref()?.first()).filter(|event| state.is_at_uplink(event))?;
    let Endpoint { address, .. } = flow.destination();
    Some((address, state.node.link(reply.device?)?.mtu.saturating_sub(reply.packet.tunnel.map_or(0, Tunnel::overhead))))
}
