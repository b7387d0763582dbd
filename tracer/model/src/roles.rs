//! What each of a node's devices is for.

use crate::{Encapsulation, IfIndex, LinkKind, NetnsId, NodeState};

/// What a device is to the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Loopback,
    /// Either end of a pod's veth or netkit pair, or a pod's subinterface of a device of the node.
    PodLink,
    Bridge,
    Tunnel,
    /// Both of its ends are in the node's namespace.
    Internal,
    /// It leads off the node, where podpath sees nothing.
    Uplink,
    OpenVswitch,
    /// It holds addresses, and discards what is sent to it.
    Dummy,
    /// podpath does not know its kind, and so not what becomes of a packet there.
    Unknown,
}

/// What people would call a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Loopback,
    Veth,
    Bridge,
    Tunnel(Encapsulation),
    Eni,
    Uplink,
    Bond,
    Vlan,
    Macvlan,
    Ipvlan,
    Netkit,
    OpenVswitch,
    Dummy,
    Unknown,
}

impl NodeState {
    /// `None` for a device that the state does not have yet.
    pub fn role(&self, netns: NetnsId, index: IfIndex) -> Option<Role> {
        let link = self.link(netns, index)?;
        let joins_a_pod = || match self.pod_in(netns) {
            Some(pod) => !pod.devices.is_empty(),
            None => netns != self.node.id || self.pod_behind(index).is_some(),
        };
        Some(match link.kind {
            LinkKind::Loopback => Role::Loopback,
            LinkKind::Bridge => Role::Bridge,
            LinkKind::OpenVswitch => Role::OpenVswitch,
            LinkKind::Vxlan { .. }
            | LinkKind::Geneve { .. }
            | LinkKind::Ipip { .. }
            | LinkKind::WireGuard
            | LinkKind::Xfrm => Role::Tunnel,
            LinkKind::Veth | LinkKind::Netkit if link.peer.is_some_and(|peer| peer.nsid.is_none()) => Role::Internal,
            LinkKind::Veth | LinkKind::Netkit if joins_a_pod() => Role::PodLink,
            kind if kind.is_subinterface() && netns != self.node.id && link.parent.is_none() => Role::PodLink,
            LinkKind::Other if link.is_dummy => Role::Dummy,
            LinkKind::Other => Role::Unknown,
            _ => Role::Uplink,
        })
    }

    /// `None` for a device that the state does not have yet.
    pub fn device_kind(&self, netns: NetnsId, index: IfIndex) -> Option<DeviceKind> {
        let kind = self.link(netns, index)?.kind;
        Some(match (kind, self.role(netns, index)?) {
            (LinkKind::Bond, _) => DeviceKind::Bond,
            (LinkKind::Vlan, _) => DeviceKind::Vlan,
            (LinkKind::Macvlan, _) => DeviceKind::Macvlan,
            (LinkKind::Ipvlan { .. }, _) => DeviceKind::Ipvlan,
            (LinkKind::Netkit, _) => DeviceKind::Netkit,
            (_, Role::Loopback) => DeviceKind::Loopback,
            (_, Role::PodLink | Role::Internal) => DeviceKind::Veth,
            (_, Role::Bridge) => DeviceKind::Bridge,
            (_, Role::OpenVswitch) => DeviceKind::OpenVswitch,
            (_, Role::Tunnel) => DeviceKind::Tunnel(kind.encapsulation()?),
            (_, Role::Dummy) => DeviceKind::Dummy,
            (_, Role::Unknown) => DeviceKind::Unknown,
            (_, Role::Uplink) if self.pods.iter().any(|pod| pod.eni.is_some()) => DeviceKind::Eni,
            (_, Role::Uplink) => DeviceKind::Uplink,
        })
    }
}
