//! Works out what the kernel should filter by.

use podpath_model::{Filter, NodeState, Selection};

/// The kernel's filter admits at least what the user's does. NAT can put a flow's address and its port in different packets, so the kernel
/// matches on one of them only, and user space on all.
pub fn for_filter(filter: &Filter, state: &NodeState) -> Selection {
    let addresses = filter.addresses(state);
    let ports = if addresses.is_some() { Vec::new() } else { filter.ports.clone() };
    Selection { addresses, ports, protocols: filter.protocols.clone(), follow_all: false }
}
