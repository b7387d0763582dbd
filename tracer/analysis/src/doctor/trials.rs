//! Chooses the connections that `doctor` takes through the node in a dry run.
//!
//! Every pod to every Service would be far too many. Each pod gets a few, one pod stands for the others where the rules
//! treat them alike, and an address that a rule or route singles out gets its own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use foldhash::HashSet;
use ipnet::IpNet;
use podpath_model::{Endpoint, FirewallRule, Netns, Protocol, RouteKind, Ruleset, ServiceEntry, Tuple, is_egress_only};

use crate::{
    case::NodeCase,
    datapaths::{
        aws,
        kube_proxy::{self, ServiceRule},
    },
    dry_run::Connection,
    expected::{End, Namespaces, PeerRouting, RemoteLeg, is_same_family, look_up},
    firewall::{self, owner},
    route::Query,
};

/// For each kind: ClusterIPs, NodePorts, other nodes' tunnels, and the addresses that one namespace singles out.
const MAX_OF_A_KIND: usize = 32;
/// Public addresses that no rule is likely to name. Masquerading agents exempt the ranges for documentation.
const OUTSIDE: (Ipv4Addr, Ipv6Addr) =
    (Ipv4Addr::new(11, 22, 33, 44), Ipv6Addr::new(0x2a00, 0x1122, 0, 0, 0, 0, 0, 0x3344));
const OUTSIDE_PORT: u16 = 443;
const CLIENT_PORT: u16 = 50000;
/// For a pod whose ports are not known.
pub const ANY_PORT: u16 = 49151;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Trial {
    pub connection: Connection,
    /// Also test the packets that nothing drops, for their source address and the way that they take.
    pub is_thorough: bool,
}

/// Such an address, of the family of this one.
pub fn outside(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { OUTSIDE.0.into() } else { OUTSIDE.1.into() }
}

pub fn is_outside(address: IpAddr) -> bool {
    address == OUTSIDE.0 || address == OUTSIDE.1
}

pub fn choose(node: NodeCase) -> Vec<Trial> {
    let Some(ruleset) = node.snapshot.ruleset.value() else { return Vec::new() };
    let (namespaces, all_services) = (Namespaces::of(node.state), kube_proxy::service_rules(ruleset));
    let mut trials = Vec::new();
    for outside in [IpAddr::from(OUTSIDE.0), OUTSIDE.1.into()] {
        let addresses = node.routed_addresses().chain(node.cilium_addresses()).map(|(address, _)| address);
        let pods: Vec<_> = addresses.filter(|&pod| is_same_family(pod, outside) && !is_egress_only(pod)).collect();
        if pods.is_empty() {
            continue;
        }
        let mut services: Vec<_> = all_services.iter().filter(|rule| rule.family.has(outside)).collect();
        // A Service whose chains lead to no backend is sure to be among those tried.
        services.sort_by_key(|rule| !rule.backends.is_empty());
        let peers = PeerRouting::of(&namespaces, outside);
        let mut chooser =
            Chooser { node, namespaces: &namespaces, peers, outside, pods, services, trials: &mut trials };
        chooser.for_pods();
        chooser.for_services();
        // Where Cilium bypasses the node's firewall, its programs serve NodePorts, and the rules say nothing of them.
        if node.routes_for_pods() {
            chooser.for_node_ports();
        }
        chooser.for_tunnel();
        chooser.for_addresses_singled_out();
    }
    let mut seen = HashSet::default();
    trials.retain(|&trial| seen.insert(trial));
    trials
}

/// For one address family.
struct Chooser<'a> {
    node: NodeCase<'a>,
    namespaces: &'a Namespaces<'a>,
    peers: Option<PeerRouting<'a>>,
    outside: IpAddr,
    /// Never empty.
    pods: Vec<IpAddr>,
    services: Vec<&'a ServiceRule>,
    trials: &'a mut Vec<Trial>,
}

impl Chooser<'_> {
    fn add(
        &mut self,
        client: IpAddr,
        (protocol, dst): (Protocol, Endpoint),
        backend: Option<IpAddr>,
        is_thorough: bool,
    ) {
        let port = if protocol.has_ports() { CLIENT_PORT } else { 0 };
        let tuple = Tuple { protocol, src: Endpoint { address: client, port }, dst };
        self.trials.extend(
            (client != dst.address).then_some(Trial { connection: Connection { tuple, backend }, is_thorough }),
        );
    }

    fn backends(&self) -> impl Iterator<Item = IpAddr> {
        self.services.iter().flat_map(|rule| &rule.backends).map(|backend| backend.address)
    }

    /// On AWS nothing tells a pod's address from that of any other host in the VPC.
    fn is_remote_pod(&self, address: IpAddr) -> bool {
        let is_in_block =
            |peers: PeerRouting| !peers.own_block.contains(&address) && peers.covers(self.namespaces, address);
        let is_aws_backend = || aws::is_in_use(self.node.state) && self.backends().any(|backend| backend == address);
        !self.node.state.hosts(address) && (self.peers.is_some_and(is_in_block) || is_aws_backend())
    }

    /// A pod on another node if one is known, or else one on this node.
    fn peer(&self) -> IpAddr {
        self.backends().find(|&backend| self.is_remote_pod(backend)).unwrap_or(self.pods[0])
    }

    fn node_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let subnets = self.namespaces.uplinks().flat_map(|link| self.namespaces.subnets(link.index, self.outside));
        subnets.map(|subnet| subnet.addr())
    }

    /// One pod for each ENI.
    fn senders(&self) -> Vec<IpAddr> {
        super::senders(self.node.state).filter(|sender| self.pods.contains(sender)).collect()
    }

    fn for_pods(&mut self) {
        let (peer, kubelet) = (self.peer(), self.node_addresses().next());
        for pod in self.pods.clone() {
            self.add(pod, any_port(peer), None, false);
            [peer].into_iter().chain(kubelet).for_each(|client| self.add(client, any_port(pod), None, false));
        }
        self.senders().into_iter().for_each(|sender| self.for_sender(sender, peer));
    }

    fn for_sender(&mut self, sender: IpAddr, peer: IpAddr) {
        self.add(sender, any_port(peer), None, true);
        self.add(sender, (Protocol::Tcp, Endpoint { address: self.outside, port: OUTSIDE_PORT }), None, true);
    }

    fn for_services(&mut self) {
        let (pods, mut callers) = (HashSet::from_iter(self.pods.clone()), HashSet::default());
        let services = self.services.clone().into_iter().filter_map(|rule| Some((rule, cluster_ip(rule)?)));
        for (position, (rule, target)) in services.enumerate() {
            if position < MAX_OF_A_KIND {
                self.add(self.pods[0], target, None, true);
            }
            // A Service can pick its own caller.
            for backend in rule.backends.iter().map(|backend| backend.address) {
                if pods.contains(&backend) && callers.insert(backend) {
                    self.add(backend, target, Some(backend), false);
                }
            }
        }
    }

    fn for_node_ports(&mut self) {
        let node_ports = self.services.iter().copied().filter(|rule| rule.service.entry == ServiceEntry::NodePort);
        let node_ports: Vec<_> = node_ports.take(MAX_OF_A_KIND).collect();
        let Some(address) = node_ports.first().and_then(|rule| self.node_port_address(rule)) else { return };
        for rule in node_ports {
            let target = (rule.service.protocol, Endpoint { address, port: rule.service.port });
            for is_local in [true, false] {
                let mut backends = rule.backends.iter().map(|backend| backend.address);
                self.add(
                    self.outside,
                    target,
                    backends.find(|&backend| self.node.state.hosts(backend) == is_local),
                    true,
                );
            }
        }
    }

    /// kube-proxy may be set to serve NodePorts on only some of the node's addresses.
    fn node_port_address(&self, rule: &ServiceRule) -> Option<IpAddr> {
        let is_translated = |&address: &IpAddr| {
            let (src, dst) =
                (Endpoint { address: self.outside, port: CLIENT_PORT }, Endpoint { address, port: rule.service.port });
            let connection = Connection { tuple: Tuple { protocol: rule.service.protocol, src, dst }, backend: None };
            crate::dry_run::run(self.node.state, connection, None)
                .first()
                .is_none_or(|trip| trip.path.last().packet.tuple.dst != dst)
        };
        let own = self.node.state.node.reachable_addresses().filter(|&own| is_same_family(own, self.outside));
        self.node_addresses().chain(own).take(MAX_OF_A_KIND).find(is_translated).or(self.node_addresses().next())
    }

    /// The outer packets, both ways.
    fn for_tunnel(&mut self) {
        let Some(tunnel) = self.peers.and_then(|peers| peers.tunnel) else { return };
        let (node, namespaces) = (&self.node.state.node, self.namespaces);
        let outside = self.outside;
        let into_tunnel = node
            .routes
            .iter()
            .filter(|route| route.next_hops.iter().any(|hop| hop.device == tunnel.index && hop.gateway.is_some()));
        for route in into_tunnel.filter(|route| is_same_family(route.dst.addr(), outside)).take(MAX_OF_A_KIND) {
            let leg = RemoteLeg::of(namespaces, End::between(route.dst.addr(), self.pods[0]));
            let Some(Query { key, protocol, ports: (_, port) }) = leg.and_then(|leg| leg.outer_query()) else {
                continue;
            };
            let by_route = || {
                namespaces
                    .subnets(look_up(node, Query { key, protocol, ports: (0, port) }).device?.index, key.dst)
                    .next()
            };
            let Some(local) = tunnel.local.filter(|&local| node.owns(local)).or_else(|| Some(by_route()?.addr()))
            else {
                continue;
            };
            self.add(local, (protocol, Endpoint { address: key.dst, port }), None, false);
            self.add(key.dst, (protocol, Endpoint { address: local, port }), None, false);
        }
    }

    fn for_addresses_singled_out(&mut self) {
        let (state, peer) = (self.node.state, self.peer());
        for target in self.singled_out(&state.node) {
            let address = target.1.address;
            if self.pods.contains(&address) {
                self.for_sender(address, peer);
                self.add(peer, target, None, true);
                continue;
            }
            for sender in self.senders() {
                self.add(sender, target, None, true);
            }
        }
        for pod in self.pods.clone() {
            let inside = state.pod_at(pod).and_then(|pod| state.netns(pod.netns?));
            for target in inside.map(|inside| self.singled_out(inside)).unwrap_or_default() {
                self.add(pod, target, None, true);
            }
        }
    }

    /// A pod or Service in each range that the namespace's routes and rules name, other than those of the CNI's own.
    fn singled_out(&self, netns: &Netns) -> Vec<(Protocol, Endpoint)> {
        let is_odd = |route: &&podpath_model::Route| {
            let is_host = route.dst.prefix_len() == route.dst.max_prefix_len();
            let is_to_own_pod = route.next_hops.iter().any(|hop| {
                self.node.state.pod_behind(hop.device).is_some_and(|pod| pod.addresses.contains(&route.dst.addr()))
            });
            matches!(route.kind, RouteKind::Reject(_)) || route.kind == RouteKind::Unicast && is_host && !is_to_own_pod
        };
        let by_routes = netns.routes.iter().filter(is_odd).map(|route| route.dst);
        let by_rules = netns
            .rules
            .iter()
            .filter(|rule| !aws::is_own_rule(rule))
            .flat_map(|rule| [Some(rule.src), rule.dst])
            .flatten();
        let ruleset = self.node.state.snapshot(netns.id).and_then(|snapshot| snapshot.ruleset.value());
        let by_firewall =
            ruleset.into_iter().flat_map(|ruleset| foreign_rules(ruleset)).flat_map(firewall::ranges_named);
        let mut seen = HashSet::default();
        let ranges =
            by_rules.chain(by_routes).chain(by_firewall).filter(|range| range.prefix_len() > 0 && seen.insert(*range));
        // Looking for a Service in a range takes a pass over all of them.
        ranges.take(8 * MAX_OF_A_KIND).filter_map(|range| self.target_in(range)).take(MAX_OF_A_KIND).collect()
    }

    fn target_in(&self, range: IpNet) -> Option<(Protocol, Endpoint)> {
        let mut cluster_ips = self.services.iter().filter_map(|rule| cluster_ip(rule));
        let mut known = self
            .pods
            .iter()
            .copied()
            .chain(self.backends().filter(|address| range.contains(address) && self.is_remote_pod(*address)));
        let lone = Some(range.addr()).filter(|&address| {
            range == address.into() && is_same_family(address, self.outside) && self.is_remote_pod(address)
        });
        let pod = known.find(|address| range.contains(address)).or(lone);
        pod.map(any_port).or_else(|| cluster_ips.find(|(_, service)| range.contains(&service.address)))
    }
}

fn any_port(address: IpAddr) -> (Protocol, Endpoint) {
    (Protocol::Tcp, Endpoint { address, port: ANY_PORT })
}

fn cluster_ip(rule: &ServiceRule) -> Option<(Protocol, Endpoint)> {
    let ServiceEntry::ClusterIp(address) = rule.service.entry else { return None };
    Some((rule.service.protocol, Endpoint { address, port: rule.service.port }))
}

fn foreign_rules(ruleset: &Ruleset) -> impl Iterator<Item = &FirewallRule> {
    ruleset.tables.iter().flat_map(|table| {
        let is_foreign = |chain: &&std::sync::Arc<podpath_model::Chain>| {
            owner::of_chain(table, chain).is_none_or(|owner| !owner.is_clusters())
        };
        table.chains.iter().filter(is_foreign).flat_map(|chain| &chain.rules)
    })
}
