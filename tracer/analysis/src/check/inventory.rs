//! What a node tells `check` about itself.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use podpath_model::{
    Endpoint, NodeState, ObjectName, Pod, Protocol, Service, ServiceEntry, TableId,
    connectivity::{Inventory, LocalPod, ServiceAddresses},
    is_egress_only,
};

use crate::{
    datapaths::kube_proxy,
    doctor,
    expected::{Namespaces, PeerRouting},
};

/// Of other nodes, and of their pods. They are of use only where the API is not.
pub const MAX_UNATTENDED: usize = 8;

pub fn inventory(state: &NodeState) -> Inventory {
    let snapshot = state.snapshot(state.node.id);
    let rules = snapshot.and_then(|snapshot| snapshot.ruleset.value()).map(|rules| kube_proxy::service_rules(rules));
    let mut services: Vec<_> = rules.into_iter().flatten().map(|rule| (rule.service, rule.backends)).collect();
    let virtual_services = snapshot.and_then(|snapshot| snapshot.virtual_services.value()).into_iter().flatten();
    let by_ipvs = virtual_services.flat_map(|service| &service.backends);
    let backends: BTreeSet<_> = services.iter().flat_map(|(_, backends)| backends).chain(by_ipvs).copied().collect();
    // A Service without endpoints is there too, with a rule that rejects.
    services.extend(state.services.iter().map(|service| (service.clone(), Vec::new())));

    let pods = state.pods.iter().filter(|pod| stands_for_others(state, pod)).map(|pod| LocalPod {
        label: pod.label(),
        addresses: one_of_each_family(pod.addresses.iter().copied().filter(|&address| !is_egress_only(address))),
        eni: pod.eni.map(|eni| eni.device_number),
    });
    let faults = doctor::examine(state).into_iter().filter(|finding| finding.verdict.is_failure());
    let [dns, api_server] = well_known(|name, protocol| addresses_of(services.iter().cloned(), name, protocol));
    Inventory {
        addresses: own_addresses(state),
        pods: pods.filter(|pod| !pod.addresses.is_empty()).collect(),
        faults: Vec::from_iter(faults.map(|finding| finding.cause.id.to_owned()).collect::<BTreeSet<_>>()),
        other_pods: other_pods(state, &backends, &api_server),
        other_nodes: other_nodes(state),
        dns,
        api_server,
    }
}

/// Behind a tap device is a VM, which gets the pod's packets in place of any listener. A pod with a branch ENI has
/// security groups of its own.
fn stands_for_others(state: &NodeState, pod: &Pod) -> bool {
    let has_branch_eni = pod.eni.is_none() && state.pods.iter().any(|other| other.eni.is_some());
    let netns = pod.netns.and_then(|netns| state.netns(netns)).filter(|_| !has_branch_eni);
    netns.is_some_and(|netns| !netns.links.iter().any(|link| link.name.starts_with("tap")))
}

/// For the cluster's DNS, and for the API server.
pub fn well_known<T>(find: impl Fn(&ObjectName, Protocol) -> T) -> [T; 2] {
    [("kube-system", "kube-dns", Protocol::Udp), ("default", "kubernetes", Protocol::Tcp)]
        .map(|(namespace, name, protocol)| find(&ObjectName::new(namespace, name), protocol))
}

pub fn addresses_of(
    services: impl Iterator<Item = (Service, Vec<Endpoint>)>,
    name: &ObjectName,
    protocol: Protocol,
) -> ServiceAddresses {
    let (mut cluster_ips, mut all_backends) = (BTreeSet::new(), BTreeSet::new());
    for (service, backends) in services.filter(|(service, _)| (&service.name, service.protocol) == (name, protocol)) {
        if let ServiceEntry::ClusterIp(address) = service.entry {
            cluster_ips.insert(SocketAddr::new(address, service.port));
            all_backends.extend(backends.iter().map(|backend| SocketAddr::new(backend.address, backend.port)));
        }
    }
    ServiceAddresses { cluster_ips: Vec::from_iter(cluster_ips), backends: Vec::from_iter(all_backends) }
}

pub fn one_of_each_family(addresses: impl Iterator<Item = IpAddr> + Clone) -> Vec<IpAddr> {
    [IpAddr::is_ipv4, IpAddr::is_ipv6].into_iter().filter_map(|is_of| addresses.clone().find(is_of)).collect()
}

fn own_addresses(state: &NodeState) -> Vec<IpAddr> {
    let defaults = state.node.routes.iter().filter(|route| route.is_default() && route.table == TableId::MAIN);
    let uplinks: Vec<_> = defaults.flat_map(|route| &route.next_hops).map(|hop| hop.device).collect();
    let is_uplink = |device| state.role(state.node.id, device) == Some(podpath_model::Role::Uplink);
    let mut addresses: Vec<_> = state.node.reachable_addresses().filter(|&own| !is_egress_only(own)).collect();
    addresses.retain(|&own| state.node.holder_of(own).is_some_and(|held| uplinks.contains(&held) || is_uplink(held)));
    addresses.sort_by_key(|&own| state.node.holder_of(own).is_none_or(|device| !uplinks.contains(&device)));
    addresses
}

/// One from each block of addresses, since a block is mostly a node.
fn other_pods(state: &NodeState, backends: &BTreeSet<Endpoint>, api_server: &ServiceAddresses) -> Vec<IpAddr> {
    let (namespaces, nodes) = (Namespaces::of(state), other_nodes(state));
    let peers: Vec<_> = one_of_each_family(state.pods.iter().flat_map(|pod| &pod.addresses).copied())
        .into_iter()
        .map(|own| (own.is_ipv4(), PeerRouting::of(&namespaces, own)))
        .collect();
    let mut blocks = BTreeSet::new();
    let is_pod_elsewhere = |&address: &IpAddr| {
        let is_node = nodes.contains(&address) || api_server.backends.iter().any(|server| server.ip() == address);
        match peers.iter().find(|(is_ipv4, _)| *is_ipv4 == address.is_ipv4()) {
            _ if is_node || state.hosts(address) => false,
            Some((_, Some(peers))) => peers.covers(&namespaces, address) && blocks.insert(peers.block_of(address)),
            Some((_, None)) => blocks.insert(address.into()),
            None => false,
        }
    };
    backends.iter().map(|backend| backend.address).filter(is_pod_elsewhere).take(MAX_UNATTENDED).collect()
}

fn other_nodes(state: &NodeState) -> Vec<IpAddr> {
    let tunnel_ends = state.node.fdb.iter().flatten().map(|entry| entry.remote);
    let nodes: BTreeSet<_> = tunnel_ends.filter(|&end| !end.is_multicast() && !state.node.owns(end)).collect();
    nodes.into_iter().take(MAX_UNATTENDED).collect()
}
