//! Decides who dials whom, and takes in what came of it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use podpath_model::{
    Endpoint, Kind, NodeState, Protocol, Service,
    connectivity::{CLOSED_PORT, Dial, Inventory, Outcome, Probe, ServiceAddresses},
    spec::TargetSpec,
};

use super::{
    Check, Node, Presence, Role, Test, TestKind,
    inventory::{addresses_of, well_known},
};
use crate::{PolicyVerdict, TrafficSide, names::host_name, network_policies};

/// Up to this many pods, or nodes, each is tested against every other.
const MAX_UNSAMPLED: usize = 24;
/// Beyond that, each dials this many and is dialled by as many.
const SAMPLED_PEERS: usize = 4;
const MAX_REPLICAS_OF_A_POD: usize = 4;
const QUERIES_TO_SERVICE: u8 = 4;
/// The whole cluster starts 2,000 tests a second, unless that would take longer than the limit.
const TEST_INTERVAL: Duration = Duration::from_micros(500);
const MAX_SPREAD: Duration = Duration::from_secs(20);

impl Check {
    /// Call it once the listeners are open. `outside` is an address or a name, with its port.
    pub fn plan(&mut self, api: &NodeState, outside: Option<&TargetSpec>) {
        let with_role = |check: &Self, role| -> Vec<_> {
            let hosts = check.hosts.iter().enumerate();
            hosts.filter(|(_, host)| host.role == role && !host.addresses.is_empty()).map(|(index, _)| index).collect()
        };
        let [nodes, delegates, neighbours] =
            [Role::Node, Role::Delegate, Role::Neighbour].map(|role| with_role(self, role));
        self.is_sampled = nodes.len().max(delegates.len()) > MAX_UNSAMPLED;

        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for &pod in delegates.iter().chain(&neighbours).filter(|&&pod| self.hosts[pod].has_listener()) {
            by_node.entry(self.hosts[pod].node.expect("podpath listens only on known nodes")).or_default().push(pod);
        }
        // Each node's own host has the node's place.
        for (&node, pods) in &by_node {
            for (index, &pod) in pods.iter().enumerate() {
                self.connect(TestKind::Gateway, pod, node);
                self.connect(TestKind::SameNode, node, pod);
                self.connect(TestKind::SameNode, pod, pods[(index + 1) % pods.len()]);
            }
        }
        for (clients, servers, kind) in [
            (&delegates, &delegates, TestKind::OtherPod),
            (&delegates, &nodes, TestKind::OtherNode),
            (&nodes, &delegates, TestKind::OtherPod),
            (&nodes, &nodes, TestKind::OtherNode),
        ] {
            for (index, &client) in clients.iter().enumerate() {
                // The same share of the way through both lists is about the same node.
                let peers = sample(servers, index * servers.len() / clients.len(), MAX_UNSAMPLED, SAMPLED_PEERS);
                peers.for_each(|server| self.connect_across(kind, client, server));
            }
        }
        let mut clients = delegates.clone();
        // On one node there is time to look at every pod.
        if by_node.len() == 1 {
            let elsewhere: Vec<_> = delegates.iter().copied().filter(|&pod| !self.hosts[pod].has_listener()).collect();
            for (index, &pod) in neighbours.iter().enumerate() {
                sample(&elsewhere, index, 1, 1).for_each(|server| self.connect_across(TestKind::OtherPod, pod, server));
            }
            clients.extend(neighbours);
        }
        clients.retain(|&pod| self.hosts[pod].has_listener());
        self.plan_servers(&clients, api, outside);
    }

    fn connect_across(&mut self, kind: TestKind, from: usize, to: usize) {
        if self.hosts[from].node != self.hosts[to].node {
            self.connect(kind, from, to);
        }
    }

    fn connect(&mut self, kind: TestKind, from: usize, to: usize) {
        for (address, port) in self.hosts[to].addresses.clone() {
            let probe = match (self.hosts[to].role, port.map(|port| SocketAddr::new(address, port))) {
                (Role::Node, Some(listener)) => Probe::Node(listener),
                (Role::Node, None) => Probe::UnattendedNode(address),
                (_, Some(listener)) => Probe::Listener(listener),
                (_, None) => Probe::UnattendedPod(address),
            };
            self.add_test(kind, from, to, Some(address), probe);
        }
    }

    /// It is left out unless the client is one that podpath runs in, and has an address in the family of `server`.
    fn add_test(&mut self, kind: TestKind, from: usize, to: usize, server: Option<IpAddr>, probe: Probe) {
        let mut own = self.hosts[from].addresses.iter().filter(|(_, port)| port.is_some()).map(|(own, _)| *own);
        let source = own.find(|own| server.is_none_or(|server| own.is_ipv4() == server.is_ipv4()));
        if let Some(source) = source.filter(|_| from != to) {
            let outcome = Outcome::NotMade("its node did not answer".to_owned());
            self.tests.push(Test { kind, from, to, source, probe, outcome, is_denied: false });
        }
    }

    fn plan_servers(&mut self, clients: &[usize], api: &NodeState, outside: Option<&TargetSpec>) {
        let [dns, api_server] = self.well_known(api);
        let node_indices: HashMap<_, _> =
            self.nodes.iter().enumerate().map(|(index, node)| (node.name.clone(), index)).collect();
        let mut servers = HashMap::new();
        let mut server = |check: &mut Self, address: IpAddr, protocol, port| {
            *servers.entry((address, port)).or_insert_with(|| {
                let pod = api.api_cache.holder(Kind::Pod, address).and_then(|name| api.api_cache.pod(name));
                let node = pod.and_then(|pod| node_indices.get(pod.node.as_ref()?)).copied();
                let service = api.service_at(protocol, Endpoint { address, port });
                let label = service.map_or_else(|| host_name(api, address), |service| service.name.to_string());
                check.add_host(Role::Server, label, node, &[address])
            })
        };
        let outside = outside.map(|target| (self.add_host(Role::Server, target.to_string(), None, &[]), target));
        for (index, &pod) in clients.iter().enumerate() {
            let asked = self.hosts[pod].dns_server.into_iter().chain(dns.cluster_ips.iter().map(SocketAddr::ip));
            for address in super::inventory::one_of_each_family(asked) {
                let to = server(self, address, Protocol::Udp, 53);
                let probe = Probe::Dns { server: address, queries: QUERIES_TO_SERVICE };
                self.add_test(TestKind::Dns, pod, to, Some(address), probe);
            }
            let is_delegate = self.hosts[pod].role == Role::Delegate;
            // A replica on another port, as OpenShift has it, is reached through the Service alone.
            let replicas = sample(&dns.backends, index, MAX_REPLICAS_OF_A_POD, MAX_REPLICAS_OF_A_POD);
            for replica in replicas.filter(|replica| is_delegate && replica.port() == 53) {
                let to = server(self, replica.ip(), Protocol::Udp, 53);
                let probe = Probe::Dns { server: replica.ip(), queries: 1 };
                self.add_test(TestKind::DnsReplica, pod, to, Some(replica.ip()), probe);
            }
            for &service in &api_server.cluster_ips {
                let to = server(self, service.ip(), Protocol::Tcp, service.port());
                self.add_test(TestKind::ApiServer, pod, to, Some(service.ip()), Probe::Handshake(service));
            }
            match outside.filter(|_| is_delegate) {
                Some((to, &TargetSpec::Address(Endpoint { address, port }))) => {
                    let probe = Probe::Handshake(SocketAddr::new(address, port));
                    self.add_test(TestKind::Outside, pod, to, Some(address), probe);
                }
                Some((to, TargetSpec::Host { name, port })) => {
                    self.add_test(TestKind::Outside, pod, to, None, Probe::Named { name: name.clone(), port: *port });
                }
                _ => {}
            }
        }
    }

    /// By the API, or else by the rules of a node.
    pub(super) fn well_known(&self, api: &NodeState) -> [ServiceAddresses; 2] {
        let backends = |service: &Service| {
            let is_ipv4 = service.entry.address().is_some_and(|address| address.is_ipv4());
            api.api_cache.backends(service, is_ipv4).into_iter().map(|(backend, _)| backend).collect()
        };
        let [dns, api_server] = well_known(|name, protocol| {
            let named = api.api_cache.services().filter(|service| service.name == *name);
            addresses_of(named.map(|service| (service.clone(), backends(service))), name, protocol)
        });
        let or_by_rules = |listed: ServiceAddresses, by_rules: fn(&Inventory) -> &ServiceAddresses| {
            let by_rules = self.nodes.iter().filter_map(Node::inventory).map(by_rules);
            let all: Vec<_> = [&listed].into_iter().chain(by_rules).collect();
            let found = all.iter().find(|known| !known.backends.is_empty());
            found.or(all.iter().find(|known| !known.cluster_ips.is_empty())).copied().cloned().unwrap_or_default()
        };
        [or_by_rules(dns, |node| &node.dns), or_by_rules(api_server, |node| &node.api_server)]
    }

    /// For each node, what it is to dial.
    pub fn dials(&self) -> Vec<Vec<Dial>> {
        /// Multiples of it fall evenly between 0 and 1, however many there are.
        const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
        let spread = (TEST_INTERVAL * self.tests.len() as u32).min(MAX_SPREAD);
        let mut by_node = vec![Vec::new(); self.nodes.len()];
        for (index, test) in self.tests.iter().enumerate() {
            let after = spread.mul_f64((index as f64 * GOLDEN_RATIO).fract());
            by_node[self.node_of_client(test)].push(Dial { from: test.source, probe: test.probe.clone(), after });
        }
        by_node
    }

    pub fn node_of_client(&self, test: &Test) -> usize {
        self.hosts[test.from].node.expect("podpath dials only from known nodes")
    }

    /// Takes the answers to [`Self::dials`].
    pub fn set_outcomes(&mut self, by_node: Vec<Vec<Outcome>>, api: &NodeState) {
        let mut by_node: Vec<_> = by_node.into_iter().map(Vec::into_iter).collect();
        let [dns, api_server] = self.well_known(api);
        for index in 0..self.tests.len() {
            let Some(outcome) = by_node[self.node_of_client(&self.tests[index])].next() else { continue };
            let test = &mut self.tests[index];
            let servers = match test.kind {
                TestKind::Dns => dns.backends.clone(),
                TestKind::ApiServer => api_server.backends.clone(),
                _ => Vec::from_iter(test.server()),
            };
            test.is_denied = outcome.is_failure() && servers.into_iter().any(|server| test.is_denied_to(server, api));
            test.outcome = outcome;
        }
    }

    /// The nodes that have an end of a failed test.
    pub fn nodes_of_failures(&self) -> HashSet<usize> {
        let failed = self.tests.iter().filter(|test| test.has_failed());
        failed.flat_map(|test| [test.from, test.to]).filter_map(|host| self.hosts[host].node).collect()
    }

    /// A test shows no fault if one of its ends went away meanwhile. `current` is what those nodes have now, and `api`
    /// has been kept up to date.
    pub fn excuse_departed(&mut self, current: &HashMap<usize, Inventory>, before: &NodeState, api: &NodeState) {
        let has_gone = |host: &super::Host| {
            let Some(&(address, _)) = host.addresses.first() else { return false };
            let holder = |api: &NodeState| api.api_cache.holder(Kind::Pod, address).cloned();
            let has_left_node = |now: &Inventory| {
                let is_it = |pod: &podpath_model::connectivity::LocalPod| pod.label == host.label;
                matches!(host.role, Role::Delegate | Role::Neighbour) && !now.pods.iter().any(is_it)
            };
            holder(before) != holder(api)
                || host.node.filter(|_| host.has_listener()).is_some_and(|node| {
                    matches!(self.nodes[node].presence, Presence::Failed(_))
                        || current.get(&node).is_some_and(has_left_node)
                })
        };
        let gone: Vec<_> = self.hosts.iter().map(has_gone).collect();
        for test in self.tests.iter_mut().filter(|test| test.has_failed() && (gone[test.from] || gone[test.to])) {
            test.outcome = Outcome::NotMade("one of its ends went away".to_owned());
        }
    }
}

impl Test {
    /// `None` for a name.
    pub fn server(&self) -> Option<SocketAddr> {
        Some(match self.probe {
            Probe::Listener(server) | Probe::Node(server) | Probe::Handshake(server) => server,
            Probe::UnattendedPod(address) | Probe::UnattendedNode(address) => SocketAddr::new(address, CLOSED_PORT),
            Probe::Dns { server, .. } => SocketAddr::new(server, 53),
            Probe::Named { .. } => return None,
        })
    }

    fn is_denied_to(&self, server: SocketAddr, api: &NodeState) -> bool {
        let protocol = if matches!(self.probe, Probe::Dns { .. }) { Protocol::Udp } else { Protocol::Tcp };
        let connection = network_policies::Connection { protocol, client: self.source, server: server.into() };
        let checks =
            [TrafficSide::Egress, TrafficSide::Ingress].map(|side| network_policies::check(api, connection, side));
        checks.into_iter().flatten().any(|check| matches!(check.verdict, PolicyVerdict::Denied { .. }))
    }
}

/// All of them if there are at most `limit`, or else `count` that lie evenly around the list, as seen from `own`.
fn sample<T: Copy>(all: &[T], own: usize, limit: usize, count: usize) -> impl Iterator<Item = T> {
    let (count, parts) = if all.len() <= limit { (all.len(), all.len()) } else { (count, count + 1) };
    (1..=count).map(move |step| all[(own + step * all.len() / parts) % all.len()])
}
