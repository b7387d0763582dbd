//! Chooses the pods that `check` tests from and against.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use podpath_model::{
    ApiPod, Kind, NodeState, Object, ObjectName,
    connectivity::{Inventory, Listening, LocalPod},
};

use super::{
    Check, Host, Node, Presence, Role,
    inventory::{MAX_UNATTENDED, one_of_each_family},
};
use crate::{TrafficSide, network_policies};

/// Where one node is checked, this many of its pods are.
const MAX_PODS_OF_ONLY_NODE: usize = 250;

impl Check {
    /// `api` has the API's objects, as far as they are known. `namespaces` limits the pods to test from, unless it is
    /// empty.
    pub fn new(asked: Vec<(String, Result<Inventory, String>)>, api: &NodeState, namespaces: &[String]) -> Self {
        let mut check = Self::default();
        let is_only_node = asked.len() == 1;
        let names: HashSet<_> = asked.iter().map(|(name, _)| name.clone()).collect();
        for (name, result) in asked {
            check.add_node(name, result.map_or_else(Presence::Failed, Presence::Running), api);
        }
        let others = api.api_cache.all(Kind::Node, None).filter(|(name, _)| !names.contains(&*name.name));
        for (name, _) in
            others.filter(|(_, node)| matches!(node, Object::Node(node) if node.is_linux)).take(MAX_UNATTENDED)
        {
            check.add_node(name.name.to_string(), Presence::NotAsked, api);
        }
        for node in 0..check.nodes.len() {
            check.add_own_pods(node, api, namespaces, if is_only_node { MAX_PODS_OF_ONLY_NODE } else { 2 });
        }
        check.add_unattended_pods(api);
        check
    }

    fn add_node(&mut self, name: String, presence: Presence, api: &NodeState) {
        let listed = match api.api_cache.get(Kind::Node, &ObjectName::new("", &*name)) {
            Some(Object::Node(node)) => Some(node),
            _ => None,
        };
        let node = Node { name, zone: listed.and_then(|node| node.zone.clone()), presence };
        let in_api = listed.iter().flat_map(|node| &node.addresses);
        // The API lists the internal address first. A public one is often on no device of the node.
        let addresses = match node.inventory() {
            Some(Inventory { addresses: own, .. }) => {
                one_of_each_family(in_api.filter(|listed| own.contains(listed)).chain(own).copied())
            }
            None => one_of_each_family(in_api.copied()),
        };
        self.add_host(Role::Node, node.name.clone(), Some(self.nodes.len()), &addresses);
        self.nodes.push(node);
    }

    pub(super) fn add_host(&mut self, role: Role, label: String, node: Option<usize>, addresses: &[IpAddr]) -> usize {
        let addresses = addresses.iter().map(|&address| (address, None)).collect();
        self.hosts.push(Host { role, label, node, eni: None, addresses, dns_server: None });
        self.hosts.len() - 1
    }

    /// One for each ENI, and then others until there are `at_least`.
    fn add_own_pods(&mut self, node: usize, api: &NodeState, namespaces: &[String], at_least: usize) {
        let Some(inventory) = self.nodes[node].inventory() else { return };
        let is_wanted = |pod: &&LocalPod| {
            let namespace = pod.label.split('/').next().unwrap_or_default();
            namespaces.is_empty() || namespaces.iter().any(|wanted| wanted == namespace)
        };
        let fitness = |pod: &LocalPod| match api.api_cache.holder(Kind::Pod, pod.addresses[0]) {
            Some(name) => fitness(api, name, api.api_cache.pod(name)?),
            None => Some((false, true)),
        };
        let mut pods: Vec<_> =
            inventory.pods.iter().filter(is_wanted).filter_map(|pod| Some((fitness(pod)?, pod.clone()))).collect();
        pods.sort_by_key(|(fitness, _)| *fitness);
        let mut enis = HashSet::new();
        let (delegates, others): (Vec<_>, Vec<_>) = pods.into_iter().partition(|(_, pod)| enis.insert(pod.eni));
        let others = others.into_iter().take(at_least.saturating_sub(delegates.len()));
        let mut chosen: Vec<_> = delegates.into_iter().map(|(_, pod)| (Role::Delegate, pod)).collect();
        chosen.sort_by_key(|(_, pod)| pod.eni);
        for (role, pod) in chosen.into_iter().chain(others.map(|(_, pod)| (Role::Neighbour, pod))) {
            let host = self.add_host(role, pod.label, Some(node), &pod.addresses);
            self.hosts[host].eni = pod.eni;
        }
    }

    /// Pods of the nodes where podpath does not run: by the API, or else by the rules of the node where it does.
    fn add_unattended_pods(&mut self, api: &NodeState) {
        let unattended = self.nodes.iter().enumerate().filter(|(_, node)| node.inventory().is_none());
        let unattended: HashMap<_, _> = unattended.map(|(index, node)| (node.name.clone(), index)).collect();
        let mut best = BTreeMap::new();
        for (name, pod) in api.api_cache.pods(None).filter(|(_, pod)| pod.is_ready && !pod.is_on_host_network) {
            if let Some(&node) = pod.node.as_ref().and_then(|node| unattended.get(node))
                && let Some((is_under_policy, _)) = fitness(api, name, pod)
            {
                let known = best.entry(node).or_insert((is_under_policy, name, pod));
                if known.0 && !is_under_policy {
                    *known = (is_under_policy, name, pod);
                }
            }
        }
        for (&node, (_, name, pod)) in best.iter().take(MAX_UNATTENDED) {
            let addresses = one_of_each_family(pod.addresses.iter().copied());
            self.add_host(Role::Delegate, name.to_string(), Some(node), &addresses);
        }
        if let [only] = &self.nodes[..]
            && let Some(Inventory { other_pods, other_nodes, .. }) = only.inventory().cloned()
        {
            let pods = other_pods.into_iter().map(|address| (Role::Delegate, address));
            for (role, address) in pods.chain(other_nodes.into_iter().map(|address| (Role::Node, address))) {
                self.add_host(role, address.to_string(), None, &[address]);
            }
        }
    }

    /// For each node, the addresses that it is to listen on.
    pub fn listeners(&self) -> Vec<Vec<IpAddr>> {
        let mut by_node = vec![Vec::new(); self.nodes.len()];
        for host in &self.hosts {
            if let Some(node) = host.node.filter(|&node| self.nodes[node].inventory().is_some()) {
                by_node[node].extend(host.addresses.iter().map(|(address, _)| *address));
            }
        }
        by_node
    }

    /// Takes the answers to [`Self::listeners`]. A pod that has gone is left out from here on.
    pub fn set_listening(&mut self, by_node: Vec<Vec<Option<Listening>>>) {
        let mut by_node: Vec<_> = by_node.into_iter().map(Vec::into_iter).collect();
        for host in &mut self.hosts {
            let Some(node) = host.node.filter(|&node| self.nodes[node].inventory().is_some()) else { continue };
            host.addresses.retain_mut(|(_, port)| {
                let Some(listening) = by_node[node].next().flatten() else { return false };
                (*port, host.dns_server) = (Some(listening.port), listening.dns_server);
                true
            });
        }
    }
}

/// The lowest is best: a pod that no policy limits, and of those one that is not ready, since the network may be why.
///
/// `None` for a pod whose connections a mesh's proxy takes. A test there would be of the proxy.
fn fitness(api: &NodeState, name: &ObjectName, pod: &ApiPod) -> Option<(bool, bool)> {
    let is_limited = |side| !network_policies::selecting(api, name, side).is_empty();
    pod.mesh.is_none().then(|| (is_limited(TrafficSide::Ingress) || is_limited(TrafficSide::Egress), pod.is_ready))
}
