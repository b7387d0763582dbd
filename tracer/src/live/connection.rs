//! The one connection that `why` makes, from inside the pod's network namespace.

use std::{
    io,
    mem::MaybeUninit,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use bytes::BufMut;
use socket2::{Domain, Socket, Type};

use crate::{
    node::NetnsHandle,
    trace::{Endpoint, Protocol, SocketOutcome},
};

const DNS_PORT: u16 = 53;

pub struct Connection {
    socket: Socket,
    protocol: Protocol,
    target: Endpoint,
    pub local_port: u16,
    outcome: SocketOutcome,
}

impl Connection {
    /// Takes a port and sends nothing yet, so that the probes can be aimed first.
    pub fn prepare(netns: &NetnsHandle, protocol: Protocol, target: Endpoint) -> io::Result<Self> {
        let kind = if protocol == Protocol::Udp { Type::DGRAM } else { Type::STREAM };
        let socket = netns.enter(|| Socket::new(Domain::for_address(target.into()), kind.nonblocking(), None))?;
        let any: IpAddr =
            if target.address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        socket.bind(&SocketAddr::new(any, 0).into())?;
        let local_port = socket.local_addr()?.as_socket().map_or(0, |local| local.port());
        Ok(Self { socket, protocol, target, local_port, outcome: SocketOutcome::Waiting })
    }

    pub fn send(&mut self) {
        let sent = self.socket.connect(&SocketAddr::from(self.target).into()).and_then(|()| match self.protocol {
            Protocol::Udp if self.target.port == DNS_PORT => self.socket.send(&dns_query(self.local_port)),
            // An empty datagram is the one least likely to mean anything to the listener.
            Protocol::Udp => self.socket.send(&[]),
            _ => Ok(0),
        });
        if let Some(code) =
            sent.err().and_then(|error| error.raw_os_error()).filter(|&code| code != nix::libc::EINPROGRESS)
        {
            self.outcome = SocketOutcome::NotSent(io::Error::from_raw_os_error(code).into());
        }
    }

    pub fn outcome(&mut self) -> &SocketOutcome {
        if self.outcome == SocketOutcome::Waiting {
            let answered = match self.protocol {
                Protocol::Udp => self.socket.recv(&mut [MaybeUninit::uninit()]).map(|_| true),
                _ => match self.socket.take_error() {
                    Ok(Some(error)) | Err(error) => Err(error),
                    Ok(None) => Ok(self.socket.peer_addr().is_ok()),
                },
            };
            match answered {
                Ok(true) => self.outcome = SocketOutcome::Answered,
                // A server that accepts and hangs up at once has still been reached.
                Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe) => {
                    self.outcome = SocketOutcome::Answered;
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    self.outcome = SocketOutcome::Failed(error.into())
                }
                _ => {}
            }
        }
        &self.outcome
    }
}

/// Asks for the API Service's address. Any reply shows that the server was reached, whatever the cluster's domain.
fn dns_query(id: u16) -> Vec<u8> {
    const RECURSION_DESIRED: u16 = 0x0100;
    const TYPE_A: u16 = 1;
    const CLASS_INTERNET: u16 = 1;
    let mut query = Vec::new();
    [id, RECURSION_DESIRED, 1, 0, 0, 0].into_iter().for_each(|word| query.put_u16(word));
    for label in "kubernetes.default.svc.cluster.local.".split('.') {
        query.put_u8(label.len() as u8);
        query.put_slice(label.as_bytes());
    }
    query.put_u16(TYPE_A);
    query.put_u16(CLASS_INTERNET);
    query
}
