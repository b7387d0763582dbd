//! Tunnels between nodes that do not encrypt: VXLAN, Geneve and IPIP.

use podpath_model::{Encapsulation, Link, LinkKind, NodeState, Protocol, Tunnel};

use crate::{Basis, case::Case, flow::DropKind};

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
