//! What only the API knows: why a Service has no endpoints, whether the node's rules agree with it, and which policies
//! select a pod.

use std::{net::IpAddr, time::Duration};

use podpath_model::{ApiCache, ApiEndpoint, ApiPod, Kind, Object, ObjectName, Protocol};

use super::{general, link, netfilter, service, traffic_control, tunnel};
use crate::{
    Cause,
    case::Case,
    finding::Explanation,
    flow::Direction,
    words::{backend_label, counted, shell_word},
};

const SELECTOR_MATCHES_NOTHING: Cause = Cause("selector-matches-nothing");
pub const ENDPOINTS_NOT_READY: Cause = Cause("endpoints-not-ready");
const STALE_SERVICE_RULES: Cause = Cause("stale-service-rules");

/// kube-proxy may take this long to follow a change.
const RULES_LAG: Duration = Duration::from_secs(10);
const MAX_LISTED: usize = 3;

/// Sharpens what the node alone has found.
pub fn refine(case: &Case, own: Explanation) -> Explanation {
    let sharper = case.flow.parties.service.as_ref().and_then(|service| match own.cause {
        service::NO_ENDPOINTS => without_endpoints(case, service, &own),
        _ => gone_backend(case, service, &own),
    });
    with_policies(case, sharper.unwrap_or(own))
}

fn listed(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(MAX_LISTED + 1).map(|rest| format!("{} more", rest + 1));
    items.take(MAX_LISTED).chain(more).collect::<Vec<_>>().join(", ")
}

/// Keeps the verdict, and what was seen on the node.
fn instead(own: &Explanation, cause: Cause, summary: String) -> Explanation {
    Explanation { evidence: own.evidence.clone(), ..Explanation::new(own.verdict, cause, summary) }
        .inferred(own.summary.clone())
}

fn without_endpoints(case: &Case, service: &ObjectName, own: &Explanation) -> Option<Explanation> {
    let (api_cache, node, namespace) = (&case.state.api_cache, &case.state.name, shell_word(&service.namespace));
    let endpoints = api_cache.endpoints(service)?;
    let is_family = |endpoint: &&&ApiEndpoint| {
        endpoint.is_ready && endpoint.address.is_ipv4() == case.flow.tuple.dst.address.is_ipv4()
    };
    let ready: Vec<_> = endpoints.iter().filter(is_family).collect();
    if !ready.is_empty() {
        // Under IPVS, a traffic policy of Local looks the same.
        let is_ipvs = case.state.is_ipvs_address(case.flow.tuple.dst.address);
        let summary = format!(
            "{node}'s rules reject {service} as having no endpoints, but its EndpointSlices have {} ready: {}.",
            ready.len(),
            listed(ready.iter().map(|endpoint| endpoint.address.to_string()))
        );
        return stale_rules(case, service, own, summary)
            .filter(|_| !is_ipvs || ready.iter().any(|endpoint| endpoint.node.as_ref() == Some(node)));
    }
    let Object::Service(found) =
        api_cache.get(Kind::Service, service).filter(|_| api_cache.is_listed(Kind::Pod, &service.namespace))?
    else {
        return None;
    };
    let selector = found.selector.as_ref()?;
    let pods: Vec<_> =
        api_cache.pods(Some(&service.namespace)).filter(|(_, pod)| selector.matches(&pod.labels)).collect();
    let rejected = format!("{node} rejects connections to {service} because it has no ready endpoints");
    if pods.is_empty() {
        let summary =
            format!("{rejected}: its selector {selector} matches no pod in the namespace {}.", service.namespace);
        return Some(
            instead(own, SELECTOR_MATCHES_NOTHING, summary)
                .now("Correct the selector or the pods' labels, or scale the workload up.")
                .now(format!("kubectl get pods -n {namespace} --show-labels")),
        );
    }
    let state = |(name, pod): &(&ObjectName, &ApiPod)| {
        format!("{} ({})", name.name, pod.waiting.as_deref().unwrap_or("its readiness probe fails"))
    };
    let summary = format!(
        "{rejected}: its selector matches {}, and none is ready. They are {}.",
        counted(pods.len() as u32, "pod"),
        listed(pods.iter().map(state))
    );
    let (first, _) = pods[0];
    let next = own.fix.now.iter().filter(|advice| advice.starts_with("podpath why")).cloned();
    let mut explanation = instead(own, ENDPOINTS_NOT_READY, summary)
        .now(format!("kubectl describe pod -n {namespace} {}", shell_word(&first.name)));
    explanation.fix.now.extend(next);
    if explanation.fix.now.len() == 1 {
        explanation = explanation.now(format!("kubectl podpath why {}", shell_word(&first.to_string())));
    }
    pods.iter().all(|(_, pod)| !pod.is_ready).then_some(explanation)
}

/// A new connection was sent to an address that the Service no longer has.
fn gone_backend(case: &Case, service: &ObjectName, own: &Explanation) -> Option<Explanation> {
    const SYMPTOMS: [Cause; 7] = [
        general::NO_REPLY,
        general::RESET,
        general::ICMP_ERROR,
        general::KERNEL_DROP,
        tunnel::PEER_NO_REPLY,
        tunnel::TUNNEL_NO_REPLY,
        link::NEIGHBOUR_SILENT,
    ];
    let is_new = case.last().packet.segment().is_some_and(|segment| segment.opens());
    let backend = case.flow.backend.filter(|_| SYMPTOMS.contains(&own.cause) && is_new)?;
    let endpoints = case
        .state
        .api_cache
        .endpoints(service)
        .filter(|endpoints| endpoints.iter().all(|endpoint| endpoint.address != backend.address))?;
    let has = if endpoints.is_empty() {
        "none".to_owned()
    } else {
        listed(endpoints.iter().map(|endpoint| endpoint.address.to_string()))
    };
    let summary = format!(
        "{}'s rules sent the SYN for {service} to {}, where it failed. That is not among the Service's endpoints: its EndpointSlices have {has}.",
        case.state.name,
        backend_label(case.flow),
    );
    stale_rules(case, service, own, summary)
}

fn stale_rules(case: &Case, service: &ObjectName, own: &Explanation, summary: String) -> Option<Explanation> {
    let is_catching_up = case
        .state
        .api_cache
        .endpoints_changed(service)
        .is_some_and(|time| case.flow.first_seen.since(time) < RULES_LAG);
    (!is_catching_up).then(|| {
        instead(own, STALE_SERVICE_RULES, summary + " kube-proxy is out of step with the API.").now(format!(
            "Restart kube-proxy on {}, and read its log for failed syncs or a lost connection to the API.",
            case.state.name
        ))
    })
}

fn with_policies(case: &Case, mut explanation: Explanation) -> Explanation {
    let is_policy = [netfilter::NETWORK_POLICY, traffic_control::TC_PROGRAM_DROP].contains(&explanation.cause);
    let may_be_policy =
        [general::NO_REPLY, tunnel::PEER_NO_REPLY, tunnel::TUNNEL_NO_REPLY].contains(&explanation.cause);
    if case.failure.direction != Direction::Request
        || case.flow.tuple.protocol == Protocol::Icmp
        || !(is_policy || may_be_policy)
    {
        return explanation;
    }
    // A packet that has left its node has passed its pod's egress policies.
    let ends = [(case.flow.tuple.src.address, false), (case.flow.destination().address, true)];
    for (address, is_ingress) in ends.into_iter().filter(|&(_, is_ingress)| is_ingress || is_policy) {
        if let Some((pod, policies)) = policies(&case.state.api_cache, address, is_ingress) {
            let text = format!(
                "{pod} is selected for {} by the NetworkPolicies {policies}",
                if is_ingress { "ingress" } else { "egress" }
            );
            explanation = explanation.now(format!("{text}; one of them must allow this.")).inferred(text);
        }
    }
    explanation
}

fn policies(api_cache: &ApiCache, address: IpAddr, is_ingress: bool) -> Option<(&ObjectName, String)> {
    let name = api_cache.holder(Kind::Pod, address)?;
    let labels = &api_cache.pod(name)?.labels;
    let selecting = api_cache.all(Kind::NetworkPolicy, Some(&name.namespace)).filter(|(_, object)| {
        matches!(object, Object::NetworkPolicy(policy) if policy.pods.matches(labels) && if is_ingress { policy.limits_ingress } else { policy.limits_egress })
    });
    let names: Vec<_> = selecting.map(|(policy, _)| policy.name.to_string()).collect();
    (!names.is_empty()).then(|| (name, listed(names.into_iter())))
}
