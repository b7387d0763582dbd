//! Network policies: the chains in which Calico and kube-router enforce them, and what the API says of them.

use podpath_model::{Kind, Object, Protocol};

use crate::{
    Culprit, Diagnosis, Fact, PolicySelection, Task, TrafficSide,
    case::{Case, MatchedRule},
    names::host_name,
};

/// The pod whose policy chain holds the rule, and the side of its traffic that the chain is for.
pub fn enforced_by(case: &Case, rule: &MatchedRule) -> Option<Culprit> {
    let tuple = case.last().packet.tuple;
    let side = rule.candidate.chains.iter().rev().find_map(|chain| match &chain.name {
        name if name.contains("cali-tw-") => Some(TrafficSide::Ingress),
        name if name.contains("cali-fw-") => Some(TrafficSide::Egress),
        name if name.starts_with("KUBE-POD-FW-") => Some(kube_router_side(case, rule)),
        _ => None,
    })?;
    let address = if side == TrafficSide::Ingress { tuple.dst.address } else { tuple.src.address };
    let policies = rule.candidate.comments_passed.iter().filter_map(|comment| policy_name(comment));
    Some(Culprit::NetworkPolicy {
        pod: host_name(case.state, address),
        side,
        policies: policies.map(str::to_owned).collect(),
    })
}

/// kube-router has one chain for both sides of a pod, and names the pod in the rule's comment.
fn kube_router_side(case: &Case, rule: &MatchedRule) -> TrafficSide {
    let tuple = case.last().packet.tuple;
    let comment = rule.named().comment.unwrap_or_default();
    let destination = case.state.pod_at(tuple.dst.address).and_then(|pod| pod.name.as_ref());
    let names_destination =
        destination.is_some_and(|pod| comment.split([' ', ':', '/']).any(|word| *word == *pod.name));
    let is_from_elsewhere = case.state.pod_at(tuple.src.address).is_none();
    if names_destination || is_from_elsewhere { TrafficSide::Ingress } else { TrafficSide::Egress }
}

/// Calico comments a policy's first rule with `KIND NAME ingress` or `egress`, and kube-router the jump to it.
fn policy_name(comment: &str) -> Option<&str> {
    let (start, last) = comment.rsplit_once(' ')?;
    match last {
        _ if start == "run through nw policy" => Some(last),
        "ingress" | "egress" => start.rsplit(' ').next(),
        _ => None,
    }
}

/// Adds the NetworkPolicies that select the request's client for egress, or its server for ingress.
pub fn with_selecting(case: &Case, sides: &[TrafficSide], mut diagnosis: Diagnosis) -> Diagnosis {
    if !case.is_request() || case.flow.tuple.protocol == Protocol::Icmp {
        return diagnosis;
    }
    for selection in sides.iter().filter_map(|&side| selecting(case, side)) {
        diagnosis =
            diagnosis.quick_fix(Task::AllowInOneOf(selection.clone())).inferred(Fact::SelectedByPolicies(selection));
    }
    diagnosis
}

fn selecting(case: &Case, side: TrafficSide) -> Option<PolicySelection> {
    let api = &case.state.api_cache;
    let end = if side == TrafficSide::Ingress { case.flow.destination() } else { case.flow.tuple.src };
    let pod = api.holder(Kind::Pod, end.address)?;
    let labels = &api.pod(pod)?.labels;
    let mut policies = Vec::new();
    for (name, object) in api.all(Kind::NetworkPolicy, Some(&pod.namespace)) {
        let Object::NetworkPolicy(policy) = object else { continue };
        let limits_side = if side == TrafficSide::Ingress { policy.limits_ingress } else { policy.limits_egress };
        if limits_side && policy.pods.matches(labels) {
            policies.push(name.name.to_string());
        }
    }
    (!policies.is_empty()).then(|| PolicySelection { pod: pod.clone(), side, policies })
}
