//! What every pod listens on, over IPv4 and IPv6.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddrV6, TcpListener, UdpSocket},
    os::fd::AsRawFd,
    thread,
};

use anyhow::Result;
use nix::sys::socket::{SockaddrIn6, recvfrom};
use socket2::SockRef;

use crate::namespace::Namespace;

const TCP_ECHO_PORT: u16 = 8080;
const UDP_ECHO_PORT: u16 = 5353;
/// The server on this port reads datagrams and never answers.
const UDP_SINK_PORT: u16 = 9125;

/// The servers stop when this is dropped.
pub struct Servers {
    tcp: TcpListener,
    udp: [UdpSocket; 2],
}

impl Servers {
    pub fn start(namespace: Namespace) -> Result<Self> {
        let any = Ipv6Addr::UNSPECIFIED;
        let servers = namespace.enter(|| {
            Ok(Self {
                tcp: TcpListener::bind((any, TCP_ECHO_PORT))?,
                udp: [UdpSocket::bind((any, UDP_ECHO_PORT))?, UdpSocket::bind((any, UDP_SINK_PORT))?],
            })
        })?;
        let listener = servers.tcp.try_clone()?;
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            }
        });
        for (socket, answers) in servers.udp.iter().zip([true, false]) {
            let socket = socket.try_clone()?;
            thread::spawn(move || {
                let mut datagram = vec![0; 1 << 16];
                // After a shutdown the call returns with no sender.
                while let Ok((length, Some(sender))) = recvfrom::<SockaddrIn6>(socket.as_raw_fd(), &mut datagram) {
                    if answers {
                        let _ = socket.send_to(&answer(&datagram[..length]), SocketAddrV6::from(sender));
                    }
                }
            });
        }
        Ok(servers)
    }
}

/// Answers a DNS query, and echoes anything else. Only names like `10-0-2-20.shop.svc.cluster.local` exist, and each
/// resolves to the address in it.
fn answer(datagram: &[u8]) -> Vec<u8> {
    const QUERY: [u8; 10] = [1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    let [id_high, id_low, rest @ ..] = datagram else { return datagram.to_vec() };
    let Some([length, labels @ ..]) = rest.strip_prefix(&QUERY) else { return datagram.to_vec() };
    let (first, domain) = labels.split_at((*length).into());
    let address = String::from_utf8_lossy(first).replace('-', ".").parse::<Ipv4Addr>().ok();
    let (code, count, record) = match address.filter(|_| domain == b"\x04shop\x03svc\x07cluster\x05local\0\0\x01\0\x01")
    {
        Some(address) => (0, 1, [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4][..], &address.octets()].concat()),
        None => (if first == b"broken" { 2 } else { 3 }, 0, Vec::new()),
    };
    [&[*id_high, *id_low, 0x81, 0x80 | code, 0, 1, 0, count, 0, 0, 0, 0], &datagram[12..], &record[..]].concat()
}

impl Drop for Servers {
    fn drop(&mut self) {
        // This wakes the threads. For UDP it reports "not connected" and works all the same.
        for socket in [SockRef::from(&self.tcp), SockRef::from(&self.udp[0]), SockRef::from(&self.udp[1])] {
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }
}
