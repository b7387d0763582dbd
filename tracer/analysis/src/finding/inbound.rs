//! What a finding says of traffic from beyond the nodes.

use ipnet::IpNet;
use podpath_model::{CertificateFlaw, InboundClient};
use serde::{Serialize, Serializer};

#[derive(Clone, Debug)]
pub enum InboundNote {
    /// The status of the response to the API server's request, if one came.
    RequestSent(Option<u16>),
    HandshakeOnly,
    /// The server's certificate passes the checks of this webhook configuration.
    CertificateFits(String),
    /// The node saw a connection open, and the client has no answer.
    ClientHasNoAnswer(InboundClient),
    AnsweredBeforeNodes,
    /// That many connections of other clients did arrive there.
    OthersArrive(usize),
    /// This many of the backends that the API server dialled do not answer it.
    BackendsFail {
        failed: usize,
        tried: usize,
    },
    OutsideTakesOtherRules(OutsideRules),
}

/// What clients outside the cluster meet, and its own pods and nodes do not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OutsideRules {
    /// `externalTrafficPolicy: Local`.
    Local {
        has_endpoint_here: bool,
    },
    /// Empty if only the node's rules show that there are some.
    SourceRanges(Vec<IpNet>),
    Firewall,
}

#[derive(Clone, Debug)]
pub enum InboundTask {
    /// Allow what the finding's culprit names. A load balancer passes connections on to `node_port`.
    OpenWayIn {
        client: Option<InboundClient>,
        node_port: Option<u16>,
    },
    MendCertificate,
    CheckServerAndWayBack,
    TestFromOutside,
}

pub(crate) fn flaw_id<S: Serializer>(flaw: &CertificateFlaw, serializer: S) -> Result<S::Ok, S::Error> {
    let id = match flaw {
        CertificateFlaw::Expired => "expired",
        CertificateFlaw::NotYetValid => "not-yet-valid",
        CertificateFlaw::WrongName => "wrong-name",
        CertificateFlaw::UnknownIssuer => "unknown-issuer",
        CertificateFlaw::IssuerExpired => "issuer-expired",
        CertificateFlaw::NoCaBundle => "no-ca-bundle",
        CertificateFlaw::NoTls => "no-tls",
    };
    id.serialize(serializer)
}
