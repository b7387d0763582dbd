//! kube-router. Each pod that a policy selects has one chain for both sides of its traffic. That calls a chain for each
//! policy, which marks what it allows, and rejects the rest.

use podpath_model::{Field, NodeState, octets};

use super::policy::{Denial, PolicyChain};
use crate::{Datapath, Mode, Program, RuleOwner, TrafficSide, case::MatchedRule};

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
