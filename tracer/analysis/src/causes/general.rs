//! The answer for a failure that has no named cause: what the packet was, where it ended, and how it got there.

use podpath_model::{Content, HookResult, KernelProbe, Protocol};

use super::reasons;
use crate::{
    Cause, HopStep, Verdict,
    case::Case,
    finding::Explanation,
    flow::{Direction, End, FailureKind, Path},
    words::{backend_label, host_label},
};

pub const KERNEL_DROP: Cause = Cause("kernel-drop");
pub const RESET: Cause = Cause("connection-reset");
pub const ICMP_ERROR: Cause = Cause("icmp-error");
pub const NO_REPLY: Cause = Cause("no-reply");
const NO_ANSWER: Cause = Cause("no-answer");
pub const NOT_OBSERVED: Cause = Cause("not-observed");
pub const UDP_SILENCE: Cause = Cause("udp-silence");
const INCOMPLETE_TRACE: Cause = Cause("incomplete-trace");

/// The causes that deeper probes could add to.
pub const GENERAL: [Cause; 4] = [KERNEL_DROP, NO_REPLY, NOT_OBSERVED, super::netfilter::FIREWALL_RULE];

pub const UNNAMED: [Cause; 4] = [KERNEL_DROP, RESET, ICMP_ERROR, NO_REPLY];

/// Silence proves nothing if the answer or a drop could have gone unseen, or if no answer was owed.
pub fn doubt(case: &Case) -> Option<Explanation> {
    if case.failure.kind != FailureKind::Unanswered {
        return None;
    }
    let (state, tuple) = (case.state, case.flow.tuple);
    let last_seen = format!("The {} was last seen {}.", case.packet(), whereabouts(case));
    let gap = if state.last_loss >= Some(case.failure.path.first().time) {
        format!("{} events were lost", state.lost_events)
    } else if let Some(probe) =
        [KernelProbe::Devices, KernelProbe::Drops].into_iter().find(|&probe| state.coverage.lacks(probe))
    {
        format!("podpath cannot see {} here", probe.shows())
    } else if tuple.protocol == Protocol::Udp && !tuple.is_dns() && case.failure.direction == Direction::Request {
        let summary = format!(
            "{last_seen} Nothing dropped it there and nothing came back, which over UDP can be success as well as loss."
        );
        return Some(
            Explanation::new(Verdict::Unknown, UDP_SILENCE, summary)
                .now("Check on the receiving side whether it arrived."),
        );
    } else {
        return None;
    };
    let summary = format!("{last_seen} No answer was seen, but {gap}, so an answer or a drop may have been missed.");
    Some(
        Explanation::new(Verdict::Unknown, INCOMPLETE_TRACE, summary)
            .now("Trace less at once: use a filter, or `podpath why` for this one connection."),
    )
}

pub fn explain(case: &Case) -> Explanation {
    match (case.failure.kind, &case.failure.answer) {
        (FailureKind::Refused, Some(answer)) => refused(case, answer),
        (FailureKind::Unanswered, _) => unanswered(case),
        _ => dropped(case),
    }
}

pub fn answer_label(answer: &Path) -> String {
    match answer.last().packet.content {
        Content::IcmpError(error) => error.to_string(),
        _ => "a reset".to_owned(),
    }
}

fn whereabouts(case: &Case) -> String {
    let (place, device) = (case.place(), case.device().unwrap_or_default());
    match case.failure.path.end {
        End::Left => format!("leaving {place} by {device}"),
        End::Arrived => format!("arriving in {place}"),
        _ if device.is_empty() => format!("in {place}"),
        _ => format!("at {device} in {place}"),
    }
}

/// " It came in by X and was routed by ...", as far as either happened.
pub fn way(case: &Case) -> String {
    let in_node = || case.hops.iter().filter(|hop| hop.place == "node");
    let entry = in_node().find_map(|hop| if let HopStep::In { device, .. } = &hop.step { Some(device) } else { None });
    let bridge = in_node().find_map(|hop| if let HopStep::Bridge { device } = &hop.step { Some(device) } else { None });
    let onward = case
        .route()
        .map(|route| format!("was routed with {}", route.describe()))
        .or(bridge.map(|bridge| format!("was bridged by {bridge}")));
    let parts: Vec<_> = entry.map(|device| format!("came in by {device}")).into_iter().chain(onward).collect();
    if parts.is_empty() { String::new() } else { format!(" It {}.", parts.join(" and ")) }
}

fn dropped(case: &Case) -> Explanation {
    let reason = case.reason().map(|reason| reason.name);
    let function = case.drop_site().and_then(|site| site.function.as_deref());
    let meaning = reasons::meaning(reason, function);
    let hook = case.hops.iter().find_map(|hop| match &hop.step {
        HopStep::Netfilter { hook, verdict: Some(HookResult::Drop) } => Some(format!(" at the {hook} hook")),
        _ => None,
    });
    let site = match (reason, function) {
        (Some(reason), Some(function)) => format!("{reason} in {function}"),
        (Some(only), None) => only.to_owned(),
        (None, Some(function)) => format!("in {function}, with no reason given"),
        (None, None) => "no reason or place given".to_owned(),
    };
    let packet = case.packet();
    let mut summary = format!(
        "{} dropped the {}: {}{} ({site}).{}",
        case.place(),
        packet.trim_end_matches(','),
        meaning.what,
        hook.unwrap_or_default(),
        way(case),
    );
    let mut verdict = Verdict::Dropped;
    if let Some(answer) = &case.failure.answer {
        summary += &format!(" The sender got {}.", answer_label(answer));
        // A closed port or a rejecting rule says no. Other errors only report a packet that could not be carried.
        if matches!(reason, Some("NO_SOCKET" | "NETFILTER_DROP")) {
            verdict = Verdict::Refused;
        }
    }
    Explanation::new(verdict, KERNEL_DROP, summary).now(meaning.advice)
}

fn refused(case: &Case, answer: &Path) -> Explanation {
    let packet = &answer.first().packet;
    let by = host_label(case.state, packet.sender());
    let summary = format!("The {} was answered with {} from {by}.{}", case.packet(), answer_label(answer), way(case));
    let backend = backend_label(case.flow);
    let explanation = match packet.content {
        Content::IcmpError(_) => Explanation::new(Verdict::Refused, ICMP_ERROR, summary).now(format!(
            "Look on {by} for a rejecting rule or a missing route, and check that {backend} exists and listens."
        )),
        _ => Explanation::new(Verdict::Refused, RESET, summary)
            .now(format!("Check that something listens on {backend}, and that the Service's targetPort is that port.")),
    };
    explanation.observed(format!("{} came back from {}", answer_label(answer), packet.sender()))
}

fn unanswered(case: &Case) -> Explanation {
    let (packet, place, way) = (case.packet(), case.place(), way(case));
    let to = case.last().packet.tuple.dst;
    let to_label = to.label(case.flow.tuple.protocol);
    match case.failure.path.end {
        End::Left => {
            let device = case.device().unwrap_or_default();
            let summary = format!(
                "The {packet} left {place} by {device} and nothing came back.{way} Nothing here dropped it, so the suspects \
                 are a security group, network ACL or firewall on the way to {to_label}, and that host itself."
            );
            let port = match (case.failure.direction, case.flow.tuple.protocol) {
                (Direction::Request, protocol @ (Protocol::Tcp | Protocol::Udp)) => {
                    format!("{protocol} port {}", to.port)
                }
                (_, protocol) => protocol.to_string(),
            };
            Explanation::new(Verdict::Lost, NO_REPLY, summary)
                .now(format!(
                    "Check that {port} is allowed from {} to {}, and the replies back.",
                    case.last().packet.sender(),
                    to.address
                ))
                .now(format!("Run podpath on the node that has {} to see whether it arrives.", to.address))
                .observed(format!("the packet was handed to {device} as {}", case.last().packet.tuple))
        }
        End::Arrived => {
            let summary = format!("The {packet} reached {place}, which neither answered nor dropped it.{way}");
            Explanation::new(Verdict::Unknown, NO_ANSWER, summary).now(format!(
                "Check the process behind {to_label}: it may be stuck, or its accept queue full (`ss -ltn` in the pod)."
            ))
        }
        End::InTransit | End::Dropped => {
            let summary = format!("The {packet} was last seen {}, and no drop followed.{way}", whereabouts(case));
            Explanation::new(Verdict::Unknown, NOT_OBSERVED, summary).now(
                "Look for what can take a packet without dropping it: a tc or XDP program, an NFQUEUE rule, or IPsec.",
            )
        }
    }
}
