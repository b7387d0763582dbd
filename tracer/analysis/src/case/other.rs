//! The cases that are no failed flow.

use std::net::IpAddr;

use podpath_model::{AttemptStart, Endpoint, Link, Lookup, NetnsSnapshot, NodeState, Pod, SocketOutcome};

use crate::{datapaths::cni, flow::Flow};

/// A flow that has not failed.
pub struct FlowCase<'a> {
    pub state: &'a NodeState,
    pub flow: &'a Flow,
    /// `why` made the connection, and its socket got the answer.
    pub is_probe: bool,
}

impl FlowCase<'_> {
    pub fn is_answered(&self) -> bool {
        self.is_probe || self.flow.request.last_packet.is_some() && self.flow.reply.last_packet.is_some()
    }
}

/// A node, for `doctor`.
#[derive(Clone, Copy)]
pub struct NodeCase<'a> {
    pub state: &'a NodeState,
    pub snapshot: &'a NetnsSnapshot,
}

impl<'a> NodeCase<'a> {
    /// `None` until the node's snapshot has come.
    pub fn of(state: &'a NodeState) -> Option<Self> {
        Some(Self { state, snapshot: state.snapshot(state.node.id)? })
    }

    /// The pod's host veth, unless a tc program there may carry its traffic past the node's routing.
    pub fn routed_veth(self, pod: &Pod) -> Option<&'a Link> {
        let veth = self.state.node.link(*pod.devices.first()?)?;
        cni::is_left_to_routing(self.state, pod, veth).then_some(veth)
    }

    /// Each address of each pod that the node routes for, with the device that the pod's packets enter the node by.
    pub fn routed_addresses(self) -> impl Iterator<Item = (IpAddr, &'a Link)> {
        let routed = self.state.pods.iter().filter_map(move |pod| Some((pod, self.routed_veth(pod)?)));
        let all = routed.flat_map(move |(pod, veth)| {
            let entry = veth.master.and_then(|master| self.state.node.link(master)).unwrap_or(veth);
            pod.addresses.iter().map(move |&address| (address, entry))
        });
        // A switch without an address, such as Open vSwitch's datapath, carries the packets past the node's routing.
        all.filter(move |(_, entry)| {
            let node = &self.state.node;
            entry.peer.is_some() || node.reachable_addresses().any(|own| node.holder_of(own) == Some(entry.index))
        })
    }
}

/// An attempt of `why` that has no flow to explain it.
pub enum ProbeCase<'a> {
    /// `event` is the latest warning among the pod's Kubernetes events.
    NoAddress { state: &'a NodeState, pod: &'a str, has_namespace: bool, event: Option<&'a str> },
    /// The pod or its veth went away before an answer came.
    PodGone,
    /// Only the socket tells what happened.
    Untraced { state: &'a NodeState, attempt: &'a AttemptStart, outcome: &'a SocketOutcome },
    /// The DNS queries were answered. `replica` is the backend that answered the last one.
    Lookup { name: &'a str, server: Endpoint, replica: IpAddr, result: &'a Lookup },
}
