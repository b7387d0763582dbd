//! What every pod listens on, over IPv4 and IPv6.

use std::{
    io,
    net::{Ipv6Addr, SocketAddrV6, TcpListener, UdpSocket},
    os::fd::AsRawFd,
    thread,
};

use anyhow::Result;
use nix::sys::socket::{SockaddrIn6, recvfrom};
use socket2::SockRef;

use crate::namespace::Namespace;

const TCP_ECHO_PORT: u16 = 8080;
const UDP_ECHO_PORT: u16 = 5353;
/// It reads datagrams and never answers.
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
                        let _ = socket.send_to(&datagram[..length], SocketAddrV6::from(sender));
                    }
                }
            });
        }
        Ok(servers)
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        // This wakes the threads. For UDP it reports "not connected" and works all the same.
        for socket in [SockRef::from(&self.tcp), SockRef::from(&self.udp[0]), SockRef::from(&self.udp[1])] {
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }
}
