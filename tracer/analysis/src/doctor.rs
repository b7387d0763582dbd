//! The faults that the node's state shows by itself, with no traffic.

use podpath_model::{NodeState, Protocol};

use crate::{
    Destination, Finding, Outcome,
    case::NodeCase,
    causes,
    explain::{self, Ends},
};

/// The node's own faults first, then each pod's. There are none without a snapshot of the node.
pub fn examine(state: &NodeState) -> Vec<Finding> {
    let Some(node) = NodeCase::of(state) else { return Vec::new() };
    let of_node = causes::of_node(node).map(|fault| (state.name.clone(), fault));
    let of_pods = state.pods.iter().flat_map(|pod| causes::of_pod(node, pod).map(|fault| (pod.label(), fault)));
    let finding = |(source, fault)| {
        let ends = Ends { source, destination: Destination::Any, protocol: Protocol::Tcp };
        explain::without_packet(state, ends, Outcome::FromState, fault)
    };
    let mut findings: Vec<_> = of_node.chain(of_pods).map(finding).collect();
    findings.sort_by_key(|finding| !finding.verdict.is_failure());
    findings
}
