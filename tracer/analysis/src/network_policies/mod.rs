//! Evaluates the API's NetworkPolicies for one side of a connection, as Kubernetes defines them.

mod matching;
mod nearest;
mod opening;

use std::net::IpAddr;

use podpath_model::{ApiPod, ApiPolicy, Endpoint, Kind, NodeState, ObjectName, PolicyRule, Protocol};

use self::matching::Match;
use crate::{PeerKind, PolicyCheck, PolicyVerdict, TrafficSide, names::host_name};

/// A connection as policies see it, which is after a Service has been translated.
#[derive(Clone, Copy)]
pub struct Connection {
    pub protocol: Protocol,
    pub client: IpAddr,
    pub server: Endpoint,
}

#[derive(Clone, Copy)]
struct NamedPod<'a> {
    name: &'a ObjectName,
    pod: &'a ApiPod,
}

/// One side of a connection, with the pod whose policies decide.
struct Question<'a> {
    state: &'a NodeState,
    connection: Connection,
    side: TrafficSide,
    own: NamedPod<'a>,
    peer_address: IpAddr,
    peer: Option<NamedPod<'a>>,
}

type NamedPolicy<'a> = (&'a ObjectName, &'a ApiPolicy);

/// `None` if that end is no pod that the API knows, or its policies are not known. Kubernetes defines no verdict for
/// ICMP, for a pod that calls itself, or for a pod on the host network.
pub fn check(state: &NodeState, connection: Connection, side: TrafficSide) -> Option<PolicyCheck> {
    let Connection { protocol, client, server } = connection;
    if !protocol.has_ports() || client == server.address {
        return None;
    }
    let (own_address, peer_address) = match side {
        TrafficSide::Ingress => (server.address, client),
        TrafficSide::Egress => (client, server.address),
    };
    let own = pod_at(state, own_address)?;
    if !state.api_cache.is_listed(Kind::NetworkPolicy, &own.name.namespace) {
        return None;
    }
    let question = Question { state, connection, side, own, peer_address, peer: pod_at(state, peer_address) };
    let policies = selecting(state, own.name, side);
    Some(PolicyCheck {
        side,
        pod: own.name.clone(),
        peer: host_name(state, peer_address),
        peer_kind: question.peer_kind(),
        protocol,
        port: server.port,
        selected_by: policies.iter().map(|(name, _)| name.name.to_string()).collect(),
        verdict: question.verdict(&policies)?,
    })
}

/// The policies that limit this side of the pod's traffic.
pub fn selecting<'a>(state: &'a NodeState, pod: &'a ObjectName, side: TrafficSide) -> Vec<NamedPolicy<'a>> {
    let Some(ApiPod { labels, .. }) = state.api_cache.pod(pod) else { return Vec::new() };
    let limits_side = |policy: &ApiPolicy| match side {
        TrafficSide::Ingress => policy.limits_ingress,
        TrafficSide::Egress => policy.limits_egress,
    };
    let policies = state.api_cache.policies(Some(&pod.namespace));
    policies.filter(|(_, policy)| limits_side(policy) && policy.pods.matches(labels)).collect()
}

fn pod_at(state: &NodeState, address: IpAddr) -> Option<NamedPod<'_>> {
    let name = state.api_cache.holder(Kind::Pod, address)?;
    Some(NamedPod { name, pod: state.api_cache.pod(name)? })
}

impl Question<'_> {
    /// Policies only ever allow, so one rule of one policy is enough.
    fn verdict(&self, policies: &[NamedPolicy]) -> Option<PolicyVerdict> {
        if policies.is_empty() {
            return Some(PolicyVerdict::NotSelected);
        }
        if self.side == TrafficSide::Ingress && self.is_peer_own_node() {
            return Some(PolicyVerdict::FromOwnNode);
        }
        let mut rules: Vec<(&str, &PolicyRule)> = Vec::new();
        for (name, policy) in policies {
            let known = policy.rules.as_ref()?;
            let of_side = if self.side == TrafficSide::Ingress { &known.ingress } else { &known.egress };
            rules.extend(of_side.iter().map(|rule| (&*name.name, rule)));
        }
        let matches = rules.iter().map(|&(policy, rule)| (policy, self.match_rule(rule)));
        // Of equally good matches, the last is taken. So this goes backwards.
        Some(match matches.rev().max_by_key(|&(_, found)| found) {
            Some((policy, found @ (Match::Yes | Match::ByIpBlock))) => {
                PolicyVerdict::Allowed { policy: policy.to_owned(), is_by_ip_block: found == Match::ByIpBlock }
            }
            Some((policy, Match::Unknown(unlisted))) => PolicyVerdict::Unknown { policy: policy.to_owned(), unlisted },
            Some((_, Match::No)) | None => {
                PolicyVerdict::Denied { nearest: self.nearest_miss(&rules), opening: self.opening(policies) }
            }
        })
    }

    fn peer_kind(&self) -> PeerKind {
        let address = self.peer_address;
        if self.peer.is_some() {
            PeerKind::Pod
        } else if self.state.node.owns(address) || self.state.api_cache.holder(Kind::Node, address).is_some() {
            PeerKind::Node
        } else {
            PeerKind::Other
        }
    }

    fn is_peer_own_node(&self) -> bool {
        let node = match self.state.api_cache.holder(Kind::Node, self.peer_address) {
            Some(node) => &*node.name,
            // The API does not list the addresses of a node's bridges and tunnels.
            None if self.state.node.owns(self.peer_address) => &self.state.name,
            None => return false,
        };
        self.own.pod.node.as_deref() == Some(node)
    }

    fn server(&self) -> Option<NamedPod<'_>> {
        if self.side == TrafficSide::Ingress { Some(self.own) } else { self.peer }
    }
}

#[cfg(test)]
mod tests;
