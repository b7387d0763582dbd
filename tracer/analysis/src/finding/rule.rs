//! A firewall rule that a finding names.

use std::{
    hash::{Hash, Hasher},
    net::IpAddr,
};

use podpath_model::{Condition, FirewallBackend, FirewallRule, NamedSet, Protocol, TableFamily, Tuple};
use serde::{Serialize, Serializer, ser::SerializeMap};

use super::Device;
use crate::firewall::CandidateRule;

/// An anonymous set with more elements is shown by its name.
const MAX_ELEMENTS_SHOWN: usize = 8;

/// A rule or a chain's policy, with all that is needed to print it once the ruleset has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedRule {
    pub backend: FirewallBackend,
    pub family: TableFamily,
    pub table: String,
    /// From the base chain to the one that holds the rule.
    pub chains: Vec<String>,
    /// The rule and its position in the chain, from 1. `None` for the base chain's policy.
    pub rule: Option<(usize, FirewallRule)>,
    /// The rule's own, or that of the map element that led to it.
    pub comment: Option<String>,
    /// `None` if no program that podpath knows manages it.
    pub owner: Option<RuleOwner>,
    /// The small sets that nft writes inside the rule, in braces.
    pub inline_sets: Vec<NamedSet>,
}

/// A program that manages firewall rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RuleOwner {
    KubeProxy,
    Calico,
    KubeRouter,
    Flannel,
    AwsCni,
    Cilium,
    Firewalld,
    Ufw,
    Docker,
    /// Another program that enforces NetworkPolicies, such as Azure's or Weave's.
    PolicyAgent,
}

impl RuleOwner {
    /// Whether it is a part of Kubernetes' network, and not of the host's own firewall.
    pub fn is_clusters(self) -> bool {
        !matches!(self, Self::Firewalld | Self::Ufw | Self::Docker)
    }
}

/// What one of Calico's own rules has caught.
#[derive(Clone, Debug)]
pub enum CalicoGuard {
    /// A tunnel's packet from an address that is no Calico node's.
    UnknownHost {
        source: IpAddr,
    },
    /// A pod's device that Felix has made no chains for.
    UnknownInterface {
        device: Device,
        pod: Option<String>,
    },
    SpoofedSource {
        source: IpAddr,
        device: Device,
    },
    /// The source is the pod's own, so the anti-spoofing rule fails for want of the pod's route.
    NoRouteBack {
        source: IpAddr,
        device: Device,
    },
    TunnelFromPod,
    /// No policy selects the pod, and its namespace's profile, which allows everything, did not act.
    NoProfile,
}

/// How close a network policy came to deciding otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PolicyMatch {
    /// A rule of the policy would allow the packet if the set had this address.
    NotInSet { policy: String, set: String, address: IpAddr },
    /// A rule of the policy allows these two ends, on other ports. Those are not listed if a set has them.
    OtherPorts { policy: String, allowed: Vec<std::ops::RangeInclusive<u16>>, denied: u16 },
    /// The Deny rule matched because the set has this address.
    InSet { set: String, address: IpAddr },
}

/// What a packet lacks because a rule keeps it from conntrack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UntrackedLoses {
    Dnat,
    Snat,
    /// The request's NAT is not undone for the reply.
    WayBack,
    /// The rule that accepts packets by their connection's state.
    Acceptance,
}

/// One direction of the connections from one client to one server's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traffic {
    pub protocol: Protocol,
    pub from: IpAddr,
    pub to: IpAddr,
    /// The server's, which in a reply is the source port.
    pub port: Option<u16>,
    pub is_reply: bool,
}

impl Traffic {
    pub(crate) fn of(tuple: Tuple, is_reply: bool) -> Self {
        let Tuple { protocol, src, dst } = tuple;
        let port = if is_reply { src.port } else { dst.port };
        Self { protocol, from: src.address, to: dst.address, port: protocol.has_ports().then_some(port), is_reply }
    }
}

impl NamedRule {
    pub fn chain(&self) -> &str {
        self.chains.last().map_or("", String::as_str)
    }

    pub fn position(&self) -> Option<usize> {
        self.rule.as_ref().map(|(position, _)| *position)
    }
}

impl From<&CandidateRule<'_>> for NamedRule {
    fn from(candidate: &CandidateRule) -> Self {
        let rule = candidate.rule.map(|(_, rule)| rule);
        let is_used = |name: &str| {
            let mut conditions = rule.iter().flat_map(|rule| &rule.conditions);
            conditions.any(|condition| matches!(condition, Condition::InSet { set, .. } if set == name))
        };
        let is_inline = |set: &NamedSet| {
            set.name.starts_with("__") && !set.has_intervals && set.elements.len() <= MAX_ELEMENTS_SHOWN
        };
        let sets = candidate.table.sets.iter().filter(|set| is_inline(set) && is_used(&set.name));
        let element_comment = candidate.element.and_then(|element| element.comment.clone());
        Self {
            backend: candidate.table.backend,
            family: candidate.table.family,
            table: candidate.table.name.clone(),
            chains: candidate.chains.iter().map(|chain| chain.name.clone()).collect(),
            rule: candidate.rule.map(|(index, rule)| (index + 1, rule.clone())),
            comment: element_comment.or_else(|| rule?.comment.clone()),
            owner: candidate.owner(),
            inline_sets: sets.map(|set| NamedSet::clone(set)).collect(),
        }
    }
}

impl Hash for NamedRule {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.table, self.chain(), self.position()).hash(hasher);
    }
}

impl Serialize for NamedRule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("backend", &self.backend.to_string())?;
        map.serialize_entry("family", self.family.name())?;
        map.serialize_entry("table", &self.table)?;
        map.serialize_entry("chain", self.chain())?;
        map.serialize_entry("position", &self.position())?;
        map.serialize_entry("handle", &self.rule.as_ref().and_then(|(_, rule)| rule.handle))?;
        map.serialize_entry("comment", &self.comment)?;
        map.serialize_entry("owner", &self.owner)?;
        map.end()
    }
}
