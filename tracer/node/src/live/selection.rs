//! Works out what the kernel should filter by.

use ipnet::IpNet;
use podpath_model::{Filter, NodeState, Selection, spec::Focus};

/// The kernel's filter admits at least what the user's does. NAT can put a flow's address and its port in different
/// packets, so the kernel matches on one of them only, and user space on all.
pub fn for_filter(filter: &Filter, focus: Option<&Focus>, state: &NodeState) -> Selection {
    let of_focus = |focus: &Focus| {
        let local = state.addresses_of_pods(|name| focus.pods.iter().any(|pattern| pattern.matches(name)));
        focus.addresses.iter().copied().chain(local).map(IpNet::from).collect()
    };
    let addresses = filter.addresses(state).or_else(|| focus.map(of_focus));
    let ports = if addresses.is_some() { Vec::new() } else { filter.ports.clone() };
    Selection { addresses, ports, protocols: filter.protocols.clone(), follow_all: false }
}
