//! A connection that the plugin has had made from beyond the nodes, while they were traced.

use std::{fmt, net::IpAddr};

use super::{Endpoint, ObjectName, SocketOutcome};

/// What the API server is asked to GET. No application is likely to do anything for it.
pub const PROBE_PATH: &str = "/podpath-probe";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InboundClient {
    ApiServer,
    /// The machine that the plugin runs on.
    Here,
}

/// As `why` takes it for a POD.
impl fmt::Display for InboundClient {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::ApiServer { "from:apiserver" } else { "from:here" })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InboundAttempt {
    pub client: InboundClient,
    /// The client's addresses, as far as they are known. NAT on the way can hide them.
    pub from: Vec<IpAddr>,
    pub local_port: Option<u16>,
    /// What the user asked for, and the Service or pod that has it.
    pub asked: Endpoint,
    pub name: Option<ObjectName>,
    /// The API server dials a Service's backend, and not its address.
    pub dialled: Endpoint,
    /// A load balancer passes the connection on to this port of a node, or straight to one of these backends.
    pub node_port: Option<u16>,
    pub backends: Vec<Endpoint>,
    pub outcome: SocketOutcome,
    /// That of the response to the API server's request.
    pub status: Option<u16>,
    pub webhook: Option<WebhookCheck>,
}

/// A server's certificate, checked as the API server does when it calls a webhook.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WebhookCheck {
    /// The name of the ValidatingWebhookConfiguration or MutatingWebhookConfiguration.
    pub configuration: String,
    pub flaw: Option<CertificateFlaw>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CertificateFlaw {
    Expired,
    NotYetValid,
    /// It lacks `SERVICE.NAMESPACE.svc`.
    WrongName,
    UnknownIssuer,
    /// Its issuer is in the `caBundle`, and is not valid now.
    IssuerExpired,
    /// The `caBundle` is empty, or holds no certificate.
    NoCaBundle,
    /// The server does not speak TLS.
    NoTls,
}
