//! NetworkPolicies, as the API server gives them.

use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::{Protocol, Selector};

/// The API server gives every namespace this label, with the namespace's name as its value.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApiPolicy {
    pub pods: Selector,
    pub limits_ingress: bool,
    pub limits_egress: bool,
    /// `None` in a recording from before these were kept.
    pub rules: Option<PolicyRules>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PolicyRules {
    pub ingress: Vec<PolicyRule>,
    pub egress: Vec<PolicyRule>,
}

/// It allows the traffic that matches one of its peers and one of its ports. An empty list matches everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PolicyRule {
    pub peers: Vec<PolicyPeer>,
    pub ports: Vec<PolicyPort>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PolicyPeer {
    /// Without `namespaces`, the pods are those of the policy's own namespace.
    Pods {
        namespaces: Option<Selector>,
        pods: Selector,
    },
    IpBlock {
        cidr: IpNet,
        except: Vec<IpNet>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct PolicyPort {
    /// `None` is SCTP, which podpath does not trace.
    pub protocol: Option<Protocol>,
    pub numbers: PortNumbers,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PortNumbers {
    All,
    Range(RangeInclusive<u16>),
    /// The port of this name among the destination pod's containers.
    Named(String),
}

impl ApiPolicy {
    /// Those of both sides.
    pub fn peers(&self) -> impl Iterator<Item = &PolicyPeer> {
        let rules = self.rules.iter().flat_map(|rules| rules.ingress.iter().chain(&rules.egress));
        rules.flat_map(|rule| &rule.peers)
    }
}
