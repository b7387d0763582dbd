//! Packets that were wrapped, sent to another node, and never answered.

use crate::diagnose::{Cause, HopStep, Verdict, case::Case, finding::Explanation};

const TUNNEL_NO_REPLY: Cause = Cause("tunnel-no-reply");
const PEER_NO_REPLY: Cause = Cause("peer-no-reply");

pub fn explain(case: &Case) -> Option<Explanation> {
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
