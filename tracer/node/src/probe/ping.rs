//! Echo requests, over a raw socket. Most pods allow nobody the other kind.

use std::{
    cell::Cell,
    io,
    net::{IpAddr, SocketAddr},
};

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type};
use nix::{libc, setsockopt_impl, sockopt_impl, sys::socket::setsockopt};
use rustix::net::sockopt;
use socket2::SockRef;
use tokio::net::UdpSocket;

use super::sockets;

const ECHO_HEADER_LENGTH: u32 = 8;
const ECHO_REQUEST_V6: u8 = 128;
const ECHO_REPLY_V4: u8 = 0;
const ECHO_REPLY_V6: u8 = 129;

const MIN_IPV6_MTU: usize = 1280;

sockopt_impl!(Ipv6Mtu, SetOnly, libc::IPPROTO_IPV6, libc::IPV6_MTU, usize);

pub struct Pinger {
    socket: UdpSocket,
    target: IpAddr,
    /// It stands in for a port in the trace.
    pub id: u16,
    last_seq: Cell<u16>,
}

impl Pinger {
    /// That of `ping` over IPv4, from the IP header on.
    pub const USUAL_SIZE: u32 = 84;

    pub fn new(target: IpAddr) -> io::Result<Self> {
        // No busy server has a port that high.
        let id = sockets::random_id() | 0xc000;
        let socket = sockets::icmp(target)?;
        // A ping that is too large would teach the pod a path MTU, and so hide the fault that it is to show.
        if target.is_ipv4() {
            sockopt::set_ip_mtu_discover(&socket, sockopt::Ipv4PathMtuDiscovery::DONT)?;
        } else {
            setsockopt(&socket, Ipv6Mtu, &MIN_IPV6_MTU)?;
        }
        Ok(Self { socket: sockets::for_datagrams(socket)?, target, id, last_seq: Cell::new(0) })
    }

    /// Fails if there is no route.
    pub fn connect(&self) -> io::Result<()> {
        SockRef::from(&self.socket).connect(&SocketAddr::new(self.target, 0).into())
    }

    pub async fn send(&self, size: u32) -> io::Result<()> {
        self.last_seq.update(|last| last + 1);
        let ip_header_length = if self.target.is_ipv4() { 20 } else { 40 };
        let payload = vec![0; (size - ip_header_length - ECHO_HEADER_LENGTH) as usize];
        let echo = Icmpv4Type::EchoRequest(IcmpEchoHeader { id: self.id, seq: self.last_seq.get() });
        let mut request = [&Icmpv4Header::with_checksum(echo, &payload).to_bytes()[..], &payload].concat();
        // Over IPv6 the header has the same form, and the kernel puts the checksum in.
        if self.target.is_ipv6() {
            request[0] = ECHO_REQUEST_V6;
        }
        self.socket.send(&request).await.map(drop)
    }

    /// Waits for the reply to the last request.
    pub async fn reply(&self) -> io::Result<()> {
        let kind = if self.target.is_ipv4() { ECHO_REPLY_V4 } else { ECHO_REPLY_V6 };
        let echoed = [self.id.to_be_bytes(), self.last_seq.get().to_be_bytes()].concat();
        let mut packet = [0; 128];
        loop {
            let length = self.socket.recv(&mut packet).await?;
            let message = sockets::icmp_message(self.target, &packet[..length]).unwrap_or_default();
            if message.first() == Some(&kind) && message.get(4..8) == Some(&echoed) {
                return Ok(());
            }
        }
    }

    pub async fn ping(&self, size: u32) -> io::Result<()> {
        self.send(size).await?;
        self.reply().await
    }
}
