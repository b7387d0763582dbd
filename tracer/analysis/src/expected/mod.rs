//! What should hold for a packet to get through a node.
//!
//! Most faults are something missing, and what then drops the packet is innocent. So each end of a flow is looked at
//! first, as a leg: the wiring of a pod on this node, or the way to an address elsewhere. The causes test their
//! conditions on each leg in path order. `doctor` tests the same conditions on every leg that the node has.

mod detour;
mod exits;
mod namespaces;
mod pair;
mod pod;
mod remote;
mod repair;
mod second_network;

use std::net::IpAddr;

use podpath_model::{IfIndex, Netns, Pod, Protocol, RouteKey, RouteKind};

pub use self::{
    detour::Detour,
    exits::exits,
    namespaces::Namespaces,
    pair::{NodePair, first_disagreement},
    pod::PodLeg,
    remote::{PeerRouting, RemoteLeg},
    repair::{first_fault, ruled_out},
    second_network::SecondInterface,
};
use crate::{
    AddressFamily, RouteDecision,
    route::{Query, Router},
};

/// Traffic between two addresses, as the leg of the first one sees it.
#[derive(Clone, Copy)]
pub struct End {
    pub address: IpAddr,
    /// The other end. The unspecified address stands for anywhere that only a default route leads to.
    pub other: IpAddr,
    /// The other end as the pod at `address` has it, which is a Service's address where NAT stands between them.
    pub dialled: IpAddr,
    /// The mark of the packets that the node routes towards `address`.
    pub mark: u32,
    /// The size of a packet from `address` that was lost on its way to this node, or else 0.
    pub lost_size: u32,
    pub protocol: Protocol,
    /// The port of `other` and the port of `address`.
    pub ports: (u16, u16),
    /// The outer addresses on the side of `address` and of `other`, if a program has chosen a tunnel's peer for the packet.
    /// No route tells those.
    pub nodes: Option<(IpAddr, IpAddr)>,
}

impl End {
    /// For `doctor`, which has no packet to go by.
    pub fn between(address: IpAddr, other: IpAddr) -> Self {
        Self {
            address,
            other,
            dialled: other,
            lost_size: 0,
            mark: 0,
            protocol: Protocol::Tcp,
            ports: (0, 0),
            nodes: None,
        }
    }

    /// Traffic between this address and wherever only a default route leads.
    pub fn anywhere(address: IpAddr) -> Self {
        Self::between(address, AddressFamily::of(address).anywhere())
    }

    /// One for each address that the pod has or should have.
    pub fn of_pod(pod: &Pod) -> Vec<Self> {
        let assigned = pod
            .assigned
            .iter()
            .map(|assigned| assigned.address.addr())
            .filter(|address| !pod.addresses.contains(address));
        let addresses = pod.addresses.iter().copied().chain(assigned);
        // The AWS CNI gives IPv6 pods a link-local IPv4 address that is only for going out.
        let routed = addresses.filter(|address| !matches!(address, IpAddr::V4(v4) if v4.is_link_local()));
        routed.map(Self::anywhere).collect()
    }

    /// The lookup for a packet from `other` to `address`.
    fn towards(self, ingress: IfIndex) -> Query {
        let key = RouteKey { src: self.other, dst: self.address, mark: self.mark, ingress };
        Query { key, protocol: self.protocol, ports: self.ports }
    }
}

pub enum Leg<'a> {
    Pod(PodLeg<'a>),
    Remote(RemoteLeg<'a>),
}

impl<'a> Leg<'a> {
    /// `None` for the node's own addresses, and wherever the node's routing has no say.
    pub fn of(namespaces: &'a Namespaces<'a>, end: End) -> Option<Self> {
        match namespaces.pod_with(end.address) {
            Some(pod) => PodLeg::of(namespaces, pod, end).map(Self::Pod),
            None => RemoteLeg::of(namespaces, end).map(Self::Remote),
        }
    }
}

pub fn is_same_family(one: IpAddr, other: IpAddr) -> bool {
    one.is_ipv4() == other.is_ipv4()
}

pub fn look_up(netns: &Netns, query: Query) -> RouteDecision {
    Router { netns, query, exit: None }.inferred()
}

/// The kernel adds that route with the address, and takes no packet for the address without it.
pub fn lacks_local_route(netns: &Netns, address: IpAddr) -> bool {
    let mut local = netns.routes.iter().filter(|route| route.kind == RouteKind::Local).peekable();
    // An IPv6 address has no such route until duplicate address detection is over.
    let is_due = address.is_ipv4() && netns.owns(address) && local.peek().is_some();
    is_due && !local.any(|route| route.dst.contains(&address))
}
