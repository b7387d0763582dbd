//! Packets that left one node and, as the other's recording proves, never reached it.

use podpath_model::Protocol;

use super::{general, tunnel};
use crate::{Cause, HopStep, Verdict, case::Case, finding::Explanation, flow::Direction, words::host_label};

const TUNNEL_BLOCKED: Cause = Cause("tunnel-blocked");
const MTU_BLACK_HOLE: Cause = Cause("mtu-black-hole");
const FOREIGN_SOURCE: Cause = Cause("foreign-source-address");
const LOST_BETWEEN_NODES: Cause = Cause("lost-between-nodes");

/// What the sender alone can say. Any other cause of its own explains the loss already.
pub const SUSPICIONS: [Cause; 4] =
    [general::NO_REPLY, general::UDP_SILENCE, tunnel::TUNNEL_NO_REPLY, tunnel::PEER_NO_REPLY];

/// Every link carries packets of this length.
const ALWAYS_FITS: u32 = 576;

pub struct Gap<'a> {
    /// The sender's.
    pub case: &'a Case<'a>,
    pub receiver: &'a str,
    /// The largest packet that did get from the one to the other at about that time, in the same kind of wrapping.
    pub largest_passed: Option<u32>,
    /// Whether any has since this one was sent.
    pub others_pass: bool,
}

pub fn explain(gap: &Gap) -> Explanation {
    let Gap { case, receiver, .. } = *gap;
    let (sender, device) = (&case.state.name, case.device().unwrap_or_default());
    let proof = format!("The {} left {sender} by {device} and never reached {receiver}", case.packet());
    black_hole(gap, &proof).or_else(|| blocked_tunnel(gap, &proof)).or_else(|| foreign_source(gap, &proof)).unwrap_or_else(|| {
        let tuple = case.last().packet.tuple;
        let (src, dst) = case.last().packet.wire_ends();
        let what = match (case.last().packet.tunnel, tuple.protocol) {
            (Some(outer), _) => format!("UDP port {} from any source port", outer.dst.port),
            (None, Protocol::Icmp) => "ICMP".to_owned(),
            (None, protocol) if case.failure.direction == Direction::Reply => format!("replies from {protocol} port {}", tuple.src.port),
(None, protocol) => format!("{protocol} port {}", tuple.dst.port),
        };
        let others = if gap.others_pass { " Other packets between them arrive." } else { "" };
        let summary = format!(
            "{proof}, so the network between them lost it.{others} The suspects are a security group, network ACL or \
             route for {what}, from {src} to {dst}."
        );
        Explanation::new(Verdict::Lost, LOST_BETWEEN_NODES, summary).now(format!("Allow {what}, from {src} to {dst}, in the network between {sender} and {receiver}."))
    })
}

fn black_hole(&Gap { case, receiver, largest_passed, .. }: &Gap, proof: &str) -> Option<Explanation> {
    let (last, device) = (case.last(), case.device()?);
    let mtu = case.state.link(last.netns?, last.device?)?.mtu;
    let lost = last.packet.wire_length().min(mtu);
    let passed = largest_passed.filter(|&passed| passed < lost && lost > ALWAYS_FITS)?;
    let summary = format!(
        "{proof}, while smaller packets did: the largest that passed had {passed} bytes, and the smallest lost {lost}. \
         That is an MTU black hole: {device} has MTU {mtu}, and something between the nodes carries less and does not say so."
    );
    let explanation = Explanation::new(Verdict::Lost, MTU_BLACK_HOLE, summary)
        .now(format!("Find the path's MTU between {passed} and {lost} (`ping -M do -s SIZE` to {receiver}), and set {device} and the CNI's MTU to fit it."))
        .for_good("Give every link between the nodes the same MTU, and let ICMP \"packet too big\" through.");
    Some(explanation.observed(format!("{receiver} received a packet of {passed} bytes from {}", case.state.name)))
}

fn blocked_tunnel(&Gap { case, receiver, others_pass, .. }: &Gap, proof: &str) -> Option<Explanation> {
    let outer = case.last().packet.tunnel.filter(|_| !others_pass)?;
    let (sender, local, peer, port) = (&case.state.name, outer.src.address, outer.dst.address, outer.dst.port);
    let wrapper = case
        .hops
        .iter()
        .find_map(|hop| if let HopStep::Encapsulate { device, .. } = &hop.step { Some(device.as_str()) } else { None });
    let summary = format!(
        "{proof}, wrapped by {} for UDP port {port} (VXLAN). So the network between {sender} ({local}) and {receiver} \
         ({peer}) lost it, as it does when a security group or firewall blocks that port.",
        wrapper.unwrap_or("its tunnel"),
    );
    let explanation = Explanation::new(Verdict::Lost, TUNNEL_BLOCKED, summary)
        .now(format!(
            "Allow UDP port {port} between {local} and {peer}, both ways, in their security groups and firewalls."
        ))
        .for_good(format!(
            "Put UDP {port} between all nodes into the security group or firewall rules that new nodes get."
        ));
    Some(explanation)
}

/// A pod's own address on the wire, where nothing suggests that the network knows it.
fn foreign_source(&Gap { case, others_pass, .. }: &Gap, proof: &str) -> Option<Explanation> {
    let (state, last) = (case.state, case.last());
    let source = Some(last.packet.sender()).filter(|_| last.packet.tunnel.is_none() && !others_pass)?;
    let mut subnets = state.node.addresses.iter().filter(|held| Some(held.device) == last.device);
    if state.node.owns(source)
        || state.pod_at(source).is_some_and(|pod| pod.eni.is_some())
        || subnets.any(|held| held.address.contains(&source))
    {
        return None;
    }
    let (sender, device) = (&state.name, case.device()?);
    let summary = format!(
        "{proof}. It was not wrapped, and its source address {source} ({}) is foreign to {device} and its subnet. The first \
         suspect is the cloud's source/destination check, which discards such packets; the next is a security group.",
        host_label(state, source),
    );
    let explanation = Explanation::new(Verdict::Lost, FOREIGN_SOURCE, summary)
        .now(format!("Turn the source/destination check off for {sender} and the other nodes, and allow the pod range in their security groups."))
        .for_good("Have the CNI do that (Calico's awsSrcDstCheck: Disable), or have it wrap pod traffic.");
    Some(explanation.inferred(format!("{source} is in no subnet of {device}")))
}
