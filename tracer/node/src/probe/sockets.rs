//! Opens the script's sockets. They belong to the network namespace that its thread is in.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use nix::unistd::{setfsgid, setfsuid};
use podpath_model::Exemption;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;

/// A socket that does not block, for talking to `peer`.
pub fn open(peer: IpAddr, kind: Type, protocol: Option<Protocol>, exemption: Option<Exemption>) -> io::Result<Socket> {
    let domain = if peer.is_ipv4() { Domain::IPV4 } else { Domain::IPV6 };
    let new = || Socket::new(domain, kind.nonblocking(), protocol);
    // The firewall takes a socket's owner from the file system ids of the thread that made it.
    match exemption {
        None => new(),
        Some(Exemption::User(id)) => {
            let own = setfsuid(id.into());
            let socket = new();
            setfsuid(own);
            socket
        }
        Some(Exemption::Group(id)) => {
            let own = setfsgid(id.into());
            let socket = new();
            setfsgid(own);
            socket
        }
        Some(Exemption::Mark(mark)) => new().and_then(|socket| socket.set_mark(mark).map(|()| socket)),
    }
}

/// It gets a copy of each ICMP packet that the namespace's firewall lets in.
pub fn icmp(peer: IpAddr) -> io::Result<Socket> {
    open(peer, Type::RAW, Some(if peer.is_ipv4() { Protocol::ICMPV4 } else { Protocol::ICMPV6 }), None)
}

/// The ICMP message in what such a socket has read, which over IPv4 starts with the IP header.
pub fn icmp_message(peer: IpAddr, packet: &[u8]) -> Option<&[u8]> {
    if peer.is_ipv4() { after_ip_header(packet) } else { Some(packet) }
}

pub fn after_ip_header(packet: &[u8]) -> Option<&[u8]> {
    let first = *packet.first()?;
    packet.get(if first >> 4 == 4 { usize::from(first & 0xf) * 4 } else { 40 }..)
}

/// Takes a port before anything is sent, so that the kernel's filter can be set first.
///
/// Returns 0 if no port is wholly free. `connect` may still share one with connections to other targets.
pub fn take_port(socket: &Socket, peer: IpAddr) -> io::Result<u16> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    match socket.bind(&SocketAddr::new(any, 0).into()) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => Err(error),
        _ => Ok(port_of(socket)),
    }
}

pub fn port_of(socket: &Socket) -> u16 {
    socket.local_addr().ok().and_then(|local| local.as_socket()).map_or(0, |local| local.port())
}

/// A raw socket sends and receives whole packets too.
pub fn for_datagrams(socket: Socket) -> io::Result<UdpSocket> {
    UdpSocket::from_std(socket.into())
}

pub fn random_id() -> u16 {
    getrandom::u32().expect("Linux has getrandom") as u16
}
