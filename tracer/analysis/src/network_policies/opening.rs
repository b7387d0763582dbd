//! The smallest new policy that allows a denied connection.

use podpath_model::{
    ApiPolicy, Labels, NAMESPACE_NAME_LABEL, ObjectName, PolicyPeer, PolicyPort, PolicyRule, PolicyRules, PortNumbers,
    Selector,
};

use super::{NamedPod, NamedPolicy, Question};
use crate::{Opening, PeerKind, TrafficSide, datapaths::cilium};

/// Of each end's part of the policy's name.
const MAX_NAME_BYTES: usize = 30;

impl Question<'_> {
    pub(super) fn opening(&self, selecting: &[NamedPolicy]) -> Opening {
        let pods = self.own_selector(selecting);
        if pods.0.is_empty() {
            return Opening::NeedsLabel(self.own.name.clone());
        }
        let peer = match self.peer {
            Some(peer) if peer.pod.identity.is_empty() => return Opening::NeedsLabel(peer.name.clone()),
            Some(peer) => self.peer_selector(peer),
            None if self.peer_kind() == PeerKind::Node && cilium::recognise(self.state).is_some() => {
                return Opening::NeedsCiliumEntity;
            }
            None => PolicyPeer::IpBlock { cidr: self.peer_address.into(), except: Vec::new() },
        };
        let number = self.connection.server.port;
        let port =
            PolicyPort { protocol: Some(self.connection.protocol), numbers: PortNumbers::Range(number..=number) };
        let rule = PolicyRule { peers: vec![peer], ports: vec![port] };
        let is_ingress = self.side == TrafficSide::Ingress;
        let mut rules = PolicyRules::default();
        if is_ingress { &mut rules.ingress } else { &mut rules.egress }.push(rule);
        let policy = ApiPolicy { pods, limits_ingress: is_ingress, limits_egress: !is_ingress, rules: Some(rules) };
        Opening::Policy(ObjectName::new(self.own.name.namespace.clone(), self.policy_name()), policy.into())
    }

    /// A policy cuts off every pod that it is the first to select. So this one selects only pods that another does.
    fn own_selector(&self, selecting: &[NamedPolicy]) -> Selector {
        let mut selector = Selector::of(&self.own.pod.identity);
        let narrowest =
            selecting.iter().map(|(_, policy)| &policy.pods.0).max_by_key(|requirements| requirements.len());
        for requirement in narrowest.into_iter().flatten() {
            // The identity has the very value of that key, which says more.
            if !self.own.pod.identity.contains_key(&requirement.key) {
                selector.0.push(requirement.clone());
            }
        }
        selector
    }

    fn peer_selector(&self, peer: NamedPod) -> PolicyPeer {
        let by_name = Labels::from([(NAMESPACE_NAME_LABEL.to_owned(), peer.name.namespace.to_string())]);
        let is_elsewhere = peer.name.namespace != self.own.name.namespace;
        PolicyPeer::Pods {
            namespaces: is_elsewhere.then(|| Selector::of(&by_name)),
            pods: Selector::of(&peer.pod.identity),
        }
    }

    /// "redis-from-cart-tcp-6379", or "cart-to-redis-tcp-6379".
    fn policy_name(&self) -> String {
        let peer = match self.peer {
            Some(peer) if peer.name.namespace == self.own.name.namespace => workload_name(peer),
            Some(peer) => format!("{}-{}", name_part(&peer.name.namespace), workload_name(peer)),
            None => name_part(&self.peer_address.to_string()),
        };
        let word = if self.side == TrafficSide::Ingress { "from" } else { "to" };
        let (protocol, port) = (self.connection.protocol, self.connection.server.port);
        format!("{}-{word}-{peer}-{protocol}-{port}", workload_name(self.own)).to_ascii_lowercase()
    }
}

fn workload_name(NamedPod { name, pod }: NamedPod) -> String {
    let by_label = pod.identity.iter().find(|(key, _)| key.ends_with("app") || key.ends_with("name"));
    name_part(by_label.map_or(&name.name, |(_, value)| value))
}

/// The name of an object has only letters, digits and inner hyphens.
fn name_part(text: &str) -> String {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut part = words.collect::<Vec<_>>().join("-");
    part.truncate(MAX_NAME_BYTES);
    if part.is_empty() { "pod".to_owned() } else { part }
}
