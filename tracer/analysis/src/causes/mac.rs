//! Frames sent to a MAC that the receiving device does not have.

use podpath_model::{Mac, Neighbour, NodeState, Pod};

use crate::{
    Cause, Verdict,
    case::Case,
    finding::Explanation,
    words::{netns_label, shell_word},
};

const STALE_GATEWAY_MAC: Cause = Cause("stale-gateway-mac");
const WRONG_MAC: Cause = Cause("wrong-mac");

pub fn explain(case: &Case) -> Option<Explanation> {
    case.reason().filter(|reason| reason.name == "OTHERHOST")?;
    let (state, last, device) = (case.state, case.last(), case.device()?);
    let frame = last.frame?;
    let (sent_to, actual) = (frame.dst, frame.device);
    let seen = format!("the frame was addressed to {sent_to}, and {device} had {actual}");

    let sender = match state.pod_at(last.packet.sender()).and_then(|pod| pod.netns) {
        Some(pod) if Some(pod) != last.netns => pod,
        _ => state.node.id,
    };
    let who = netns_label(state, sender);
    // A pod knows its gateway's MAC under several addresses.
    let likelihood = |entry: &&Neighbour| (entry.address.is_ipv4() == last.packet.sender().is_ipv4(), entry.permanent);
    let entry = [sender, state.node.id].into_iter().find_map(|netns| {
        state
            .netns(netns)?
            .neighbours
            .iter()
            .filter(|entry| entry.mac == sent_to)
            .max_by_key(likelihood)
            .map(|entry| (netns, entry))
    });
    let pod = last.device.and_then(|device| state.pod_behind(device)).filter(|_| last.netns == Some(state.node.id));

    let explanation = match (pod, entry) {
        (Some(pod), Some((holder, entry))) if entry.permanent && Some(holder) == pod.netns => {
            stale_gateway(&who, entry, &device, actual)
        }
        _ => {
            let summary = format!(
                "{} dropped the {} at {device}: it was sent to MAC {sent_to}, and {device} has {actual} (OTHERHOST).",
                case.place(),
                case.packet(),
            );
            let explanation = Explanation::new(Verdict::Dropped, WRONG_MAC, summary);
            match entry {
                Some((holder, entry)) => {
                    let (holder, link) = (netns_label(state, holder), state.device_name(holder, entry.device));
                    let kind = if entry.permanent { "permanent" } else { "cached" };
                    explanation
                        .now(format!("Correct the {kind} neighbour entry for {} on {link} in {holder}, which still has {sent_to}.", entry.address))
                        .inferred(format!("{holder} has a {kind} neighbour entry from {} to {sent_to}", entry.address))
                }
                None => explanation.now(format!(
                    "Correct the neighbour entry that has {sent_to} on the sender, whose MAC is {}.",
                    frame.src
                )),
            }
        }
    };
    Some(explanation.observed(seen))
}

/// A pod whose permanent entry for its gateway is not its host veth's MAC.
pub fn from_state(state: &NodeState, pod: &Pod) -> Option<Explanation> {
    let inside = state.netns(pod.netns?)?;
    let mut gateways = inside.routes.iter().filter(|route| route.is_default()).flat_map(|route| &route.next_hops);
    gateways.find_map(|hop| {
        let entry = inside
            .neighbours
            .iter()
            .find(|entry| entry.permanent && entry.device == hop.device && Some(entry.address) == hop.gateway)?;
        let veth = state.far_end(inside.id, hop.device).filter(|veth| veth.master.is_none())?;
        veth.mac
            .filter(|&actual| actual != entry.mac)
            .map(|actual| stale_gateway(&pod.label(), entry, &veth.name, actual))
    })
}

fn stale_gateway(who: &str, entry: &Neighbour, device: &str, actual: Mac) -> Explanation {
    let (gateway, sent_to) = (entry.address, entry.mac);
    let summary = format!(
        "{who} sends to {sent_to}, its permanent neighbour entry for gateway {gateway}, but the host veth {device} now \
                 has {actual}. The node drops every frame from the pod as meant for another host (OTHERHOST), before \
                 netfilter sees it. The MAC changed after the CNI pinned it, as udev does to new veths."
    );
    Explanation::new(Verdict::Dropped, STALE_GATEWAY_MAC, summary)
        .now(format!("ip link set dev {} address {sent_to}", shell_word(device)))
        .for_good(
            "Set MACAddressPolicy=none for veths in the node image, in a .link file under /etc/systemd/network that \
                     sorts before 99-default.link, and recreate the pods.",
        )
        .inferred(format!("{who} has a permanent neighbour entry from {gateway} to {sent_to}"))
}
