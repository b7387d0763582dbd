//! The host veth's MAC changed after the CNI wrote it into the pod's permanent neighbour entry for its gateway.

use std::net::IpAddr;

use podpath_model::{Mac, Neighbour, Netns, NextHop, NodeState, Pod};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Device, Diagnosis, Edit, Effect, Fact, Note, Verdict, author,
    case::{Case, NodeCase, on_node},
    flow::DropKind,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_pod: Some(check), ..Cause::new("stale-gateway-mac", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    if case.drop_kind()? != DropKind::OtherHost || !case.ended_in_node() {
        return None;
    }
    let (frame, device) = (case.last().frame?, case.device()?);
    let pod = case.state.pod_behind(device.index)?;
    let entry = entry_with(case.state.netns(pod.netns?)?, frame.dst, case.last().packet.sender())
        .filter(|entry| entry.permanent)?;
    let seen = Fact::FrameAddressedTo { sent_to: frame.dst, device: device.clone(), device_mac: frame.device };
    Some(
        Diagnosis { confidence: Confidence::Proven, ..diagnose(case.state, pod, entry, device, frame.device) }
            .observed(seen),
    )
}

fn check(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let Some(inside) = pod.netns.and_then(|netns| node.state.netns(netns)) else { return Vec::new() };
    let stale = |hop: &NextHop| {
        let is_for_gateway =
            |entry: &&Neighbour| entry.permanent && entry.device == hop.device && Some(entry.address) == hop.gateway;
        let entry = inside.neighbours.iter().find(is_for_gateway)?;
        // On a bridge, the gateway's MAC is the bridge's.
        let veth = node.state.far_end(inside.id, hop.device).filter(|veth| veth.master.is_none())?;
        let actual = veth.mac.filter(|&actual| actual != entry.mac)?;
        Some(diagnose(node.state, pod, entry, veth.into(), actual))
    };
    let mut gateways = inside.routes.iter().filter(|route| route.is_default()).flat_map(|route| &route.next_hops);
    gateways.find_map(stale).into_iter().collect()
}

/// A namespace can know one MAC under several addresses. A permanent entry of the packet's family is the likeliest.
pub fn entry_with(netns: &Netns, mac: Mac, family_of: IpAddr) -> Option<&Neighbour> {
    let entries = netns.neighbours.iter().filter(|entry| entry.mac == mac);
    entries.max_by_key(|entry| (entry.address.is_ipv4() == family_of.is_ipv4(), entry.permanent))
}

fn diagnose(state: &NodeState, pod: &Pod, entry: &Neighbour, device: Device, device_mac: Mac) -> Diagnosis {
    let restore = on_node(state, Edit::SetMac { device: device.clone(), mac: entry.mac });
    let culprit =
        Culprit::GatewayEntry { pod: pod.label(), gateway: entry.address, entry_mac: entry.mac, device, device_mac };
    Diagnosis::from_state(Verdict::Dropped, culprit)
        .so(Effect::DropsEveryFrame)
        .note(Note::MacChangedAfterPinning)
        .quick_fix(restore)
        .permanent_fix(author::of_changed_mac(state))
}
