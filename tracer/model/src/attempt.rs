//! What `why` does, and what its own sockets see.

use std::{io, net::IpAddr, time::Duration};

use super::{Check, Endpoint, NetnsId, Protocol, Time, Tuple};

#[derive(Clone, Debug)]
pub enum ProbeStep {
    /// The pod cannot send at all. `has_namespace` is false when even its sandbox is gone.
    NoAddress {
        source: String,
        destination: String,
        protocol: Protocol,
        has_namespace: bool,
        /// The latest warning among the pod's Kubernetes events.
        reason: Option<String>,
    },
    Attempt(AttemptStart),
    /// What the attempt's socket reports.
    Outcome(SocketOutcome, AttemptId),
    /// What more was learnt over an attempt's connection.
    Checked(AttemptId, Check),
    /// Only some of the target's backends are tried. It has `listed` of them.
    Sampled {
        target: Endpoint,
        listed: u32,
    },
    /// The attempts so far, other than those to backends, were queries for this name.
    Lookup {
        name: String,
        server: Endpoint,
        result: Lookup,
    },
    /// The target was this Service, which only DNS knows.
    Service {
        label: String,
        protocol: Protocol,
        port: u16,
    },
    /// The attempts were this pod's basic checks, and the faults in the node's state go with them.
    Checkup {
        pod: String,
    },
    /// `doctor`: the faults in the node's state are the answer.
    Examination,
    /// The plugin has had a connection made from beyond the nodes. It can have come to any of them.
    Inbound(std::sync::Arc<super::InboundAttempt>),
    Done,
}

#[derive(Clone, Debug)]
pub enum Lookup {
    Resolved {
        whole_name: String,
        address: IpAddr,
    },
    /// No server got the last query.
    Undelivered,
    /// The server has no address for any of these names.
    NoSuchName(Vec<String>),
    /// The server answered with this error code.
    Error(String),
    /// The name is outside the cluster. The server answers for the cluster's own, and for this one gave this error
    /// code, or nothing.
    UpstreamFails(Option<String>),
    /// A wildcard under a search domain has answered for a name that exists without it.
    Captured {
        whole_name: String,
        address: IpAddr,
        ndots: u32,
    },
}

/// Attempts are numbered from 1. In a recording from when they were made one at a time, each has 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId(pub u32);

/// What makes a pod's rules leave a socket alone that they would redirect to a proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exemption {
    User(u32),
    Group(u32),
    Mark(u32),
}

#[derive(Clone, Debug)]
pub struct AttemptStart {
    /// What to call the pod or node that it starts from.
    pub source: String,
    pub netns: NetnsId,
    pub protocol: Protocol,
    /// 0 if no port was free.
    pub local_port: u16,
    pub target: Endpoint,
    pub started: Time,
    /// How long the user wants to wait for an answer.
    pub timeout: Option<Duration>,
    pub id: AttemptId,
    /// 0 for the first time that the test is made.
    pub round: u16,
    /// The address that was asked for, if this attempt goes straight to what is behind it.
    pub backend_of: Option<Endpoint>,
    /// How it gets past the pod's proxy.
    pub exemption: Option<Exemption>,
}

impl AttemptStart {
    /// The address that was asked for.
    pub fn asked(&self) -> Endpoint {
        self.backend_of.unwrap_or(self.target)
    }

    /// Whether it is made as the application would make it.
    pub fn is_plain(&self) -> bool {
        self.backend_of.is_none() && self.exemption.is_none()
    }
}

/// What the node's state says of a target, before anything is sent to it.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Those that this node could pick, each with its node if the API knows that.
    pub backends: Vec<(Endpoint, Option<String>)>,
    /// The target or one of those, if it is on this node.
    pub server_here: Option<Endpoint>,
    /// The pod's own rules would hand the connection to a proxy.
    pub is_redirected: bool,
    pub exemption: Option<Exemption>,
}

/// What the analysis has made of an attempt, as far as the next steps of `why` depend on it.
#[derive(Clone, Copy, Debug)]
pub struct Judgement {
    pub is_failure: bool,
    /// `None` if no handshake was seen to leave the namespace.
    pub handshake: Option<Handshake>,
    /// The server, and the MTU of the uplink that its replies come in by, less a tunnel's share.
    pub way_in: Option<(IpAddr, u32)>,
    /// The payload of the largest echo of a size test that has come from the server's node.
    pub largest_echo: Option<u32>,
}

/// A TCP connection as the packets of one end have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handshake {
    pub tuple: Tuple,
    /// The sequence numbers of the first byte that each side would send.
    pub seq: u32,
    pub ack: u32,
    /// That of IPv6, which can decide the way.
    pub flow_label: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SocketOutcome {
    Waiting,
    Answered,
    /// The call itself failed.
    NotSent(SocketError),
    Failed(SocketError),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SocketError {
    pub was_refused: bool,
    /// As the application would have printed it.
    pub message: String,
}

impl From<io::Error> for SocketError {
    fn from(error: io::Error) -> Self {
        let text = error.to_string();
        let message = text.split(" (os error").next().unwrap_or(&text).to_owned();
        Self { was_refused: error.kind() == io::ErrorKind::ConnectionRefused, message }
    }
}
