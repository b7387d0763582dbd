//! What the NetworkPolicies say of a connection.

use ipnet::IpNet;
use podpath_model::{ApiPolicy, Kind, ObjectName, PolicyPeer, PolicyPort, Protocol};

use super::TrafficSide;

/// The client's egress or the server's ingress, evaluated against the policies in the API.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyCheck {
    pub side: TrafficSide,
    pub pod: ObjectName,
    /// The other end: its pod or node, or else its address.
    pub peer: String,
    pub peer_kind: PeerKind,
    pub protocol: Protocol,
    /// The server's, after any Service has been translated.
    pub port: u16,
    pub selected_by: Vec<String>,
    pub verdict: PolicyVerdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerKind {
    Pod,
    /// A node, or a pod on its host network. CNIs differ in how they treat those.
    Node,
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PolicyVerdict {
    /// No policy selects the pod for this side, so everything is allowed.
    NotSelected,
    /// A pod's own node can always reach it.
    FromOwnNode,
    Allowed {
        policy: String,
        /// Only an `ipBlock` matches the peer. Some CNIs match no pod or node that way.
        is_by_ip_block: bool,
    },
    Denied {
        nearest: Option<NearMiss>,
        opening: Opening,
    },
    /// This policy may allow it. To tell, podpath would have to list objects of that kind.
    Unknown {
        policy: String,
        unlisted: Kind,
    },
}

/// The rule that comes closest to allowing the connection.
#[derive(Clone, Debug, PartialEq)]
pub struct NearMiss {
    pub policy: String,
    pub mismatch: Mismatch,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mismatch {
    /// It matches the peer, on these ports. A named one has its number in the server's pod, if it has one there.
    Ports(Vec<(PolicyPort, Option<u16>)>),
    /// It matches the port, and this selector matches the peer's labels but not its namespace.
    Namespace(PolicyPeer),
    /// It matches the port, and its `ipBlock` excepts this range.
    Excepted(IpNet),
    /// It matches the port, for these peers.
    Peers(Vec<PolicyPeer>),
}

/// The least that would allow a connection.
#[derive(Clone, Debug, PartialEq)]
pub enum Opening {
    Policy(ObjectName, Box<ApiPolicy>),
    /// Without a label, a policy could select this pod only with all the others of its namespace.
    NeedsLabel(ObjectName),
    /// Cilium matches a node by its identity, for which a NetworkPolicy has no selector.
    NeedsCiliumEntity,
}

impl PolicyCheck {
    pub fn is_denied(&self) -> bool {
        matches!(self.verdict, PolicyVerdict::Denied { .. })
    }

    pub fn is_allowed(&self) -> bool {
        !self.is_denied() && !matches!(self.verdict, PolicyVerdict::Unknown { .. })
    }

    /// Whether an `ipBlock` is all that allows a pod or a node.
    pub fn needs_ip_block_in_cluster(&self) -> bool {
        self.peer_kind != PeerKind::Other && matches!(self.verdict, PolicyVerdict::Allowed { is_by_ip_block: true, .. })
    }
}
