//! The names of the pods, nodes, Services and devices in findings.

use std::net::IpAddr;

use podpath_model::{IfIndex, Kind, Link, NetnsId, NodeState};

use crate::{Address, Destination, Device, Host, NamedAddress, flow::Flow};

impl Host {
    fn at(state: &NodeState, ip: IpAddr) -> Self {
        match (state.pod_name(ip), state.api_cache.holder(Kind::Node, ip)) {
            (Some(pod), _) => Self::Pod(pod.clone()),
            _ if state.node.holder_of(ip).is_some() => Self::Node(state.name.clone()),
            (_, Some(node)) => Self::Node(node.name.to_string()),
            _ => Self::Unnamed(Address { ip, port: None }),
        }
    }
}

/// The pod or node that has this address, or else the address.
pub fn host_name(state: &NodeState, address: IpAddr) -> String {
    Host::at(state, address).to_string()
}

pub fn netns_name(state: &NodeState, netns: NetnsId) -> String {
    match state.pod_in(netns) {
        Some(pod) => pod.label(),
        None if netns == state.node.id => state.name.clone(),
        None => "(deleted pod)".to_owned(),
    }
}

/// A path under `/proc/sys/net` as `sysctl` spells it, which swaps the dots and slashes.
pub fn sysctl_name(path: &str) -> String {
    let parts: Vec<_> = path.split('/').map(|part| part.replace('.', "/")).collect();
    format!("net.{}", parts.join("."))
}

impl Device {
    pub fn of(state: &NodeState, netns: NetnsId, index: IfIndex) -> Self {
        Self { index, name: state.device_name(netns, index) }
    }
}

impl From<&Link> for Device {
    fn from(link: &Link) -> Self {
        Self { index: link.index, name: link.name.clone() }
    }
}

impl Flow {
    pub fn source(&self, state: &NodeState) -> Host {
        self.parties.source.clone().map_or_else(|| Host::at(state, self.tuple.src.address), Host::Pod)
    }

    pub fn source_name(&self, state: &NodeState) -> String {
        self.source(state).to_string()
    }

    /// The same, with a pod named by its workload.
    pub fn source_workload(&self, state: &NodeState) -> String {
        self.parties.source.as_ref().map_or_else(|| self.source_name(state), podpath_model::ObjectName::workload)
    }

    /// What the client asked for, named after its Service, or after its pod if nothing translated it.
    pub fn asked_for(&self) -> Destination {
        let pod = self.parties.backend.as_ref().filter(|_| self.backend.is_none());
        let name = self.parties.service.as_ref().or(pod).cloned();
        Destination::Address(NamedAddress { address: Address::of(self.tuple.dst, self.tuple.protocol), name })
    }

    /// Where the request goes in the end.
    pub fn server(&self) -> NamedAddress {
        NamedAddress {
            address: Address::of(self.destination(), self.tuple.protocol),
            name: self.parties.backend.clone(),
        }
    }
}
