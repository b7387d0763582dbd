//! Tunnels between nodes that do not encrypt: VXLAN, Geneve and IPIP.

use podpath_model::{Encapsulation, Link, LinkKind, NodeState, Point, Protocol, Tunnel};

use crate::{
    Basis,
    case::{Case, FarNode},
    flow::DropKind,
};

/// The node's devices that are up.
pub fn devices(state: &NodeState) -> impl Iterator<Item = &Link> {
    let is_plain_tunnel = |link: &&Link| link.kind.encapsulation().is_some_and(|kind| !kind.is_encrypted());
    state.node.links.iter().filter(|link| link.up).filter(is_plain_tunnel)
}

/// Whether the device is of the outer packet's kind and listens on its port.
pub fn listens_for(device: &Link, outer: Tunnel) -> bool {
    match device.kind.port_and_vni() {
        Some((port, _)) => device.kind.encapsulation() == Some(outer.encapsulation) && port == outer.dst.port,
        None => {
            matches!(device.kind, LinkKind::Ipip { .. })
                && matches!(outer.encapsulation, Encapsulation::Ipip | Encapsulation::Ipv6InIp)
        }
    }
}

pub fn takes(device: &Link, outer: Tunnel) -> bool {
    let own_vni = device.kind.port_and_vni().and_then(|(_, vni)| vni);
    listens_for(device, outer) && (own_vni.is_none() || own_vni == outer.vni)
}

/// The outer headers that the packet last had, if a BPF program or Open vSwitch gives that tunnel its peers.
pub fn chosen_by_program(case: &Case) -> Option<Tunnel> {
    let outer = case.failure.path.events().rev().find_map(|event| event.packet.tunnel)?;
    let has_no_vni = |device: &Link| device.kind.port_and_vni().is_some_and(|(_, vni)| vni.is_none());
    devices(case.state).any(|device| listens_for(device, outer) && has_no_vni(device)).then_some(outer)
}

/// Whether one of these devices may have had no route for the outer packet. Geneve then frees it without a trace.
pub fn lacked_route(case: &Case) -> bool {
    let last = case.last();
    let is_at_tunnel = case.ended_in_node() && devices(case.state).any(|device| Some(device.index) == last.device);
    let is_unsent = matches!(last.point, Point::Transmit(_)) && last.packet.tunnel.is_none();
    is_at_tunnel && (is_unsent || matches!(case.drop_kind(), Some(DropKind::NoRoute | DropKind::NoTransmitTarget)))
}

/// The least that the device adds to a packet.
pub fn overhead(device: &Link) -> u32 {
    device.kind.encapsulation().map_or(0, Encapsulation::overhead)
}

/// Those that a route to another node leads into.
pub fn routed_devices(state: &NodeState) -> impl Iterator<Item = &Link> {
    devices(state).filter(|link| {
        let mut next_hops = state.node.routes.iter().flat_map(|route| &route.next_hops);
        next_hops.any(|hop| hop.device == link.index && hop.gateway.is_some())
    })
}

/// The node that got the outer packet and did not decapsulate it, and that packet's headers.
pub fn undelivered<'a>(case: &Case<'a>) -> Option<(&'a NodeState, Tunnel)> {
    match case.far_node {
        Some(FarNode::GotOuterPacket(receiver)) => Some((receiver, case.last().packet.tunnel?)),
        _ if case.drop_kind()? == DropKind::UdpChecksum => None,
        _ => Some((case.state, turned_away(case)?)),
    }
}

/// The outer headers of a packet that got as far as this node's handler for its protocol, and was dropped there.
pub fn turned_away(case: &Case) -> Option<Tunnel> {
    let outer = case.last().packet.tunnel.filter(|outer| !outer.is_quoted && !outer.encapsulation.is_encrypted())?;
    let is_in_handler = match case.drop_kind()? {
        DropKind::UdpChecksum | DropKind::NoSocket | DropKind::TunnelReceive | DropKind::UdpReceive => true,
        DropKind::UnknownProtocol => outer.protocol() != Protocol::Udp,
        // Without drop reasons, a bad checksum is freed where a full buffer is.
        DropKind::ReceiveBufferFull => case.drop_basis() == Basis::Inferred,
        _ => false,
    };
    (is_in_handler && case.state.node.owns(outer.dst.address)).then_some(outer)
}
