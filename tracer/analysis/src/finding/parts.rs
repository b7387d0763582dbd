//! The small types that culprits and advice are made of.

use std::net::IpAddr;

pub use podpath_model::Mesh;
use podpath_model::TableId;
use serde::Serialize;

use super::as_text;

/// An `ip rule` with at most one selector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct RoutingRule {
    #[serde(flatten)]
    pub selector: Option<RuleSelector>,
    #[serde(skip)]
    pub family: AddressFamily,
    #[serde(serialize_with = "as_text")]
    pub table: TableId,
    pub priority: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleSelector {
    From(IpAddr),
    To(IpAddr),
    /// These bits of the mark are set.
    Fwmark(u32),
}

/// What a missing firewall rule is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RulePurpose {
    /// It marks the packets that must leave by the primary ENI.
    PrimaryEniMark,
    /// It keeps that mark, or SNAT, off the packets that stay in the VPC.
    VpcExemption,
    /// It hands packets to one of the CNI's or kube-proxy's chains.
    Jump,
    /// It hands the packets of a pod's device to that pod's chain.
    PodDispatch,
    /// The three steps by which Calico allows a pod's traffic when no policy selects the pod.
    ProfileJump,
    ProfileAllows,
    ReturnIfAllowed,
    /// The two steps by which kube-router does the same.
    DefaultPolicyJump,
    DefaultPolicyAllows,
    /// It accepts what Calico's policies have allowed.
    AcceptAllowed,
    AcceptEstablished,
    AcceptServiceTraffic,
    AcceptTunnel,
}

/// Why a source has to be translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum SnatPurpose {
    /// The outside has no route to a pod.
    Outbound,
    /// A Service has picked its caller.
    Hairpin,
    /// A backend on another node would answer an outside client directly, from an address that the client does not expect.
    NodePort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum TrafficPolicyField {
    #[serde(rename = "internalTrafficPolicy")]
    Internal,
    #[serde(rename = "externalTrafficPolicy")]
    External,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AddressFamily {
    Ipv4,
    Ipv6,
}

impl AddressFamily {
    /// The address that only a default route leads to.
    pub fn anywhere(self) -> IpAddr {
        if self == Self::Ipv4 { [0; 4].into() } else { [0_u8; 16].into() }
    }

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }
}

/// What a branch ENI needs on the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BranchPart {
    Link,
    Rule,
    Route,
}

/// How a server has failed a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ApplicationProblem {
    Hangs,
    Slow,
    Resets,
    Closes,
    ErrorStatus,
    OtherProtocol,
    DeclinesTls,
    WantsClientCertificate,
    CertificateOutOfDate,
    CertificateForOthers,
}
