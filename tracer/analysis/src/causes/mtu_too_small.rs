//! A device on the node has too small an MTU for the packets that it gets.

use std::net::IpAddr;

use podpath_model::{IfIndex, Link, LinkKind, NodeState, Packet, Pod, Role, SizeResult, Tunnel, WayBack};

use super::{Cause, Class};
use crate::{
    AddressFamily, Basis, Confidence, Culprit, Diagnosis, Effect, Note, PermanentFix, Task, Verdict,
    case::{Case, CheckCase, NodeCase},
    datapaths::{cilium, tunnel},
    expected::{End, Leg, Namespaces, PeerRouting, RemoteLeg},
    flow::DropKind,
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_check: Some(of_check),
    on_node: Some(check_tunnels),
    on_pod: Some(check_pod),
    on_remote_leg: Some(of_way_in),
    ..Cause::new("mtu-too-small", Class::Root)
};

/// A veth lets a VLAN tag's worth more through.
const VETH_SLACK: u32 = 4;

fn explain(case: &Case) -> Option<Diagnosis> {
    let (state, last) = (case.state, case.last());
    let netns = last.netns?;
    // What has to fit is each of the packets that an offload cuts this one into.
    let size = Packet { tunnel: None, ..last.packet }.wire_length();
    let veth_peer = || state.far_end(netns, last.device?).filter(|peer| size > peer.mtu + VETH_SLACK);
    let way_out = || state.link(netns, last.routed_to?).filter(|link| size > link.mtu);
    // A bridge gives the packet to its port before it looks at the size.
    let bridge_port = || state.link(netns, last.device?).filter(|port| port.master.is_some() && size > port.mtu);
    let narrow = match case.drop_kind()? {
        DropKind::VethPeer => veth_peer()?,
        DropKind::TooBig => way_out().or_else(veth_peer).or_else(bridge_port)?,
        DropKind::Other if case.drop_basis() != Basis::Observed && bridge_port().is_some() => bridge_port()?,
        _ if case.drop_basis() == Basis::Observed => return None,
        DropKind::Forwarding if last.packet.ttl <= 1 => return None,
        DropKind::Forwarding => way_out()?,
        _ => case.sent_just_before().and_then(|_| veth_peer())?,
    };
    let effect = Effect::PacketTooBig { place: case.place(), size };
    if let Some(diagnosis) = nested_container(case, size) {
        return Some(diagnosis.so(effect));
    }
    let was_told = case.failure.answer.is_some();
    Some(diagnose(narrow).so(effect).note((!was_told).then_some(Note::SmallPacketsPass)))
}

/// TCP keeps to the MSS that its peer announced. So a segment that is too large for the pod's own interface was asked
/// for, or sent, by a container behind a wider device in that pod.
fn nested_container(case: &Case, size: u32) -> Option<Diagnosis> {
    let (state, packet) = (case.state, &case.last().packet);
    packet.segment()?;
    let pod = state.pod_in(case.netns()).or_else(|| state.pod_at(packet.tuple.dst.address))?;
    let inside = state.netns(pod.netns?)?;
    let own = pod.devices.iter().filter_map(|&veth| state.far_end(state.node.id, veth));
    let fits = own.map(|link| link.mtu).max().filter(|&mtu| mtu < size)?;
    let is_wide = |link: &&Link| link.up && link.mtu >= size && matches!(link.kind, LinkKind::Bridge | LinkKind::Veth);
    let wide = inside.links.iter().filter(is_wide).find(|link| link.master.is_none())?;
    let culprit = Culprit::NestedMtu { place: pod.label(), device: wide.into(), mtu: wide.mtu, fits };
    Some(Diagnosis::from_state(Verdict::Dropped, culprit).note(Note::NestedMss).quick_fix(Task::LowerNestedMtu(fits)))
}

/// A NIC discards a frame that is too long for it before any probe sees that frame.
fn of_way_in(leg: &RemoteLeg) -> Option<Diagnosis> {
    let (way_back, size) = (leg.wire_route(), leg.end.lost_size);
    let uplink = leg.namespaces.uplinks().find(|link| way_back.leaves_by(link.index))?;
    (size > uplink.mtu + VETH_SLACK).then(|| {
        diagnose(uplink).so(Effect::PacketTooBig { place: leg.node_name(), size }).note(Note::SmallPacketsPass)
    })
}

fn of_check(case: &CheckCase) -> Option<Diagnosis> {
    of_own_interface(case).or_else(|| of_way_back(case))
}

/// A route can have an MTU of its own, above that of its device. The test's packet then never exists.
fn of_own_interface(case: &CheckCase) -> Option<Diagnosis> {
    let SizeResult::Lost { size, .. } = case.checks.size?.result else { return None };
    let syn = case.landmarks()?.request.as_ref()?.first();
    let interface = case.state.link(syn.netns?, syn.device?).filter(|interface| interface.mtu < size)?;
    Some(diagnose(interface).note(Note::LargeReplies { size, was_tried: false }))
}

/// The pod has announced an MSS that lets the server send more than the uplink takes.
fn of_way_back(case: &CheckCase) -> Option<Diagnosis> {
    let (size, way_back) = case.checks.size?.way_back?;
    let reply = case.landmarks()?.reply.as_ref()?.first();
    let uplink = case.state.link(reply.netns?, reply.device?)?;
    let (verdict, confidence) = match way_back {
        WayBack::EchoLost if size.saturating_add(reply.packet.tunnel.map_or(0, Tunnel::overhead)) <= uplink.mtu => {
            return None;
        }
        WayBack::Lost | WayBack::EchoLost => (Verdict::Dropped, Confidence::Inferred),
        // A tunnel's far end may well cut its packets up. A whole response shows that the sizes do no harm.
        WayBack::Untested
            if reply.packet.tunnel.is_none() && case.checks.web.as_ref().is_none_or(|web| web.failure.is_some()) =>
        {
            (Verdict::Degraded, Confidence::Suspected)
        }
        WayBack::Untested | WayBack::Passed => return None,
    };
    let note = Note::LargeReplies { size, was_tried: way_back != WayBack::Untested };
    Some(Diagnosis { verdict, confidence, ..diagnose(uplink).note(note) })
}

/// Data from outside has gone missing before the node saw it, and the server's MSS allows more than the uplink takes.
pub fn behind_missed_data(state: &NodeState, uplink: IfIndex, server: IpAddr) -> Option<Diagnosis> {
    // A NodePort's backend can be on another node, whose pods have the same MTU as these.
    let pod = state
        .pod_at(server)
        .or_else(|| state.pods.iter().find(|pod| !pod.devices.is_empty() && !state.hosts(server)))?;
    let uplink = state.node.link(uplink)?;
    let own = state.far_end(state.node.id, *pod.devices.first()?).filter(|own| own.mtu > uplink.mtu + VETH_SLACK)?;
    Some(diagnose(uplink).note(Note::AsksForTooMuch { mtu: own.mtu }))
}

fn widest_uplink(state: &NodeState) -> Option<&Link> {
    let is_uplink = |link: &&Link| link.up && state.role(state.node.id, link.index) == Some(Role::Uplink);
    state.node.links.iter().filter(is_uplink).max_by_key(|link| link.mtu)
}

fn check_tunnels(node: NodeCase) -> Vec<Diagnosis> {
    let state = node.state;
    let Some(widest) = widest_uplink(state) else { return Vec::new() };
    let too_wide = tunnel::routed_devices(state).filter(|device| device.mtu + tunnel::overhead(device) > widest.mtu);
    let effect = |tunnel: &Link| Effect::FullSizeTooBig {
        sender: tunnel.name.clone(),
        mtu: tunnel.mtu,
        overhead: Some(tunnel::overhead(tunnel)),
    };
    too_wide.map(|tunnel| diagnose(widest).so(effect(tunnel))).collect()
}

fn check_pod(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let state = node.state;
    if pod.addresses.is_empty() {
        return Vec::new();
    }
    let Some(veth) = node.routed_veth(pod) else { return Vec::from_iter(check_cilium_pod(node, pod)) };
    let Some(own) = state.far_end(state.node.id, veth.index) else { return Vec::new() };
    let on_the_way = tunnel::routed_devices(state).chain([veth]).chain(uplink_to_other_pods(state, pod));
    let narrowest = on_the_way.min_by_key(|link| link.mtu).filter(|link| link.mtu < own.mtu);
    let effect = Effect::FullSizeTooBig { sender: pod.label(), mtu: own.mtu, overhead: None };
    narrowest.map(|link| diagnose(link).so(effect)).into_iter().collect()
}

/// Cilium gives both ends of a pod's link the uplink's MTU, and takes its tunnel's overhead off in the pod's route.
fn check_cilium_pod(node: NodeCase, pod: &Pod) -> Option<Diagnosis> {
    let (state, veth) = (node.state, node.cilium_veth(pod)?);
    let own = state.far_end(state.node.id, veth.index)?;
    let overhead = cilium::tunnel(&state.node).map(tunnel::overhead);
    let usable = |link: &Link| link.mtu.saturating_sub(overhead.unwrap_or_default());
    let (narrow, sender, mtu) = if veth.mtu < usable(own) {
        (veth, pod.label(), usable(own))
    } else if overhead.is_some() && own.mtu < usable(veth) {
        (own, veth.name.clone(), usable(veth))
    } else {
        (widest_uplink(state).filter(|uplink| uplink.mtu < usable(own))?, pod.label(), usable(own))
    };
    Some(diagnose(narrow).so(Effect::FullSizeTooBig { sender, mtu, overhead: None }))
}

/// Other nodes' pods send packets as large as this pod's, and without a tunnel no router is there to tell them better.
fn uplink_to_other_pods<'a>(state: &'a NodeState, pod: &Pod) -> Option<&'a Link> {
    let (namespaces, &address) = (Namespaces::of(state), pod.addresses.first()?);
    let other = match PeerRouting::of(&namespaces, address) {
        Some(peers) => {
            let blocks = state
                .node
                .routes
                .iter()
                .map(|route| route.dst)
                .filter(|block| block.prefix_len() == peers.own_block.prefix_len());
            blocks
                .filter(|block| *block != peers.own_block)
                .map(|block| block.addr())
                .find(|&other| peers.covers(&namespaces, other))?
        }
        None => pod.eni.map(|_| AddressFamily::of(address).anywhere())?,
    };
    let Leg::Remote(leg) = Leg::of(&namespaces, End::between(other, address))? else { return None };
    state.node.link(leg.exit()?.index)
}

fn diagnose(narrow: &Link) -> Diagnosis {
    Diagnosis::from_state(Verdict::Dropped, Culprit::Mtu { device: narrow.into(), mtu: narrow.mtu })
        .quick_fix(Task::FitMtu { device: narrow.into(), mtu: narrow.mtu })
        .permanent_fix(PermanentFix::FitCniMtu)
}
