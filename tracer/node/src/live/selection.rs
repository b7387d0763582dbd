//! Works out what the kernel should filter by, and which devices get tc programs.

use std::collections::BTreeSet;

use ipnet::IpNet;
use podpath_model::{Filter, Link, LinkKind, NodeState, Role, Selection};

use crate::capture::Watched;

/// With more pods selected than this, the tracepoints are the quicker way to watch them.
const MAX_POD_DEVICES: usize = 4;

/// The kernel's filter admits at least what the user's does. NAT can put a flow's address and its port in different packets, so the kernel
/// matches on one of them only, and user space on all.
pub fn for_filter(filter: &Filter, state: &NodeState) -> Selection {
    let addresses = filter.addresses(state);
    let ports = if addresses.is_some() { Vec::new() } else { filter.ports.clone() };
    Selection { addresses, ports, protocols: filter.protocols.clone(), follow_all: false }
}

/// Tunnels, uplinks in use, and the devices of the pods with these addresses.
pub fn devices(state: &NodeState, pod_addresses: &BTreeSet<IpNet>) -> Vec<Watched> {
    let node = &state.node;
    let selected =
        state.pods.iter().filter(|pod| pod.addresses.iter().any(|&address| pod_addresses.contains(&address.into())));
    let mut pod_devices: Vec<_> = selected.flat_map(|pod| &pod.devices).collect();
    if pod_devices.len() > MAX_POD_DEVICES {
        pod_devices.clear();
    }
    // A veth that is not yet known to lead to a pod has no address, so this also keeps tc off pods being set up.
    let in_use = |link: &Link| {
        link.kind == LinkKind::Physical
            || node.reachable_addresses().any(|address| node.holder_of(address) == Some(link.index))
    };
    let watched = |link: &Link| {
        let role = state.role(node.id, link.index)?;
        let wanted = match role {
            Role::Tunnel => true,
            // A bond or a VLAN gets its packets from a NIC, and that is where they are first seen.
            Role::Uplink => link.up && !link.has_lower_device() && in_use(link),
            _ => pod_devices.contains(&&link.index),
        };
        wanted.then(|| Watched {
            index: link.index,
            name: link.name.clone(),
            is_tunnel: role == Role::Tunnel,
            is_ethernet: link.mac.is_some(),
        })
    };
    node.links.iter().filter_map(watched).collect()
}
