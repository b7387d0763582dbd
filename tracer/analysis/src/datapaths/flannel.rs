//! flannel: pods on a bridge, and a route to each other node's block. With VXLAN each block also needs a neighbour and
//! an FDB entry, which flanneld writes once, when it learns of the node. The bridge must have the block that
//! the node has leased, and keeps its old one if the lease changes.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{Link, Netns, NodeState};

use crate::{Datapath, Mode, Program, RuleOwner};

pub const BRIDGE: &str = "cni0";

/// Its host-gw back end makes no device, and shows only in the firewall.
pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let by_rules = || super::table_of(state, RuleOwner::Flannel).map(|_| Mode::Routed);
    let mode = super::mode_of(super::devices_named(state, "flannel")).or_else(by_rules)?;
    Some(Datapath { program: Program::Flannel, mode: Some(mode) })
}

/// Whether it is flannel's VXLAN device for that address family. Its name ends in the VNI.
pub fn is_own_tunnel(device: &Link, family_of: IpAddr) -> bool {
    device.name.trim_end_matches(char::is_numeric) == if family_of.is_ipv4() { "flannel." } else { "flannel-v6." }
}

/// The node's block, taken to be as large as `like`. flanneld gives its tunnel the first address in it.
pub fn leased_block(node: &Netns, like: IpNet) -> Option<IpNet> {
    let tunnel = node.links.iter().find(|link| is_own_tunnel(link, like.addr()))?;
    let held = node.addresses.iter().filter(|held| held.device == tunnel.index).map(|held| held.address);
    let mut hosts = held.filter(|held| held.prefix_len() == like.max_prefix_len());
    // With a second address, nothing says which is the current one.
    let only = hosts.next().filter(|_| hosts.next().is_none())?.addr();
    Some(IpNet::new(only, like.prefix_len()).ok()?.trunc())
}
