//! VXLAN tunnels between nodes.

use podpath_model::{Link, LinkKind, NodeState, Tunnel};

use crate::{Basis, case::Case, flow::DropKind};

/// The bytes that encapsulation adds over IPv4. IPv6 takes 20 more.
pub const OVERHEAD: u32 = 50;

pub struct VxlanDevice<'a> {
    pub link: &'a Link,
    pub port: u16,
    /// `None` if it takes any.
    pub vni: Option<u32>,
}

impl VxlanDevice<'_> {
    pub fn takes(&self, outer: Tunnel) -> bool {
        self.port == outer.dst.port && self.vni.is_none_or(|vni| vni == outer.vni)
    }
}

/// The node's VXLAN devices that are up.
pub fn devices(state: &NodeState) -> impl Iterator<Item = VxlanDevice<'_>> {
    state.node.links.iter().filter(|link| link.up).filter_map(|link| match link.kind {
        LinkKind::Vxlan { port, vni } => Some(VxlanDevice { link, port, vni }),
        _ => None,
    })
}

/// Those that a route to another node leads into.
pub fn routed_devices(state: &NodeState) -> impl Iterator<Item = &Link> {
    let is_routed = |link: &&Link| {
        let mut next_hops = state.node.routes.iter().flat_map(|route| &route.next_hops);
        next_hops.any(|hop| hop.device == link.index && hop.gateway.is_some())
    };
    devices(state).map(|device| device.link).filter(is_routed)
}

/// The outer headers of a packet that got as far as this node's UDP layer, and was dropped there.
pub fn turned_away(case: &Case) -> Option<Tunnel> {
    let is_in_udp = match case.drop_kind()? {
        DropKind::UdpChecksum | DropKind::NoSocket | DropKind::TunnelReceive | DropKind::UdpReceive => true,
        // Without drop reasons, a bad checksum is freed where a full buffer is.
        DropKind::ReceiveBufferFull => case.drop_basis() == Basis::Inferred,
        _ => false,
    };
    case.last().packet.tunnel.filter(|outer| is_in_udp && !outer.is_quoted && case.state.node.owns(outer.dst.address))
}
