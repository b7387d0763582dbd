//! What podpath keeps of a NetworkPolicy, and of a pod for the sake of one.

use k8s_openapi::{
    api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec},
    apimachinery::pkg::util::intstr::IntOrString,
};
use podpath_model::{ApiPolicy, Labels, PolicyPeer, PolicyPort, PolicyRule, PolicyRules, PortNumbers};

use super::objects::{protocol, selector};

/// The keys, less any prefix, by which charts and operators say what a pod is.
const IDENTITY_KEYS: [&str; 12] = [
    "app",
    "application",
    "cluster",
    "component",
    "instance",
    "k8s-app",
    "name",
    "release",
    "role",
    "run",
    "service",
    "tier",
];
/// A key with one of these in it has another value after the next rollout, or for each replica.
const PASSING_KEYS: [&str; 9] =
    ["chart", "generation", "hash", "index", "job-name", "pod-name", "revision", "uid", "version"];

pub fn reduce(spec: NetworkPolicySpec) -> ApiPolicy {
    // The API server fills these in. Its default is Ingress, with Egress too if there is an egress rule.
    let types = spec.policy_types.unwrap_or_default();
    let has_type = |name: &str| types.iter().any(|listed| listed == name);
    let limits_ingress = types.is_empty() || has_type("Ingress");
    let has_egress_rule = spec.egress.as_ref().is_some_and(|rules| !rules.is_empty());
    let limits_egress = if types.is_empty() { has_egress_rule } else { has_type("Egress") };

    let ingress: Option<_> = spec.ingress.into_iter().flatten().map(|found| rule(found.from, found.ports)).collect();
    let egress: Option<_> = spec.egress.into_iter().flatten().map(|found| rule(found.to, found.ports)).collect();
    ApiPolicy {
        pods: selector(spec.pod_selector.unwrap_or_default()),
        limits_ingress,
        limits_egress,
        rules: ingress.zip(egress).map(|(ingress, egress)| PolicyRules { ingress, egress }),
    }
}

/// `None` if a part of it is not understood. To leave that part out could turn a list into one that matches everything.
fn rule(peers: Option<Vec<NetworkPolicyPeer>>, ports: Option<Vec<NetworkPolicyPort>>) -> Option<PolicyRule> {
    Some(PolicyRule {
        peers: peers.into_iter().flatten().map(peer).collect::<Option<_>>()?,
        ports: ports.into_iter().flatten().map(port).collect::<Option<_>>()?,
    })
}

fn peer(peer: NetworkPolicyPeer) -> Option<PolicyPeer> {
    if let Some(block) = peer.ip_block {
        let except = block.except.iter().flatten().map(|cidr| cidr.parse().ok()).collect::<Option<_>>()?;
        return Some(PolicyPeer::IpBlock { cidr: block.cidr.parse().ok()?, except });
    }
    if peer.namespace_selector.is_none() && peer.pod_selector.is_none() {
        return None;
    }
    Some(PolicyPeer::Pods {
        namespaces: peer.namespace_selector.map(selector),
        pods: selector(peer.pod_selector.unwrap_or_default()),
    })
}

fn port(port: NetworkPolicyPort) -> Option<PolicyPort> {
    let numbers = match port.port {
        None => PortNumbers::All,
        Some(IntOrString::String(name)) => PortNumbers::Named(name),
        Some(IntOrString::Int(first)) => {
            let last = port.end_port.unwrap_or(first);
            PortNumbers::Range(first.try_into().ok()?..=last.try_into().ok()?)
        }
    };
    Some(PolicyPort { protocol: protocol(port.protocol.as_deref()), numbers })
}

/// The labels by which a new policy should select the pod: those with a customary key, or else all that will last.
pub fn identity(labels: &Labels) -> Labels {
    let keeping = |keeps: &dyn Fn(&str) -> bool| {
        let mut kept = labels.clone();
        kept.retain(|key, _| keeps(key.rsplit('/').next().unwrap_or(key)));
        kept
    };
    let customary = keeping(&|key| IDENTITY_KEYS.contains(&key));
    if !customary.is_empty() {
        return customary;
    }
    keeping(&|key| !PASSING_KEYS.iter().any(|word| key.contains(word)))
}

#[cfg(test)]
mod tests {
    use podpath_model::{Protocol, Selector};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn reduced(spec: Value) -> ApiPolicy {
        reduce(from_value(spec).unwrap())
    }

    #[test]
    fn policy_types_default_as_the_api_servers_do() {
        let sides = |spec| {
            let policy = reduced(spec);
            (policy.limits_ingress, policy.limits_egress)
        };
        assert_eq!(sides(json!({})), (true, false));
        assert_eq!(sides(json!({"egress": []})), (true, false));
        assert_eq!(sides(json!({"egress": [{}]})), (true, true));
        assert_eq!(sides(json!({"egress": [{}], "policyTypes": ["Ingress"]})), (true, false));
        assert_eq!(sides(json!({"policyTypes": ["Egress"]})), (false, true));
    }

    #[test]
    fn each_form_of_peer_and_port_is_kept() {
        let from = json!([
            {"podSelector": {}},
            {"namespaceSelector": {}},
            {"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}},
        ]);
        let ports = json!([{"port": 80, "endPort": 90}, {"port": "dns", "protocol": "UDP"}, {"protocol": "SCTP"}]);
        let peers = vec![
            PolicyPeer::Pods { namespaces: None, pods: Selector::default() },
            PolicyPeer::Pods { namespaces: Some(Selector::default()), pods: Selector::default() },
            PolicyPeer::IpBlock { cidr: "10.0.0.0/8".parse().unwrap(), except: vec!["10.1.0.0/16".parse().unwrap()] },
        ];
        let expected = vec![
            PolicyPort { protocol: Some(Protocol::Tcp), numbers: PortNumbers::Range(80..=90) },
            PolicyPort { protocol: Some(Protocol::Udp), numbers: PortNumbers::Named("dns".into()) },
            PolicyPort { protocol: None, numbers: PortNumbers::All },
        ];
        let rules = reduced(json!({"ingress": [{"from": from, "ports": ports}]})).rules.unwrap();
        assert_eq!(rules.ingress, [PolicyRule { peers, ports: expected }]);
    }

    #[test]
    fn a_peer_that_is_not_understood_makes_the_rules_unknown() {
        for peer in [json!({"fromANewerVersion": {}}), json!({"ipBlock": {"cidr": "everything"}})] {
            assert_eq!(reduced(json!({"egress": [{"to": [peer]}]})).rules, None);
        }
    }

    #[test]
    fn a_pods_identity_outlasts_a_rollout() {
        let keys = |labels| identity(&from_value(labels).unwrap()).into_keys().collect::<Vec<_>>();
        let chart = json!({"app.kubernetes.io/name": "redis", "role": "primary", "owner": "x", "helm.sh/chart": "r-1"});
        assert_eq!(keys(chart), ["app.kubernetes.io/name", "role"]);
        assert_eq!(
            keys(json!({"what": "db", "pod-template-hash": "7d9f", "apps.kubernetes.io/pod-index": "0"})),
            ["what"]
        );
    }
}
