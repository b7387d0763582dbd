//! What the NetworkPolicies say of a connection, and how to allow it.

use std::ops::RangeInclusive;

use podpath_analysis::{
    Finding, Mesh, Mismatch, NearMiss, Note, Opening, PeerKind, PolicyCheck, PolicyVerdict, Program, TrafficSide,
};
use podpath_model::{Kind, PolicyPeer, PolicyPort, PortNumbers, Selector};

use super::{AdviceLine, cni_agent, listed, manifest, side};

/// A line for each side. There are none if no policy selects either end.
pub fn policy_checks(finding: &Finding) -> Vec<String> {
    if finding.policy_checks.iter().all(|check| check.selected_by.is_empty()) {
        return Vec::new();
    }
    let line = |check: &PolicyCheck| {
        let is_in_summary = finding.notes.iter().any(
            |note| matches!(note, Note::PoliciesDeny(told) | Note::PoliciesMayDeny(told) if told.side == check.side),
        );
        let verdict = if is_in_summary { "denied".to_owned() } else { policy_verdict(check) };
        format!("{} of {}: {verdict}", side(check.side), check.pod)
    };
    finding.policy_checks.iter().map(line).collect()
}

pub fn policy_verdict(check: &PolicyCheck) -> String {
    match &check.verdict {
        PolicyVerdict::NotSelected => "allowed, since no policy selects it".to_owned(),
        PolicyVerdict::FromOwnNode => "allowed, since it comes from the pod's own node".to_owned(),
        PolicyVerdict::Allowed { policy, .. } => format!("allowed by {policy}"),
        PolicyVerdict::Denied { .. } => format!("denied; {}", denial(check)),
        PolicyVerdict::Unknown { policy, unlisted } => {
            let objects = if *unlisted == Kind::Namespace { "namespaces" } else { "the pods of every namespace" };
            format!("unknown; {policy} may allow it, and podpath has not listed {objects}")
        }
    }
}

/// Why the policies deny it, without a full stop.
pub(super) fn denial(check: &PolicyCheck) -> String {
    let PolicyCheck { peer, protocol, port, .. } = check;
    let (asked, towards) = (format!("{protocol} {port}"), towards(check));
    let PolicyVerdict::Denied { nearest: Some(NearMiss { policy, mismatch }), .. } = &check.verdict else {
        return format!("no rule of {} allows {asked} {towards} {peer}", listed(check.selected_by.iter()));
    };
    match mismatch {
        Mismatch::Ports(ports) => {
            let allowed = listed(ports.iter().map(|(port, number)| policy_port(port, *number)));
            format!("{policy} matches {peer}, but only on {allowed}, not on {asked}")
        }
        Mismatch::Namespace(selected) => {
            format!("{policy} allows {asked} {towards} {}, and {peer} is in another namespace", policy_peer(selected))
        }
        Mismatch::Excepted(range) => {
            format!("{policy} allows {asked}, but its ipBlock excepts {range}, which has {peer}")
        }
        Mismatch::Peers(peers) => {
            let has_selector = peers.iter().any(|peer| matches!(peer, PolicyPeer::Pods { .. }));
            let is_host = check.peer_kind == PeerKind::Node && has_selector;
            let host =
                if is_host { format!(", and no selector matches the host network of {peer}") } else { String::new() };
            format!("{policy} allows {asked}, but only {towards} {}{host}", listed(peers.iter().map(policy_peer)))
        }
    }
}

fn towards(check: &PolicyCheck) -> &'static str {
    if check.side == TrafficSide::Ingress { "from" } else { "to" }
}

/// `number` is what a name stands for in the server's pod.
fn policy_port(port: &PolicyPort, number: Option<u16>) -> String {
    let protocol = manifest::protocol(port.protocol);
    match (&port.numbers, number) {
        (PortNumbers::All, _) => protocol,
        (PortNumbers::Range(range), _) => format!("{protocol} {}", port_range(range)),
        (PortNumbers::Named(name), Some(number)) => format!("{protocol} {number} (`{name}`)"),
        (PortNumbers::Named(name), None) => {
            format!("a {protocol} port named `{name}` that the server does not declare")
        }
    }
}

pub(super) fn port_range(range: &RangeInclusive<u16>) -> String {
    if range.start() == range.end() { range.start().to_string() } else { format!("{}-{}", range.start(), range.end()) }
}

fn policy_peer(peer: &PolicyPeer) -> String {
    let those = |noun: &str, selector: &Selector| {
        if selector.0.is_empty() { format!("all {noun}") } else { format!("{noun} with {selector}") }
    };
    match peer {
        PolicyPeer::IpBlock { cidr, .. } => cidr.to_string(),
        PolicyPeer::Pods { namespaces: None, pods } => format!("{} in its own namespace", those("pods", pods)),
        PolicyPeer::Pods { namespaces: Some(namespaces), pods } => {
            format!("{} in {}", those("pods", pods), those("namespaces", namespaces))
        }
    }
}

pub(super) fn denies(check: &PolicyCheck) -> String {
    match &check.verdict {
        PolicyVerdict::Denied { nearest: Some(_), .. } => format!("The NetworkPolicy {}.", denial(check)),
        _ => format!("For {} of {}, {}.", side(check.side), check.pod, denial(check)),
    }
}

pub(super) fn may_deny(check: &PolicyCheck) -> String {
    format!("If the CNI enforces NetworkPolicies, those of {} deny it: {}.", check.pod, denial(check))
}

pub(super) fn not_enforced(check: &PolicyCheck) -> String {
    format!(
        "The NetworkPolicies of {} deny this {}, so the CNI does not enforce them, or another kind of policy allows it.",
        check.pod,
        side(check.side)
    )
}

pub(super) fn only_ip_block_allows(check: &PolicyCheck) -> String {
    format!(
        "The NetworkPolicies allow it, but match {} only by an ipBlock, which Cilium and some other CNIs apply to no pod or node.",
        check.peer
    )
}

pub(super) fn mesh_port(mesh: Mesh, port: u16) -> String {
    let mesh = if mesh == Mesh::Linkerd { "Linkerd" } else { "Istio" };
    format!("{mesh}'s proxies dial port {port} in place of the application's, so a policy has to allow {port} too.")
}

pub(super) fn find_other_policy(engine: Option<Program>, node: &str) -> String {
    let kinds = match engine {
        Some(Program::Calico) => "a GlobalNetworkPolicy or NetworkPolicy of Calico's own",
        Some(Program::Cilium) => "a CiliumNetworkPolicy or CiliumClusterwideNetworkPolicy",
        _ => "an AdminNetworkPolicy, or a policy of the CNI's own kind",
    };
    format!(
        "Look for {kinds} that selects either end. If there is none, the rules may be out of date: read the log of {} on {node}, and restart it.",
        cni_agent(engine)
    )
}

/// `kubectl create` refuses a name that is taken, where `apply` would replace that policy.
pub(super) fn allow(check: &PolicyCheck) -> Vec<AdviceLine> {
    let PolicyVerdict::Denied { opening, .. } = &check.verdict else { return Vec::new() };
    let policies = listed(check.selected_by.iter());
    let start = format!("{} is selected for {} by {policies}. If this should pass,", check.pod, side(check.side));
    let (rest, yaml) = match opening {
        Opening::Policy(name, policy) => {
            ("give `kubectl create -f -` this policy:".to_owned(), Some(manifest::network_policy(name, policy)))
        }
        Opening::NeedsLabel(pod) => {
            (format!("give {pod} a label such as `app`, by which a policy can select it."), None)
        }
        Opening::NeedsCiliumEntity => {
            let field = format!("{}Entities", towards(check));
            (
                format!(
                    "allow it in a CiliumNetworkPolicy, with `host`, `remote-node` or `kube-apiserver` in `{field}`."
                ),
                None,
            )
        }
    };
    let mut lines = vec![AdviceLine::Sentence(format!("{start} {rest}"))];
    lines.extend(yaml.map(AdviceLine::Manifest));
    lines
}

#[cfg(test)]
mod tests {
    use podpath_model::{Labels, ObjectName, Protocol};

    use super::*;

    fn denied(peer_kind: PeerKind, mismatch: Mismatch) -> String {
        let nearest = Some(NearMiss { policy: "to-redis".to_owned(), mismatch });
        denial(&PolicyCheck {
            side: TrafficSide::Ingress,
            pod: ObjectName::new("shop", "redis"),
            peer: if peer_kind == PeerKind::Node { "n2" } else { "blog/cart" }.to_owned(),
            peer_kind,
            protocol: Protocol::Tcp,
            port: 6379,
            selected_by: Vec::new(),
            verdict: PolicyVerdict::Denied { nearest, opening: Opening::NeedsCiliumEntity },
        })
    }

    #[test]
    fn each_near_miss_says_what_differs() {
        let carts =
            PolicyPeer::Pods { namespaces: None, pods: Selector::of(&Labels::from([("app".into(), "cart".into())])) };
        let by_name = PolicyPort { protocol: Some(Protocol::Tcp), numbers: PortNumbers::Named("redis".into()) };
        let texts = [
            denied(PeerKind::Pod, Mismatch::Ports(vec![(by_name.clone(), Some(6380))])),
            denied(PeerKind::Pod, Mismatch::Ports(vec![(by_name, None)])),
            denied(PeerKind::Pod, Mismatch::Namespace(carts.clone())),
            denied(PeerKind::Pod, Mismatch::Excepted("10.0.0.0/8".parse().unwrap())),
            denied(PeerKind::Node, Mismatch::Peers(vec![carts])),
        ];
        insta::assert_snapshot!(texts.join("\n"), @r"
        to-redis matches blog/cart, but only on TCP 6380 (`redis`), not on TCP 6379
        to-redis matches blog/cart, but only on a TCP port named `redis` that the server does not declare, not on TCP 6379
        to-redis allows TCP 6379 from pods with app=cart in its own namespace, and blog/cart is in another namespace
        to-redis allows TCP 6379, but its ipBlock excepts 10.0.0.0/8, which has blog/cart
        to-redis allows TCP 6379, but only from pods with app=cart in its own namespace, and no selector matches the host network of n2
        ");
    }
}
