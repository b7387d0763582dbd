//! Packets that were wrapped, sent to another node, and rejected or never answered.

use super::answer_label;
use crate::diagnose::{Cause, HopStep, Verdict, case::Case, finding::Explanation};

const TUNNEL_NO_REPLY: Cause = Cause("tunnel-no-reply");
const TUNNEL_REJECTED: Cause = Cause("tunnel-rejected");
const PEER_NO_REPLY: Cause = Cause("peer-no-reply");

pub fn explain(case: &Case) -> Option<Explanation> {
    rejected(case).or_else(|| unanswered(case))
}

fn rejected(case: &Case) -> Option<Explanation> {
    let answer = case.failure.answer.as_ref().filter(|answer| answer.first().packet.rejects_tunnel())?;
    let (outer, by) = (case.last().packet.tunnel?, answer.first().packet.sender());
    let (local, peer, port) = (outer.src.address, outer.dst.address, outer.dst.port);
    let summary = format!(
        "The {} was wrapped for node {peer} on UDP port {port} (VXLAN), and {by} answered the outer packet with {}. A \
         firewall rejects that port, the node is not there, or its tunnel is down or on another port.",
        case.packet(),
        answer_label(answer),
    );
    let explanation = Explanation::new(Verdict::Refused, TUNNEL_REJECTED, summary)
        .now(format!("Check that {peer} is up, that its firewall allows UDP port {port} from {local}, and that its tunnel uses that port (`ip -d link`)."));
    Some(explanation.observed(format!("the ICMP error from {by} quotes the outer packet")))
}

fn unanswered(case: &Case) -> Option<Explanation> {
    let outer = case.last().packet.tunnel.filter(|_| case.vanished())?;
    let (local, peer, port) = (outer.src.address, outer.dst.address, outer.dst.port);
    let tunnel = case
        .hops
        .iter()
        .find_map(|hop| if let HopStep::Wrap { device, .. } = &hop.step { Some(device.as_str()) } else { None });
    let sent = format!(
        "The {} was wrapped by {} and left by {} for node {peer} on UDP port {port} (VXLAN, VNI {}), and nothing came back.",
        case.packet(),
        tunnel.unwrap_or("the tunnel"),
        case.device()?,
        outer.vni,
    );
    let inner = case.last().packet.tuple.dst.address;
    let look_there = format!("Run podpath on {peer} to see whether it arrives, and what becomes of it there.");
    let explanation = if case.flows.last_reply_through(peer) > Some(case.failure.path.first().time) {
        let summary = format!(
            "{sent} Other flows through that tunnel are answered, so the suspects are that node, a policy on it, and {inner} itself."
        );
        Explanation::new(Verdict::Lost, PEER_NO_REPLY, summary)
            .now(look_there)
            .observed(format!("other replies have come from {peer} since"))
    } else {
        let summary = format!(
            "{sent} Nothing on this node dropped it. The first suspect is a security group or firewall that blocks UDP \
             {port} between {local} and {peer}; the next is that node, or {inner} on it."
        );
        Explanation::new(Verdict::Lost, TUNNEL_NO_REPLY, summary)
            .now(format!(
                "Allow UDP port {port} between {local} and {peer}, both ways, in their security groups and firewalls."
            ))
            .now(look_there)
            .for_good(format!(
                "Put UDP {port} between all nodes into the security group or firewall rules that new nodes get."
            ))
    };
    Some(explanation.observed(format!("the outer packet left as UDP {} -> {}", outer.src, outer.dst)))
}
