//! Whether a rule, or one of its peers or ports, matches a connection.

use podpath_model::{
    Kind, Labels, NAMESPACE_NAME_LABEL, Object, ObjectName, PolicyPeer, PolicyPort, PolicyRule, PortNumbers, Selector,
};

use super::Question;
use crate::PeerKind;

/// The worst comes first, so `max` is "or" and `min` is "and".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    No,
    /// It depends on an object of this kind that podpath has not listed.
    Unknown(Kind),
    ByIpBlock,
    Yes,
}

impl From<bool> for Match {
    fn from(matches: bool) -> Self {
        if matches { Self::Yes } else { Self::No }
    }
}

impl Question<'_> {
    pub(super) fn match_rule(&self, rule: &PolicyRule) -> Match {
        self.match_peers(rule).min(self.match_ports(rule))
    }

    pub(super) fn match_peers(&self, rule: &PolicyRule) -> Match {
        rule.peers.iter().map(|peer| self.match_peer(peer)).max().unwrap_or(Match::Yes)
    }

    pub(super) fn match_ports(&self, rule: &PolicyRule) -> Match {
        rule.ports.iter().map(|port| self.match_port(port)).max().unwrap_or(Match::Yes)
    }

    pub(super) fn match_peer(&self, peer: &PolicyPeer) -> Match {
        let (namespaces, pods) = match peer {
            PolicyPeer::Pods { namespaces, pods } => (namespaces, pods),
            PolicyPeer::IpBlock { cidr, except } => {
                let is_excepted = except.iter().any(|range| range.contains(&self.peer_address));
                return if cidr.contains(&self.peer_address) && !is_excepted { Match::ByIpBlock } else { Match::No };
            }
        };
        let own_namespace = &*self.own.name.namespace;
        let Some(found) = self.peer else {
            return self.match_unseen_pod(if namespaces.is_some() { None } else { Some(own_namespace) });
        };
        let in_namespace = match namespaces {
            Some(selector) => self.match_namespace(selector, &found.name.namespace),
            None => (*found.name.namespace == *own_namespace).into(),
        };
        in_namespace.min(pods.matches(&found.pod.labels).into())
    }

    /// The peer is no pod that podpath knows. It may still be one, unless that namespace or all of them were listed.
    fn match_unseen_pod(&self, namespace: Option<&str>) -> Match {
        let is_listed = self.state.api_cache.is_listed(Kind::Pod, namespace.unwrap_or_default());
        if is_listed || self.peer_kind() == PeerKind::Node { Match::No } else { Match::Unknown(Kind::Pod) }
    }

    fn match_namespace(&self, selector: &Selector, namespace: &str) -> Match {
        let mut labels = Labels::from([(NAMESPACE_NAME_LABEL.to_owned(), namespace.to_owned())]);
        if let Some(Object::Namespace(own)) = self.state.api_cache.get(Kind::Namespace, &ObjectName::new("", namespace))
        {
            labels.extend(own.clone());
            return selector.matches(&labels).into();
        }
        let each = selector.0.iter().map(|requirement| match &*requirement.key {
            NAMESPACE_NAME_LABEL => requirement.holds_for(&labels).into(),
            _ => Match::Unknown(Kind::Namespace),
        });
        each.min().unwrap_or(Match::Yes)
    }

    fn match_port(&self, port: &PolicyPort) -> Match {
        let number = self.connection.server.port;
        match &port.numbers {
            _ if port.protocol != Some(self.connection.protocol) => Match::No,
            PortNumbers::All => Match::Yes,
            PortNumbers::Range(range) => range.contains(&number).into(),
            PortNumbers::Named(_) if self.server().is_none() => self.match_unseen_pod(None),
            PortNumbers::Named(_) => self.numbers_by_name(port).any(|named| named == number).into(),
        }
    }

    /// What a named port stands for in the server's pod. Two containers can use one name.
    pub(super) fn numbers_by_name(&self, port: &PolicyPort) -> impl Iterator<Item = u16> {
        let declared = self.server().map_or(&[][..], |server| &server.pod.ports);
        let fitting = declared.iter().filter(|declared| {
            port.protocol == Some(declared.protocol)
                && matches!(&port.numbers, PortNumbers::Named(name) if *name == declared.name)
        });
        fitting.map(|declared| declared.number)
    }
}
