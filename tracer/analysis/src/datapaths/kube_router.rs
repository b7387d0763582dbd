//! kube-router. Each pod that a policy selects has one chain for both sides of its traffic. That calls a chain for each
//! policy, which marks what it allows, and rejects the rest.

use podpath_model::{Field, FirewallRule, NodeState, address_from, octets};

use super::{
    Gap,
    policy::{Denial, PolicyChain},
};
use crate::{Datapath, Mode, Program, RuleOwner, RulePurpose, TrafficSide, case::MatchedRule};

const DEFAULT_POLICY: &str = "KUBE-NWPLCY-DEFAULT";

pub fn recognise(state: &NodeState) -> Option<Datapath> {
    let mode = if super::devices_named(state, "kube-bridge").next().is_some() {
        super::mode_of(super::devices_named(state, "tun-")).unwrap_or(Mode::Routed)
    } else {
        super::table_of(state, RuleOwner::KubeRouter).map(|_| Mode::PolicyOnly)?
    };
    Some(Datapath { program: Program::KubeRouter, mode: Some(mode) })
}

pub fn denial<'a>(matched: &MatchedRule<'a>) -> Option<Denial<'a>> {
    let pod_chain = matched.candidate.chains.iter().rfind(|chain| chain.name.starts_with("KUBE-POD-FW-"))?;
    let (jump, later) = matched.candidate.since_entering(pod_chain)?;
    let to = matched.fields.tuple().dst.address;
    let is_ingress = jump.exact(&Field::dst(to.is_ipv6())) == Some(&octets(to));
    let policies = later.iter().filter_map(|&(jump, chain)| {
        Some(PolicyChain { name: jump.comment.as_deref()?.strip_prefix("run through nw policy ")?.to_owned(), chain })
    });
    let side = if is_ingress { TrafficSide::Ingress } else { TrafficSide::Egress };
    Some(Denial { side, policies: policies.collect() })
}

/// Every pod's chain calls a policy or the default chain for each side, and the default chain allows everything.
pub fn gap_before<'a>(matched: &MatchedRule<'a>) -> Option<Gap<'a>> {
    let pod_chain = matched.candidate.chains.last().filter(|_| matched.candidate.rejects())?;
    denial(matched).filter(|denial| denial.policies.is_empty())?;
    let default = matched.candidate.table.chain(DEFAULT_POLICY)?;
    let (_, later) = matched.candidate.since_entering(pod_chain)?;
    let (chain, purpose) = match later.iter().rfind(|(_, chain)| chain.name.starts_with("KUBE-NWPLCY-")) {
        Some((_, chain)) if chain.name == DEFAULT_POLICY => (default, RulePurpose::DefaultPolicyAllows),
        Some((_, chain)) if !chain.name.ends_with("-COMMON") => return None,
        _ => (*pod_chain, RulePurpose::DefaultPolicyJump),
    };
    Some(Gap { owner: RuleOwner::KubeRouter, chain: &chain.name, purpose, rule: FirewallRule::default() })
}

/// It routes straight to each node on the same link, and lists the nodes in a set.
pub fn knows_node_on_link(state: &NodeState) -> bool {
    let tables = super::node_rules(state).into_iter().flat_map(|ruleset| &ruleset.tables);
    let members = tables.filter_map(|table| table.set("kube-router-node-ips")).flat_map(|set| &set.elements);
    let mut others = members.filter_map(|member| address_from(&member.key)).filter(|&node| !state.node.owns(node));
    others.any(|node| state.node.addresses.iter().any(|held| held.address.contains(&node)))
}
