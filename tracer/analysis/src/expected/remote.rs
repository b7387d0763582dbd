//! The way from a node to an address that is not on it.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{
    FdbEntry, IfIndex, Kind, Link, LinkKind, Neighbour, Netns, Pod, Protocol, Rejection, Role, Route, RouteKey,
    RouteKind, TableId,
};

use super::{End, Namespaces, is_same_family, look_up};
use crate::{
    Command, Culprit, Diagnosis, Edit, Effect, RouteDecision, Site, Verdict,
    datapaths::{calico, cilium, encryption, flannel, ipsec, kube_router},
    route::Query,
};

pub struct RemoteLeg<'a> {
    pub namespaces: &'a Namespaces<'a>,
    pub end: End,
    /// The pod on this node at the other end, if that is one.
    pub pod: Option<&'a Pod>,
    pub query: Query,
    pub route: RouteDecision,
    /// How the node reaches other nodes' pods, if the address is such a pod's and the node needs a route for it.
    pub peer_routing: Option<PeerRouting<'a>>,
}

/// A node that has a route of its own for each other node's block of pod addresses, as under flannel and Calico.
#[derive(Clone, Copy)]
pub struct PeerRouting<'a> {
    /// This node's block. The others are taken to be of the same size.
    pub own_block: IpNet,
    /// The device that those routes lead into: a tunnel, or `cilium_host` in front of one. `None` if they lead straight
    /// to the nodes.
    pub tunnel: Option<&'a Link>,
}

/// What a VXLAN device needs to know to send a packet to its next hop.
pub struct TunnelHop<'a> {
    pub device: &'a Link,
    pub gateway: IpAddr,
    pub neighbour: Option<&'a Neighbour>,
    pub fdb_entry: Option<&'a FdbEntry>,
}

impl<'a> RemoteLeg<'a> {
    pub fn of(namespaces: &'a Namespaces<'a>, end: End) -> Option<Self> {
        let (state, node) = (namespaces.state, namespaces.node());
        if node.owns(end.address)
            || state.cluster_ips.contains(&end.address)
            || node.rules.is_empty() && node.routes.is_empty()
        {
            return None;
        }
        // The packet has got into the tunnel, so the way that matters is the outer packet's.
        if let Some((far, own)) = end.nodes.filter(|&(far, _)| !node.owns(far)) {
            let outer = End { protocol: Protocol::Udp, lost_size: end.lost_size, ..End::between(far, own) };
            return Self::of(namespaces, outer).map(|leg| Self { peer_routing: None, ..leg });
        }
        let pod = namespaces.pod_with(end.other);
        let ingress = match pod {
            Some(pod) => {
                let leg = super::PodLeg::of(namespaces, pod, End::between(end.other, end.address))?;
                leg.routed_by().or(leg.way_in().and(Some(leg.veth)))?.index
            }
            None => IfIndex::LOOPBACK,
        };
        let peer_routing = PeerRouting::of(namespaces, end.address);
        // An address in the node's own block that no pod has is a pod that is gone.
        if peer_routing.is_some_and(|peers| peers.own_block.contains(&end.address)) {
            return None;
        }
        let query = end.towards(ingress);
        let peer_routing = peer_routing.filter(|peers| peers.covers(namespaces, end.address));
        if pod.is_some() && peer_routing.is_some_and(|peers| peers.is_only_for_node(node)) {
            return None;
        }
        Some(Self { namespaces, end, pod, query, route: look_up(node, query), peer_routing })
    }

    pub fn node(&self) -> &'a Netns {
        self.namespaces.node()
    }

    pub fn node_name(&self) -> String {
        self.namespaces.state.name.clone()
    }

    /// The device that the route leads out by.
    pub fn exit(&self) -> Option<&'a Link> {
        self.node().link(self.route.device.as_ref()?.index)
    }

    /// Whether the address is a pod's on another node, and no route but a default one leads there.
    pub fn lacks_peer_route(&self) -> bool {
        let is_by_default = self.route.prefix().is_none_or(|prefix| prefix.prefix_len() == 0);
        // An IPsec policy takes a packet from any route, and Cilium finds the peer in maps of its own.
        let is_taken = || ipsec::outer_query(self).is_some() || cilium::takes_over(self.node(), &self.route);
        self.peer_routing.is_some() && is_by_default && !is_taken()
    }

    /// `None` unless the route leads into a VXLAN device whose neighbour and FDB entries a CNI has to write.
    pub fn tunnel_hop(&self) -> Option<TunnelHop<'a>> {
        let device = self.exit().filter(|link| {
            matches!(link.kind, LinkKind::Vxlan { .. })
                && self.peer_routing.and_then(|peers| peers.tunnel).is_some_and(|tunnel| tunnel.index == link.index)
        })?;
        let gateway = self.route.next_hop()?;
        let neighbour =
            self.node().neighbours.iter().find(|entry| (entry.device, entry.address) == (device.index, gateway));
        let mut fdb = self.node().fdb.iter().flatten();
        let fdb_entry = neighbour
            .and_then(|neighbour| fdb.find(|entry| (entry.device, entry.mac) == (device.index, neighbour.mac)));
        Some(TunnelHop { device, gateway, neighbour, fdb_entry })
    }

    /// Each other node has one neighbour entry and one FDB entry, so an FDB entry that is left over belongs to the node
    /// whose neighbour entry is missing or wrong.
    pub fn only_unused_fdb_entry(&self, tunnel: &Link) -> Option<&'a FdbEntry> {
        let node = self.node();
        let of_tunnel = node.fdb.iter().flatten().filter(|entry| entry.device == tunnel.index);
        let mut unused = of_tunnel.filter(|entry| node.neighbours.iter().all(|neighbour| neighbour.mac != entry.mac));
        unused.next().filter(|entry| !entry.is_default() && unused.next().is_none())
    }

    /// The lookup that decides which uplink the packet leaves by: the tunnel's outer packet's, or else its own.
    pub fn wire_query(&self) -> Query {
        self.outer_query().unwrap_or(self.query)
    }

    /// `None` unless the route leads into a tunnel, and the node's state tells where that sends the packet.
    pub fn outer_query(&self) -> Option<Query> {
        let device = self.exit()?;
        let (dst, protocol, port) = match device.kind {
            LinkKind::Vxlan { port, .. } => (self.tunnel_hop()?.fdb_entry?.remote, Protocol::Udp, port),
            LinkKind::Ipip { is_multipoint: true } if self.end.address.is_ipv4() => {
                (self.route.next_hop()?, Protocol::Ipip, 0)
            }
            LinkKind::WireGuard => {
                return encryption::query_for(self.node().wireguard_peer(device.index, self.end.address)?);
            }
            _ => return ipsec::outer_query(self),
        };
        let src = device.local.unwrap_or(crate::AddressFamily::of(dst).anywhere());
        let key = RouteKey { src, dst, mark: self.end.mark, ingress: IfIndex::LOOPBACK };
        Some(Query { key, protocol, ports: (0, port) })
    }

    pub fn wire_route(&self) -> RouteDecision {
        look_up(self.node(), self.wire_query())
    }

    /// Whether a route that an uplink would have brought is missing. The kernel removes a device's routes when it goes
    /// down or loses its address.
    pub fn lacks_uplink_route(&self) -> bool {
        let is_direct = self.peer_routing.is_some_and(|peers| peers.tunnel.is_none());
        self.wire_route().winner().is_none() || is_direct && self.lacks_peer_route()
    }

    pub fn on_node(&self, edit: Edit) -> Command {
        Command { site: Site::Node(self.node_name()), edit }
    }

    pub fn blame(&self, culprit: Culprit) -> Diagnosis {
        Diagnosis::from_state(Verdict::Dropped, culprit).so(Effect::CannotReach { address: self.end.address })
    }
}

impl<'a> PeerRouting<'a> {
    /// `None` where the network itself routes pod addresses, as a cloud's does, and the default route is the right one.
    pub fn of(namespaces: &'a Namespaces<'a>, family_of: IpAddr) -> Option<Self> {
        let (state, node) = (namespaces.state, namespaces.node());
        let routed_pods = state.pods.iter().filter(|pod| pod.eni.is_none());
        let addresses = routed_pods.flat_map(|pod| &pod.addresses).copied();
        let pod_addresses: Vec<_> = addresses.filter(|&own| is_same_family(own, family_of)).collect();
        let has_a_pod = |block: &IpNet| pod_addresses.iter().any(|address| block.contains(address));

        // Calico discards packets for the unused addresses of its node's block. A bridge has its block as its subnet.
        let is_blackhole =
            |route: &&Route| route.kind == RouteKind::Reject(Rejection::Blackhole) && route.table == TableId::MAIN;
        let is_block = |block: &IpNet| has_a_pod(block) && block.prefix_len() < block.max_prefix_len();
        let by_blackhole = node.routes.iter().filter(is_blackhole).map(|route| route.dst).find(is_block);
        let on_bridges = node.addresses.iter().filter(|held| state.role(node.id, held.device) == Some(Role::Bridge));
        let by_cilium = cilium::own_block(node, &pod_addresses);
        if let Some((own_block, _)) = by_cilium.zip(cilium::tunnel(node)) {
            return Some(Self { own_block, tunnel: cilium::host_device(node) });
        }
        let by_bridge = || on_bridges.map(|held| held.address.trunc()).find(is_block);
        let own_block = by_blackhole.or_else(by_bridge).or(by_cilium)?;

        let range = cluster_range(own_block);
        let is_peer_route = |route: &&Route| {
            route.kind == RouteKind::Unicast && range.contains(&route.dst) && !own_block.contains(&route.dst)
        };
        let peer_routes = || {
            node.routes
                .iter()
                .filter(is_peer_route)
                .flat_map(|route| &route.next_hops)
                .filter(|hop| hop.gateway.is_some())
        };
        let is_for_pods = |link: &&Link| {
            let has_pod_address =
                namespaces.subnets(link.index, family_of).any(|subnet| range.contains(&subnet.addr()));
            let has_entries =
                node.neighbours.iter().any(|entry| entry.device == link.index && range.contains(&entry.address));
            // A device that is down has lost every other sign of what it is for.
            let is_a_cnis = flannel::is_own_tunnel(link, family_of) || calico::is_own_tunnel(link, family_of);
            let is_calicos_ipip = || link.name == "tunl0" && family_of.is_ipv4() && calico::uses_ipip(state);
            is_calicos_ipip()
                || has_pod_address
                || has_entries
                || is_a_cnis
                || peer_routes().any(|hop| hop.device == link.index)
        };
        // A device without a VNI of its own takes its destinations from a BPF program or from Open vSwitch.
        let of_kind = |is_it: fn(LinkKind) -> bool| node.links.iter().filter(|link| is_it(link.kind)).find(is_for_pods);
        let tunnel = of_kind(|kind| matches!(kind, LinkKind::Vxlan { vni: Some(_), .. }))
            .or_else(|| of_kind(|kind| kind == LinkKind::Ipip { is_multipoint: true }))
            .or_else(|| of_kind(|kind| kind == LinkKind::WireGuard));
        let routes_peers = tunnel.is_some() || by_blackhole.is_some() || peer_routes().next().is_some();
        (routes_peers || kube_router::knows_node_on_link(state)).then_some(Self { own_block, tunnel })
    }

    /// Whether the address is a pod's on another node.
    pub fn covers(self, namespaces: &Namespaces, address: IpAddr) -> bool {
        let api = &namespaces.state.api_cache;
        let is_on_uplink = || namespaces.uplinks().any(|link| namespaces.is_on_link(link.index, address));
        if api.holder(Kind::Pod, address).is_some() {
            return true;
        }
        self.may_be_in_a_block(namespaces.node(), address)
            && api.holder(Kind::Node, address).is_none()
            && !is_on_uplink()
    }

    fn may_be_in_a_block(self, node: &Netns, address: IpAddr) -> bool {
        if cilium::host_device(node).is_none() {
            return cluster_range(self.own_block).contains(&address);
        }
        // Cilium's default pool is all of 10.0.0.0/8, which other hosts are in too. It hands the blocks out in order.
        let is_near = |block: IpNet| {
            IpNet::new_assert(block.addr(), block.prefix_len().saturating_sub(NEARBY_BITS)).contains(&address)
        };
        cilium::routed_blocks(node).chain([self.own_block]).any(is_near)
    }

    /// Whether the pods' own packets get into the tunnel without those routes.
    pub fn is_only_for_node(self, node: &Netns) -> bool {
        self.tunnel.is_some() && cilium::tunnel(node).is_some()
    }

    pub fn block_of(self, address: IpAddr) -> IpNet {
        IpNet::new_assert(address, self.own_block.prefix_len()).trunc()
    }
}

/// Blocks count as near each other if they differ only in this many last bits.
const NEARBY_BITS: u8 = 2;

/// No node knows the cluster's pod range. These are the usual sizes.
fn cluster_range(own_block: IpNet) -> IpNet {
    let length = if own_block.addr().is_ipv4() { 16 } else { 32 };
    IpNet::new_assert(own_block.addr(), length.min(own_block.prefix_len())).trunc()
}
