//! The sockets of the pod or node that a request reached.

use podpath_model::{Endpoint, Listener, Protocol};

use super::Case;
use crate::{
    Verdict,
    flow::{DropKind, End},
};

pub struct Listeners<'a> {
    all: &'a [Listener],
    protocol: Protocol,
    to: Endpoint,
    /// The failure's, if a missing socket is to blame.
    pub verdict: Verdict,
}

impl<'a> Listeners<'a> {
    /// `None` if the request did not get that far, or the sockets could not be read.
    pub fn reached_by(case: &Case<'a>) -> Option<Self> {
        let protocol = case.flow.tuple.protocol;
        let has_arrived = case.drop_kind() == Some(DropKind::NoSocket) || case.failure.path.end == End::Arrived;
        // A tunnel's outer packet is for another socket than the request inside it.
        if !case.is_request() || !has_arrived || protocol == Protocol::Icmp || case.last().packet.tunnel.is_some() {
            return None;
        }
        let verdict = if case.failure.answer.is_some() { Verdict::Refused } else { Verdict::Dropped };
        Some(Self { all: case.snapshot()?.listeners.value()?, protocol, to: case.flow.destination(), verdict })
    }

    /// Those of the request's protocol.
    pub fn all(&self) -> impl Iterator<Item = &'a Listener> {
        self.all.iter().filter(|listener| listener.protocol == self.protocol)
    }

    pub fn on_port(&self) -> impl Iterator<Item = &'a Listener> {
        self.all().filter(|listener| listener.endpoint.port == self.to.port)
    }

    pub fn taking(&self) -> Option<&'a Listener> {
        self.all().find(|listener| takes(listener, self.to))
    }
}

/// An IPv6 wildcard takes IPv4 too, unless it was told not to.
pub fn takes(listener: &Listener, to: Endpoint) -> bool {
    let Endpoint { address: bound, port } = listener.endpoint;
    port == to.port && (bound == to.address || bound.is_unspecified() && (to.address.is_ipv4() || bound.is_ipv6()))
}
