//! kube-proxy: how its rules and IPVS turn a Service's traffic away.

use podpath_model::{ApiEndpoint, ApiPod, Kind, Object, ObjectName, Pod, Selector, VirtualService};

use crate::{
    Address, Culprit, Diagnosis, Effect, Fact, NextCheck, Note, Verdict,
    case::{Case, MatchedRule, NodeCase},
    causes,
    flow::DropKind,
};

const MAX_PODS_TO_CHECK: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lacks {
    Endpoints,
    LocalEndpoints,
}

/// What the Service lacks, if this is a rule of kube-proxy's that says so.
pub fn lack(rule: &MatchedRule) -> Option<Lacks> {
    let candidate = &rule.candidate;
    let named = rule.named();
    let comment = named.comment.as_deref().unwrap_or_default();
    // In nftables mode, such Services are the elements of a verdict map, each with the Service's name as its comment.
    let is_in_map =
        candidate.table.name == "kube-proxy" && candidate.element.is_some_and(|element| element.comment.is_some());
    if comment.ends_with("has no local endpoints") || is_in_map && !candidate.rejects() {
        Some(Lacks::LocalEndpoints)
    } else if comment.ends_with("has no endpoints") || is_in_map {
        Some(Lacks::Endpoints)
    } else {
        None
    }
}

/// The IPVS virtual service that a request was for, if the node dropped it.
pub fn virtual_service<'a>(case: &Case<'a>) -> Option<&'a VirtualService> {
    if case.drop_kind().is_none() || !case.is_request() || case.netns() != case.state.node.id {
        return None;
    }
    let tuple = case.last().packet.tuple;
    case.node_snapshot()?.virtual_service(tuple.protocol, tuple.dst)
}

/// The node turned the packet away because it has no endpoint for the Service. The API may know why.
pub fn without_endpoints(case: &Case) -> Option<Diagnosis> {
    let rejected = Effect::Rejected { place: case.place() };
    if let Some(service) = virtual_service(case)
        && case.drop_kind() == Some(DropKind::Netfilter)
        && service.backends.is_empty()
    {
        let address = Address::of(service.endpoint, service.protocol);
        let culprit = Culprit::IpvsService { protocol: service.protocol, address };
        return Some(Diagnosis::from_state(case.verdict(), culprit).so(rejected).note(Note::IpvsMayBeLocal));
    }
    let rule = case.firewall().rule().filter(|rule| lack(rule) == Some(Lacks::Endpoints))?;
    let diagnosis = rule.blame(case, Culprit::Service { service: case.flow.asked_for() });
    Some(diagnosis.so(rejected).note(rule.note()).note(case.error_reply()))
}

/// The same rejection, blamed on what the API shows to be behind it.
pub fn blame_instead(rejection: Diagnosis, culprit: Culprit) -> Diagnosis {
    Diagnosis { culprit, notes: Vec::new(), ..rejection }
}

/// A Service loses its endpoints when its pods are cut off, and those may be on this node.
pub fn point_to_cut_off_pods(case: &Case, mut diagnosis: Diagnosis) -> Diagnosis {
    let (Some(node), Some(service)) = (NodeCase::of(case.state), &case.flow.parties.service) else { return diagnosis };
    let is_in_namespace = |pod: &&Pod| pod.name.as_ref().is_some_and(|name| name.namespace == service.namespace);
    let has_fault = |pod: &&Pod| causes::of_pod(node, pod).any(|(_, fault)| fault.verdict != Verdict::Unknown);
    for pod in case.state.pods.iter().filter(is_in_namespace).filter(has_fault).take(MAX_PODS_TO_CHECK) {
        diagnosis =
            diagnosis.quick_fix(NextCheck::Why { pod: pod.label() }).inferred(Fact::PodHasOwnFault(pod.label()));
    }
    diagnosis
}

/// The pods that the Service's selector matches. `None` unless the API has listed both them and the Service, and the
/// Service has no ready endpoint of the flow's address family.
pub fn selected_pods<'a>(case: &Case<'a>) -> Option<(&'a Selector, SelectedPods<'a>)> {
    let (api, service) = (&case.state.api_cache, case.flow.parties.service.as_ref()?);
    if !ready_endpoints(case)?.is_empty() || !api.is_listed(Kind::Pod, &service.namespace) {
        return None;
    }
    let Object::Service(found) = api.get(Kind::Service, service)? else { return None };
    let selector = found.selector.as_ref()?;
    Some((selector, api.pods(Some(&service.namespace)).filter(|(_, pod)| selector.matches(&pod.labels)).collect()))
}

type SelectedPods<'a> = Vec<(&'a ObjectName, &'a ApiPod)>;

/// Those of the flow's address family. `None` if the API has not listed them.
pub fn ready_endpoints<'a>(case: &Case<'a>) -> Option<Vec<&'a ApiEndpoint>> {
    let mut endpoints = case.state.api_cache.endpoints(case.flow.parties.service.as_ref()?)?;
    endpoints
        .retain(|endpoint| endpoint.is_ready && endpoint.address.is_ipv4() == case.flow.tuple.dst.address.is_ipv4());
    Some(endpoints)
}
