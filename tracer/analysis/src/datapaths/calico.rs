//! Calico: the rules by which it protects a node, apart from network policy.

use podpath_model::{Condition, Field};

use crate::{
    CalicoGuard, RuleOwner,
    case::{Case, MatchedRule},
};

/// What the rule guards against, if it is one of those.
pub fn guard(case: &Case, matched: &MatchedRule) -> Option<CalicoGuard> {
    let (_, rule) = matched.candidate.rule.filter(|_| matched.candidate.owner() == Some(RuleOwner::Calico))?;
    let comment = rule.comment.as_deref().unwrap_or_default();
    let (state, last) = (case.state, case.last());
    let (source, _) = last.packet.wire_ends();
    if comment.ends_with("from non-allowed hosts") || comment.ends_with("from non-Calico hosts") {
        return Some(CalicoGuard::UnknownHost { source });
    }
    if comment.ends_with("originating in workloads") {
        return Some(CalicoGuard::TunnelFromPod);
    }
    let is_for_pod =
        matched.candidate.chains.iter().any(|chain| chain.name.contains("cali-tw-") || chain.name.contains("cali-fw-"));
    if is_for_pod && comment.ends_with("no profiles matched") {
        return Some(CalicoGuard::NoProfile);
    }
    let device = |index| crate::Device::of(state, state.node.id, index);
    if comment.ends_with("Unknown interface") {
        let is_to_pod = matched.candidate.chains.iter().any(|chain| chain.name.contains("cali-to-wl-"));
        let index = if is_to_pod { last.routed_to } else { last.ingress }?;
        let pod = state.pod_behind(index).map(|pod| pod.label());
        return Some(CalicoGuard::UnknownInterface { device: device(index), pod });
    }
    if !rule.conditions.iter().any(tests_reverse_path) {
        return None;
    }
    let index = last.ingress?;
    if state.pod_behind(index).is_some_and(|pod| pod.addresses.contains(&source)) {
        Some(CalicoGuard::NoRouteBack { source, device: device(index) })
    } else {
        Some(CalicoGuard::SpoofedSource { source, device: device(index) })
    }
}

fn tests_reverse_path(condition: &Condition) -> bool {
    match condition {
        Condition::Unknown(name) | Condition::Compare { field: Field::Other(name), .. } => {
            name == "rpfilter" || name == "fib"
        }
        _ => false,
    }
}
