//! The connection that `why` makes, as its own socket saw it.

use std::io;

use super::{Endpoint, NetnsId, Protocol};

#[derive(Clone, Debug)]
pub struct Attempt {
    /// What to call the pod or node that it starts from.
    pub source: String,
    pub netns: NetnsId,
    pub protocol: Protocol,
    pub local_port: u16,
    pub target: Endpoint,
    pub outcome: SocketOutcome,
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
    pub kind: io::ErrorKind,
    /// As the application would have printed it.
    pub message: String,
}

impl From<io::Error> for SocketError {
    fn from(error: io::Error) -> Self {
        let text = error.to_string();
        Self { kind: error.kind(), message: text.split(" (os error").next().unwrap_or(&text).to_owned() }
    }
}
