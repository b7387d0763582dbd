//! What `why` does, and what its own sockets see.

use std::{io, net::IpAddr, time::Duration};

use super::{Endpoint, NetnsId, Protocol, Time};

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
    /// What the socket of the latest attempt reports.
    Outcome(SocketOutcome),
    /// The attempts so far were queries for this name.
    Lookup {
        name: String,
        server: Endpoint,
        result: Lookup,
    },
    /// The latest attempt was for this Service, which only DNS knows.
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
