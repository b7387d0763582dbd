//! The faults that the node's state shows by itself, with no traffic.

mod dry_runs;
mod trials;

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use podpath_model::{Action, NodeState, Pod, Protocol};
use serde::Serialize;

pub use self::trials::{is_outside, outside};
use crate::{
    AddressFamily, Culprit, Datapath, Destination, Finding, Outcome,
    case::NodeCase,
    causes,
    causes::Diagnosed,
    datapaths,
    expected::{self, End, Namespaces, PeerRouting},
    explain::{self, Ends},
};

/// How much `doctor` had to look at.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Checked {
    pub datapaths: Vec<Datapath>,
    pub pods: usize,
    /// The blocks of other nodes' pod addresses that the node is known to need a way to.
    pub peer_blocks: usize,
    /// The connections that were taken through the rules and routes in a dry run.
    pub connections: usize,
}

impl Checked {
    pub fn of(state: &NodeState) -> Self {
        let connections = NodeCase::of(state).map_or(0, |node| trials::choose(node).len());
        Self {
            datapaths: datapaths::found(state),
            pods: state.pods.len(),
            peer_blocks: peer_ends(state).len(),
            connections,
        }
    }
}

/// All that `doctor` finds. There is nothing without a snapshot of the node.
pub fn examine(state: &NodeState) -> Vec<Finding> {
    let mut findings = faults_of_state(state);
    if let Some(node) = NodeCase::of(state) {
        dry_runs::add_faults(node, &mut findings);
    }
    findings.sort_by_key(|finding| !finding.verdict.is_failure());
    findings
}

/// Those that need no dry run: the node's own first, then each pod's.
pub fn faults_of_state(state: &NodeState) -> Vec<Finding> {
    let Some(node) = NodeCase::of(state) else { return Vec::new() };
    let mut of_pods = Vec::new();
    for pod in state.pods.iter() {
        of_pods.extend(faults_of_pod(node, pod).into_iter().map(|fault| (pod.label(), fault)));
    }
    let mut of_node: Vec<Diagnosed> = causes::of_node(node).collect();
    for end in default_route_ends(state).into_iter().chain(peer_ends(state)) {
        let Some(fault) = expected::first_fault(state, &[end]) else { continue };
        let mut known = of_node.iter().chain(of_pods.iter().map(|(_, fault)| fault));
        if known.all(|(_, known)| known.culprit != fault.1.culprit) {
            of_node.push(fault);
        }
    }
    // A fault of the node that cuts its pods off is listed once.
    let mut listed: HashSet<_> = of_node.iter().map(|(_, fault)| fault.culprit.clone()).collect();
    of_pods.retain(|(_, (_, fault))| {
        !matches!(fault.culprit, Culprit::Sysctl { .. } | Culprit::DuplicateAddress { .. } | Culprit::PodSubnet { .. })
            || listed.insert(fault.culprit.clone())
    });
    let of_node = of_node.into_iter().map(|fault| (state.name.clone(), fault));
    of_node.chain(of_pods).map(|(source, fault)| finding(state, source, fault)).collect()
}

pub fn finding(state: &NodeState, source: String, fault: Diagnosed) -> Finding {
    let ends = Ends { source, destination: Destination::Any, protocol: Protocol::Tcp };
    explain::without_packet(state, ends, Outcome::FromState, fault)
}

/// An uplink or tunnel that is down or has lost its address. The packets that it keeps out never show in a trace.
pub fn closed_way_in(state: &NodeState) -> Option<Finding> {
    let mut faults = default_route_ends(state).into_iter().filter_map(|end| expected::first_fault(state, &[end]));
    let fault =
        faults.find(|(_, fault)| matches!(fault.culprit, Culprit::LinkDown { .. } | Culprit::MissingAddress { .. }))?;
    Some(finding(state, state.name.clone(), fault))
}

pub fn faults_of_pod(node: NodeCase, pod: &Pod) -> Vec<Diagnosed> {
    let mut faults: Vec<_> = causes::of_pod(node, pod).collect();
    faults.extend(expected::first_fault(node.state, &End::of_pod(pod)));
    faults
}

/// A pod of each address family and ENI, which stands for the others, and its address.
fn senders(state: &NodeState) -> impl Iterator<Item = IpAddr> {
    let mut senders = BTreeMap::new();
    for pod in state.pods.iter().filter(|pod| pod.netns.is_some()) {
        for End { address, .. } in End::of_pod(pod) {
            senders.entry((address.is_ipv6(), pod.eni.map(|eni| eni.table.0))).or_insert(address);
        }
    }
    senders.into_values()
}

/// Many nodes have IPv6 pods and no IPv6 route to the outside, on purpose.
fn default_route_ends(state: &NodeState) -> Vec<End> {
    senders(state).filter(IpAddr::is_ipv4).map(|sender| End::between(AddressFamily::Ipv4.anywhere(), sender)).collect()
}

/// An address in each other node's block that a Service's rules, a route or a tunnel's entries point to.
fn peer_ends(state: &NodeState) -> Vec<End> {
    let namespaces = Namespaces::of(state);
    let ruleset = state.snapshot(state.node.id).and_then(|snapshot| snapshot.ruleset.value());
    // Anybody else's rule may name an address that no pod has.
    let tables = ruleset.iter().flat_map(|ruleset| &ruleset.tables);
    let chains = tables.flat_map(|table| {
        table.chains.iter().filter(|chain| table.name == "kube-proxy" || chain.name.starts_with("KUBE-"))
    });
    let backends =
        chains.flat_map(|chain| &chain.rules).flat_map(|rule| &rule.actions).filter_map(|action| match action {
            Action::Dnat { address, .. } => *address,
            _ => None,
        });
    let routed = state.node.routes.iter().filter(|route| route.next_hops.iter().any(|hop| hop.gateway.is_some()));
    let pinned = state.node.neighbours.iter().filter(|entry| entry.permanent).map(|entry| entry.address);
    let known: Vec<_> = backends.chain(routed.map(|route| route.dst.addr())).chain(pinned).collect();

    let mut by_block = BTreeMap::new();
    for sender in senders(state) {
        let Some(peers) = PeerRouting::of(&namespaces, sender) else { continue };
        let of_family = known.iter().filter(|&&address| expected::is_same_family(address, sender));
        for &address in of_family.filter(|&address| !peers.own_block.contains(address)) {
            let block = peers.block_of(address);
            if !by_block.contains_key(&block) && peers.covers(&namespaces, address) {
                let from =
                    if peers.is_only_for_node(&state.node) { AddressFamily::of(sender).anywhere() } else { sender };
                by_block.insert(block, End::between(address, from));
            }
        }
    }
    by_block.into_values().collect()
}
