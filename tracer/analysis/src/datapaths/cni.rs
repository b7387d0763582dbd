//! Which CNI runs on a node, and what holds for several of them.

use podpath_model::{Action, Chain, FirewallRule, Link, NodeState, Pod, Ruleset};

use super::{aws, calico, cilium, flannel, kube_router, ovn};
use crate::{
    Datapath, Mode, Program,
    firewall::{self, PacketFields},
};

/// Canal has flannel's tunnel and Calico's veths, and k3s has flannel and kube-router's policies. So the order matters.
pub fn all(state: &NodeState) -> impl Iterator<Item = Datapath> {
    let each = [
        aws::recognise,
        flannel::recognise,
        cilium::recognise,
        ovn::recognise,
        calico::recognise,
        kube_router::recognise,
    ];
    each.into_iter().filter_map(|recognise| recognise(state))
}

/// The one that connects the nodes.
pub fn recognise(state: &NodeState) -> Option<Program> {
    all(state).find(|found| found.mode != Some(Mode::PolicyOnly)).map(|found| found.program)
}

/// Calico's pods have no permanent entry for their gateway.
pub fn uses_proxy_arp(veth: &Link) -> bool {
    veth.name.starts_with("cali")
}

/// Whether the packets on a pod's host veth are known to go through the node's routing. A tc program may redirect them.
pub fn is_left_to_routing(state: &NodeState, pod: &Pod, veth: &Link) -> bool {
    match state.snapshot(state.node.id).and_then(|snapshot| snapshot.tc_programs.value()) {
        // AWS's policy agent only filters.
        _ if pod.eni.is_some() => true,
        Some(programs) => programs.iter().all(|program| program.device != veth.index),
        // A node on which nothing failed may have no snapshot.
        None => matches!(recognise(state), Some(Program::Flannel | Program::Calico | Program::KubeRouter)),
    }
}

/// Whether a CNI has a chain for masquerading its pods' traffic to the outside, and nothing in it exempts this packet.
pub fn means_to_masquerade(ruleset: &Ruleset, fields: &PacketFields) -> bool {
    const CHAINS: [&str; 5] =
        ["cali-nat-outgoing", super::cilium::MASQUERADE_CHAIN, "FLANNEL-POSTRTG", "postrtg", "IP-MASQ"];
    let mut tables = ruleset.tables.iter().filter(|table| table.family.has(fields.tuple().src.address));
    tables.any(|table| {
        let exempts = |rule: &FirewallRule| {
            matches!(rule.actions[..], [Action::Return | Action::Accept])
                && firewall::surely_matches(rule, table, fields)
        };
        // Exemptions show that the rest was meant. Calico has none: it keeps the pools that it masquerades in a set.
        let is_broken = |chain: &Chain| {
            let is_called = chain.base.is_some()
                || firewall::is_reachable(ruleset, |action| firewall::target(action) == Some(&chain.name));
            !is_called
                || chain.rules.iter().any(|rule| rule.actions == [Action::Return])
                || super::cilium::lacks_masquerade_rule(chain)
        };
        let mut chains = table.chains.iter().filter(|chain| CHAINS.iter().any(|name| chain.name.contains(name)));
        chains.any(|chain| !chain.rules.is_empty() && !chain.rules.iter().any(exempts) && is_broken(chain))
    })
}
