//! Flows that are not failing.

use podpath_model::{NodeState, Protocol};

use crate::{
    Cause, Finding, Verdict, case,
    finding::Explanation,
    flow::{Direction, Flow, Health},
    hops::{hops, hops_with_actors},
    words::{backend_label, destination_label},
};

pub const NONE: Cause = Cause("none");
const NO_REPLY_YET: Cause = Cause("no-reply-yet");

/// `was_probe` means that `why` made the connection, and its socket got the answer.
pub fn finding(state: &NodeState, flow: &Flow, was_probe: bool) -> Finding {
    let paths = [Direction::Request, Direction::Reply].map(|direction| (direction, &flow.side(direction).path));
    let tell = if was_probe { hops_with_actors } else { hops };
    let hops = paths
        .iter()
        .flat_map(|(direction, path)| path.iter().flat_map(|path| tell(state, flow, *direction, path)))
        .collect();
    let who = match flow.backend {
        Some(_) => format!("{} answered for {}.", backend_label(flow), destination_label(flow)),
        None => format!("{} answered.", backend_label(flow)),
    };
    let (headline, explanation) = if was_probe || flow.request.last_packet.is_some() && flow.reply.last_packet.is_some()
    {
        let limit = match flow.tuple.protocol {
            Protocol::Tcp if was_probe => " Only the TCP handshake was tried: no data was sent.",
            _ if !flow.has_paths => " There are too many flows to keep the paths of idle ones.",
            _ => "",
        };
        let delay = flow.request.path.as_ref().zip(flow.reply.path.as_ref()).filter(|_| was_probe);
        let delay = delay.map(|(request, reply)| {
            format!(" in {:.1} ms", reply.last().time.since(request.first().time).as_secs_f64() * 1e3)
        });
        (
            format!("answered{}", delay.unwrap_or_default()),
            Explanation::new(Verdict::Delivered, NONE, format!("{who}{limit}")),
        )
    } else {
        let summary = match flow.health() {
            Health::Waiting => "It is too early to say whether an answer will come.",
            _ => {
                "Packets were seen in one direction only, and none was dropped. That is normal for one-way UDP and for a connection that is ending."
            }
        };
        ("no reply so far".to_owned(), Explanation::new(Verdict::Unknown, NO_REPLY_YET, summary.to_owned()))
    };
    case::finding(state, flow, headline, explanation, hops)
}
