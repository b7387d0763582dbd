//! One network namespace: its links, addresses and neighbours.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;

use super::{Encapsulation, Reading, Route, Rule, WireGuardPeer};

/// A network namespace's inode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NetnsId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IfIndex(pub u32);

impl IfIndex {
    pub const LOOPBACK: Self = Self(1);

    /// The kernel uses 0 for "none".
    pub fn new(index: u32) -> Option<Self> {
        (index != 0).then_some(Self(index))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [a, b, c, d, e, g] = self.0;
        write!(f, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Netns {
    pub id: NetnsId,
    pub links: Vec<Link>,
    pub addresses: Vec<LinkAddress>,
    pub neighbours: Vec<Neighbour>,
    /// In order of priority.
    pub rules: Vec<Rule>,
    pub routes: Vec<Route>,
    /// The forwarding entries of the node's VXLAN devices. `None` for a pod, and in recordings that lack them.
    pub fdb: Option<Vec<FdbEntry>>,
    /// They are read only for a node that has a WireGuard device.
    pub wireguard_peers: Reading<Vec<WireGuardPeer>>,
}

impl Netns {
    pub fn link(&self, index: IfIndex) -> Option<&Link> {
        // A node has a link for each pod. They are read in order, but a recording need not have them so.
        let position = self.links.binary_search_by_key(&index, |link| link.index).ok();
        position.map(|position| &self.links[position]).or_else(|| self.links.iter().find(|link| link.index == index))
    }

    /// The device that has this address.
    pub fn holder_of(&self, address: IpAddr) -> Option<IfIndex> {
        self.addresses.iter().find(|held| held.address.addr() == address).map(|held| held.device)
    }

    /// Of a veth pair that has both ends in this namespace.
    pub fn other_end(&self, link: &Link) -> Option<&Link> {
        self.link(link.peer.filter(|peer| peer.nsid.is_none())?.index)
    }

    /// The bridge that the device is a port of.
    pub fn bridge_of(&self, port: IfIndex) -> Option<&Link> {
        self.link(self.link(port)?.master?).filter(|master| master.kind == LinkKind::Bridge)
    }

    /// The device that has this address, if it is a subinterface of a device in another namespace.
    pub fn subinterface_with(&self, address: IpAddr) -> Option<&Link> {
        self.link(self.holder_of(address)?).filter(|link| link.kind.is_subinterface() && link.parent.is_none())
    }

    pub fn owns(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.holder_of(address).is_some()
    }

    /// The addresses that others can reach it by.
    pub fn reachable_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(|held| held.address.addr()).filter(|address| match address {
            IpAddr::V4(v4) => !v4.is_loopback(),
            IpAddr::V6(v6) => !v6.is_loopback() && !v6.is_unicast_link_local(),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: IfIndex,
    pub name: String,
    pub kind: LinkKind,
    pub mac: Option<Mac>,
    /// It is set up, whether or not it has a carrier.
    pub up: bool,
    pub mtu: u32,
    /// As a bridge port, it may send a frame back where it came from.
    pub hairpin: bool,
    /// The bridge or bond it is a port of.
    pub master: Option<IfIndex>,
    /// The other end of a veth or netkit pair.
    pub peer: Option<Peer>,
    /// A veth has one only while both of its ends are up. `true` in recordings that lack it.
    pub has_carrier: bool,
    /// The lower device of a VLAN, macvlan, ipvlan or VXLAN device, if that is in the same namespace.
    pub parent: Option<IfIndex>,
    /// The source address that a VXLAN or IPIP device is set to use.
    pub local: Option<IpAddr>,
    pub is_dummy: bool,
}

impl Link {
    /// Whether it sends through another device of its own namespace.
    pub fn has_lower_device(&self) -> bool {
        self.kind == LinkKind::Bond || self.kind.is_subinterface() && self.parent.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// This namespace's number for the peer's namespace; `None` if both ends are here.
    pub nsid: Option<i32>,
    pub index: IfIndex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Loopback,
    /// Real or virtual hardware, such as an ENI.
    Physical,
    Veth,
    Bridge,
    Vxlan {
        port: u16,
        /// `None` if it takes any, as in collect-metadata mode.
        vni: Option<u32>,
    },
    /// A dummy, or a kind that podpath does not know.
    Other,
    Geneve {
        port: u16,
        /// `None` if it takes any.
        vni: Option<u32>,
    },
    /// An ipip, sit or ip6tnl device.
    Ipip {
        /// It has no remote address of its own, and sends each packet to its route's gateway, as `tunl0` does.
        is_multipoint: bool,
    },
    WireGuard,
    /// An IPsec interface.
    Xfrm,
    /// A bond or a team.
    Bond,
    Vlan,
    Macvlan,
    Ipvlan {
        /// In the L3 modes, its packets are routed in its lower device's namespace.
        is_routed: bool,
    },
    /// A pair like a veth, with BPF programs in between.
    Netkit,
    /// A datapath's own device, or an internal port.
    OpenVswitch,
}

impl LinkKind {
    /// What it sends, if it is a tunnel. An IPIP device may carry IPv6 too, and an IPsec one may use UDP.
    pub fn encapsulation(self) -> Option<Encapsulation> {
        match self {
            Self::Vxlan { .. } => Some(Encapsulation::Vxlan),
            Self::Geneve { .. } => Some(Encapsulation::Geneve),
            Self::Ipip { .. } => Some(Encapsulation::Ipip),
            Self::WireGuard => Some(Encapsulation::WireGuard),
            Self::Xfrm => Some(Encapsulation::Esp),
            _ => None,
        }
    }

    /// The UDP port of a VXLAN or Geneve device, and its VNI unless it takes any.
    pub fn port_and_vni(self) -> Option<(u16, Option<u32>)> {
        match self {
            Self::Vxlan { port, vni } | Self::Geneve { port, vni } => Some((port, vni)),
            _ => None,
        }
    }

    /// Whether it shares a lower device with others.
    pub fn is_subinterface(self) -> bool {
        matches!(self, Self::Vlan | Self::Macvlan | Self::Ipvlan { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkAddress {
    pub device: IfIndex,
    pub address: IpNet,
}

/// A VXLAN device sends frames for `mac` to `remote`. The all-zero MAC stands for any that has no entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FdbEntry {
    pub device: IfIndex,
    pub mac: Mac,
    pub remote: IpAddr,
}

impl FdbEntry {
    /// The entry for the all-zero MAC takes every frame that has no entry of its own.
    pub fn is_default(&self) -> bool {
        self.mac == Mac([0; 6])
    }
}

/// A resolved ARP or NDP entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub device: IfIndex,
    pub address: IpAddr,
    pub mac: Mac,
    pub permanent: bool,
}
