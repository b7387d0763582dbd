//! Wrapped packets that another node rejects or never answers, or that this one turns away.

use podpath_model::{LinkKind, NodeState, Tunnel};

use super::answer_label;
use crate::{
    Cause, HopStep, Verdict,
    case::Case,
    finding::Explanation,
    words::{node_label, shell_word},
};

const TUNNEL_MISMATCH: Cause = Cause("tunnel-mismatch");
const TUNNEL_CHECKSUM: Cause = Cause("tunnel-checksum");
pub const TUNNEL_NO_REPLY: Cause = Cause("tunnel-no-reply");
const TUNNEL_REJECTED: Cause = Cause("tunnel-rejected");
pub const PEER_NO_REPLY: Cause = Cause("peer-no-reply");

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
        .find_map(|hop| if let HopStep::Encapsulate { device, .. } = &hop.step { Some(device.as_str()) } else { None });
    let sent = format!(
        "The {} was wrapped by {} and left by {} for node {} on UDP port {port} (VXLAN, VNI {}), and nothing came back.",
        case.packet(),
        tunnel.unwrap_or("the tunnel"),
        case.device()?,
        node_label(case.state, peer),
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

/// The name, port and VNI of each that is up.
fn tunnels(state: &NodeState) -> impl Iterator<Item = (&str, u16, Option<u32>)> {
    state.node.links.iter().filter(|link| link.up).filter_map(|link| match link.kind {
        LinkKind::Vxlan { port, vni } => Some((link.name.as_str(), port, vni)),
        _ => None,
    })
}

/// A wrapped packet that got as far as this node's UDP layer.
pub fn turned_away(case: &Case) -> Option<Explanation> {
    let (state, last, site) = (case.state, case.last(), case.drop_site()?);
    let outer = last.packet.tunnel.filter(|outer| !outer.is_quoted && state.node.owns(outer.dst.address))?;
    let function = site.function.as_deref().unwrap_or_default();
    let is_in_udp = match &site.reason {
        Some(reason) => ["UDP_CSUM", "NO_SOCKET", "VXLAN_VNI_NOT_FOUND"].contains(&&**reason),
        None => function == "vxlan_rcv" || function.contains("udp"),
    };
    if !is_in_udp {
        return None;
    }
    if site.reason.as_deref() != Some("UDP_CSUM")
        && let Some(mismatch) = mismatch(state, outer, &case.packet())
    {
        return Some(mismatch);
    }
    // With a socket and a device to take it, UDP has one more reason to free a packet.
    let is_checksum = site.reason.as_deref().map_or(function != "vxlan_rcv", |reason| reason == "UDP_CSUM");
    let (own, ..) = tunnels(state).find(|(_, port, _)| *port == outer.dst.port).filter(|_| is_checksum)?;
    let peer = outer.src.address;
    let summary = format!(
        "{} dropped the {} because the VXLAN packet around it, from {peer}, has a bad UDP checksum. The first suspect is \
         checksum offload on that node's tunnel; the next is a device on the way that rewrites packets.",
        state.name,
        case.packet(),
    );
    let explanation = Explanation::new(Verdict::Dropped, TUNNEL_CHECKSUM, summary)
        .now(format!("On {peer}, turn checksum offload off for its tunnel, which here is called {own}."))
        .now(format!("ethtool -K {} tx-checksum-ip-generic off", shell_word(own)))
        .for_good("Upgrade that node's kernel and network driver, or keep the setting in a udev rule.");
    Some(explanation)
}

/// If none of the receiving node's tunnels has the packet's port and VNI.
pub fn mismatch(receiver: &NodeState, outer: Tunnel, packet: &str) -> Option<Explanation> {
    if tunnels(receiver).any(|(_, port, vni)| port == outer.dst.port && vni.is_none_or(|vni| vni == outer.vni)) {
        return None;
    }
    let describe = |(name, port, vni): (&str, u16, Option<u32>)| {
        format!("{name} has port {port} and {}", vni.map_or("any VNI".to_owned(), |vni| format!("VNI {vni}")))
    };
    let own: Vec<_> = tunnels(receiver).take(3).map(describe).collect();
    let own = if own.is_empty() {
        "It has no VXLAN device that is up".to_owned()
    } else {
        format!("There, {}", own.join(", and "))
    };
    let (name, peer) = (&receiver.name, outer.src.address);
    let summary = format!(
        "{name} dropped the {packet} because it came from {peer} wrapped for UDP port {} with VNI {}, which no tunnel \
         of its own takes. {own}.",
        outer.dst.port, outer.vni,
    );
    let explanation = Explanation::new(Verdict::Dropped, TUNNEL_MISMATCH, summary)
        .now(format!("Give the tunnels of {name} and {peer} one port and VNI (`ip -d link`, `bridge fdb`); restarting the CNI's agent rewrites them."))
        .for_good("Give every node the same CNI version and configuration.");
    Some(explanation.inferred(format!("no VXLAN device of {name} has port {} and VNI {}", outer.dst.port, outer.vni)))
}
