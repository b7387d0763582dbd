//! Packets that reach their pod and find no socket to take them.

use podpath_model::{Listener, Protocol};

use super::answer_label;
use crate::{
    Cause, Verdict,
    case::Case,
    finding::Explanation,
    flow::{Direction, End, FailureKind},
    words::destination_label,
};

const NOTHING_LISTENS: Cause = Cause("nothing-listens");
const WRONG_LISTEN_ADDRESS: Cause = Cause("wrong-listen-address");
const ACCEPT_QUEUE_FULL: Cause = Cause("accept-queue-full");

const MAX_LISTED_PORTS: usize = 10;

pub fn explain(case: &Case) -> Option<Explanation> {
    let (failure, protocol, to) = (case.failure, case.flow.tuple.protocol, case.flow.destination());
    let has_no_socket = case.reason().is_some_and(|reason| reason.name == "NO_SOCKET");
    if failure.direction != Direction::Request
        || !(has_no_socket || failure.path.end == End::Arrived)
        || protocol == Protocol::Icmp
    {
        return None;
    }
    let (snapshot, place) = (case.state.snapshot(case.netns())?, case.place());
    let (all, overflows) = (snapshot.listeners.value()?, *snapshot.listen_overflows.value()?);
    let listeners = || all.iter().filter(|listener| listener.protocol == protocol);
    let on_port: Vec<_> = listeners().filter(|listener| listener.endpoint.port == to.port).collect();
    // An IPv6 wildcard takes IPv4 too, unless it was told not to; then the refusal shows it.
    let takes = |listener: &&&Listener| {
        listener.endpoint.address == to.address
            || listener.endpoint.address.is_unspecified()
                && (to.address.is_ipv4() || listener.endpoint.address.is_ipv6())
    };

    if failure.kind == FailureKind::Unanswered {
        let waiting = on_port
            .iter()
            .find(takes)
            .filter(|listener| protocol == Protocol::Tcp && listener.queued > 0 && overflows > 0)?;
        let summary = format!(
            "The {} reached {place}, whose listener on {} has a full accept queue: {} connections wait, for a backlog of {}. \
             The kernel ignores new ones until the process accepts some.",
            case.packet(),
            waiting.endpoint,
            waiting.queued,
            waiting.queued - 1,
        );
        let explanation = Explanation::new(Verdict::Dropped, ACCEPT_QUEUE_FULL, summary)
            .now("The process is stuck or too slow: restart it, or give it more CPU or replicas.")
            .for_good("If it only meets bursts, raise its listen backlog and net.core.somaxconn.");
        return Some(explanation.inferred(format!("{place} has counted {} listen overflows", overflows)));
    }

    let verdict = if failure.answer.is_some() { Verdict::Refused } else { Verdict::Dropped };
    let answer = failure
        .answer
        .as_ref()
        .map(|answer| format!(" It answered with {}.", answer_label(answer)))
        .unwrap_or_default();
    let reached = format!("The {} reached {place}", case.packet());
    if on_port.is_empty() {
        let mut ports: Vec<_> = listeners().map(|listener| listener.endpoint.port).collect();
        ports.sort_unstable();
        ports.dedup();
        let ports: Vec<_> = ports.iter().take(MAX_LISTED_PORTS).map(u16::to_string).collect();
        let instead = if ports.is_empty() {
            format!("It listens on no {protocol} port at all")
        } else {
            format!("It listens on {}", ports.join(", "))
        };
        let advice = match case.flow.backend {
            Some(_) if !ports.is_empty() => {
                format!("Set the targetPort of {} to the port that the pod listens on.", destination_label(case.flow))
            }
            _ => "Use a port that it listens on, or check that the process has started (its log).".to_owned(),
        };
        let summary = format!("{reached}, where nothing listens on {protocol} port {}. {instead}.{answer}", to.port);
        return Some(
            Explanation::new(verdict, NOTHING_LISTENS, summary).now(advice).inferred(instead.replacen("It", &place, 1)),
        );
    }
    on_port.iter().find(takes).is_none().then(|| {
        let bound: Vec<_> = on_port.iter().map(|listener| listener.endpoint.to_string()).collect();
        let summary = format!(
            "{reached}, where the listener is bound to {} and not to {}.{answer}",
            bound.join(" and "),
            to.address
        );
        let any = if to.address.is_ipv4() { "0.0.0.0" } else { "::" };
        Explanation::new(verdict, WRONG_LISTEN_ADDRESS, summary)
            .now(format!("Make the process listen on {any}."))
            .inferred(format!("{place} listens on {}", bound.join(" and ")))
    })
}
