//! A connection that `why` makes, from inside the pod's network namespace.

use std::{
    io::{self, Read},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use podpath_model::{Endpoint, Protocol, SocketOutcome};
use socket2::{Domain, Socket, Type};

use crate::kernel::NetnsHandle;

const MAX_REPLY_LENGTH: usize = 4096;

pub struct Connection {
    socket: Socket,
    protocol: Protocol,
    target: Endpoint,
    /// 0 while the socket has none.
    pub local_port: u16,
    /// The datagram that came back.
    pub reply: Vec<u8>,
    outcome: SocketOutcome,
}

impl Connection {
    /// Takes a port and sends nothing yet, so that the kernel's filter can be set first.
    pub fn prepare(netns: &NetnsHandle, protocol: Protocol, target: Endpoint) -> io::Result<Self> {
        let kind = if protocol == Protocol::Udp { Type::DGRAM } else { Type::STREAM };
        let socket = netns.enter(|| Socket::new(Domain::for_address(target.into()), kind.nonblocking(), None))?;
        let any: IpAddr =
            if target.address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        match socket.bind(&SocketAddr::new(any, 0).into()) {
            // No port is wholly free, but `connect` can still share one with connections to other targets.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => bound?,
        }
        let local_port = port_of(&socket);
        Ok(Self { socket, protocol, target, local_port, reply: Vec::new(), outcome: SocketOutcome::Waiting })
    }

    /// Over TCP, only the handshake is sent.
    pub fn send(&mut self, datagram: &[u8]) {
        let sent = self.socket.connect(&SocketAddr::from(self.target).into()).and_then(|()| match self.protocol {
            Protocol::Udp => self.socket.send(datagram),
            _ => Ok(0),
        });
        if let Some(code) =
            sent.err().and_then(|error| error.raw_os_error()).filter(|&code| code != nix::libc::EINPROGRESS)
        {
            self.outcome = SocketOutcome::NotSent(io::Error::from_raw_os_error(code).into());
        } else if self.local_port == 0 {
            self.local_port = port_of(&self.socket);
        }
    }

    pub fn outcome(&mut self) -> &SocketOutcome {
        if self.outcome == SocketOutcome::Waiting {
            let answered = match self.protocol {
                Protocol::Udp => {
                    let mut datagram = [0; MAX_REPLY_LENGTH];
                    self.socket
                        .read(&mut datagram)
                        .map(|length| self.reply = datagram[..length].to_vec())
                        .map(|()| true)
                }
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

fn port_of(socket: &Socket) -> u16 {
    socket.local_addr().ok().and_then(|local| local.as_socket()).map_or(0, |local| local.port())
}
