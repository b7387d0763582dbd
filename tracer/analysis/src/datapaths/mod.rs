//! What podpath knows of the programs and devices that carry pod traffic. Several causes draw on each.
//!
//! The file of a datapath has `recognise`, which says whether the node has it and in which mode, and what must hold on
//! it beyond the conditions in `expected`.

pub mod aws;
pub mod branch_eni;
pub mod bridge;
pub mod calico;
pub mod cilium;
pub mod cni;
pub mod encryption;
pub mod firewalld;
pub mod flannel;
pub mod ipsec;
pub mod kube_proxy;
pub mod kube_router;
pub mod mesh;
pub mod node_local_dns;
pub mod outside;
pub mod ovn;
pub mod policy;
pub mod policy_checks;
pub mod tunnel;
pub mod ufw;

use podpath_model::{FirewallRule, FirewallTable, Link, LinkKind, NodeState, Ruleset};

use crate::{Datapath, Mode, RuleOwner, RulePurpose, firewall::owner};

/// What the node has. Of the CNIs, the one that connects the nodes comes first.
pub fn found(state: &NodeState) -> Vec<Datapath> {
    let others = [kube_proxy::recognise, node_local_dns::recognise];
    cni::all(state).chain(others.into_iter().filter_map(|recognise| recognise(state))).collect()
}

fn devices_named<'a>(state: &'a NodeState, start: &'a str) -> impl Iterator<Item = &'a Link> {
    state.node.links.iter().filter(move |link| link.name.starts_with(start))
}

fn node_rules(state: &NodeState) -> Option<&Ruleset> {
    Some(state.snapshot(state.node.id)?.ruleset.value()?)
}

fn table_of(state: &NodeState, program: RuleOwner) -> Option<&FirewallTable> {
    node_rules(state)?.tables.iter().find(|table| owner::has_rules_of(table, program))
}

/// The mode that the first of these tunnels stands for. Encryption wraps the others, so it counts first.
fn mode_of<'a>(devices: impl Iterator<Item = &'a Link>) -> Option<Mode> {
    let mode = |link: &Link| match link.kind {
        LinkKind::WireGuard => Some(Mode::Wireguard),
        LinkKind::Vxlan { .. } => Some(Mode::Vxlan),
        LinkKind::Geneve { .. } => Some(Mode::Geneve),
        LinkKind::Ipip { .. } => Some(Mode::Ipip),
        _ => None,
    };
    devices.filter_map(mode).min_by_key(|&mode| mode != Mode::Wireguard)
}

/// A rule that a program always writes, and that its chain lacks.
pub struct Gap<'a> {
    pub owner: RuleOwner,
    pub chain: &'a str,
    pub purpose: RulePurpose,
    /// Enough of the rule to try whether it would help.
    pub rule: FirewallRule,
}
