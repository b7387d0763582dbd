//! Which CNI runs on a node, by the devices that it makes and names.

use podpath_model::{Link, NodeState, Ruleset};

use super::aws;
use crate::Cni;

/// The iptables chains in which each accepts its pods' forwarded traffic.
pub const FORWARD_CHAINS: [(&str, Cni); 3] =
    [("cali-FORWARD", Cni::Calico), ("FLANNEL-FWD", Cni::Flannel), ("CILIUM_FORWARD", Cni::Cilium)];

pub fn recognise(state: &NodeState) -> Option<Cni> {
    let has = |start: &str| state.node.links.iter().any(|link| link.name.starts_with(start));
    // Canal has flannel's tunnel and Calico's veths, and it is flannel that routes between its nodes.
    if aws::is_in_use(state) {
        Some(Cni::Aws)
    } else if has("flannel") {
        Some(Cni::Flannel)
    } else if has("cali") || has("vxlan.calico") {
        Some(Cni::Calico)
    } else if has("cilium_") {
        Some(Cni::Cilium)
    } else {
        None
    }
}

/// Calico's pods have no permanent entry for their gateway.
pub fn uses_proxy_arp(veth: &Link) -> bool {
    veth.name.starts_with("cali")
}

/// Whether the node has a chain in which a CNI masquerades its pods' traffic to the outside.
pub fn masquerades(ruleset: &Ruleset) -> bool {
    const CHAINS: [&str; 4] = ["cali-nat-outgoing", "FLANNEL-POSTRTG", "postrtg", "IP-MASQ"];
    let mut chains = ruleset.tables.iter().flat_map(|table| &table.chains);
    chains.any(|chain| CHAINS.iter().any(|name| chain.name.contains(name)))
}
