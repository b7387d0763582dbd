//! Test traffic from inside the lab. Its own sockets tell whether it got through, without podpath.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, UdpSocket},
    str::FromStr,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    errno::Errno,
    sys::socket::{setsockopt, sockopt::UdpGsoSegment},
};
use serde::Deserialize;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use crate::namespace::Namespace;

/// The timeout for traffic that should work. Emulated kernels are slow, and waiting costs nothing when it does.
const LONG_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout for traffic that should fail.
const SHORT_TIMEOUT: Duration = Duration::from_millis(500);
const BULK_BYTES: u64 = 4 << 20;
const SEGMENT_BYTES: usize = 1000;
const SEGMENTS: usize = 8;
const ONE_WAY_DATAGRAMS: usize = 20;

/// Written `NAMESPACE KIND TARGET`, as in `cart tcp 172.20.0.10:80`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Traffic {
    from: String,
    kind: Kind,
    target: SocketAddr,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    /// A connection with one echoed message.
    Tcp,
    /// A connection with one echoed message, which the client ends with a reset.
    TcpReset,
    /// The client leaves with the answer unread.
    TcpAbandoned,
    /// Megabytes each way.
    TcpBulk,
    Udp,
    /// 1200 bytes, which may not be fragmented.
    UdpLarge,
    /// 3000 bytes, which the kernel cuts into IP fragments.
    UdpFragmented,
    /// Identical datagrams that nobody answers.
    UdpOneWay,
    /// One large send, which the kernel cuts into datagrams.
    UdpSegmented,
    /// The client has closed its socket before the answer comes.
    UdpAbandoned,
    Ping,
}

impl FromStr for Traffic {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let [from, kind, target] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("traffic is NAMESPACE KIND TARGET")
        };
        let target = target.parse().or_else(|_| target.parse::<IpAddr>().map(|address| SocketAddr::new(address, 0)))?;
        Ok(Self { from: from.to_owned(), kind: serde_json::from_value(kind.into())?, target })
    }
}

impl TryFrom<String> for Traffic {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Traffic {
    pub fn must_work(&self) -> Result<()> {
        let sent = match self.kind {
            // TCP repeats a lost packet by itself. The labs share one kernel, whose queues another test can fill.
            Kind::Udp | Kind::Ping => self.send(LONG_TIMEOUT / 3).or_else(|_| self.send(LONG_TIMEOUT)),
            _ => self.send(LONG_TIMEOUT),
        };
        sent.with_context(|| format!("{self:?} should work"))
    }

    /// Only a failure of the network counts. A mistake in the test, such as a misspelt namespace, is an error.
    pub fn must_fail(&self) -> Result<()> {
        match self.send(SHORT_TIMEOUT) {
            Ok(()) => bail!("{self:?} should fail"),
            Err(error) if is_network_failure(&error) => Ok(()),
            Err(error) => Err(error.context(format!("{self:?} failed, but not because of the network"))),
        }
    }

    pub fn works_now(&self) -> bool {
        self.send(SHORT_TIMEOUT).is_ok()
    }

    /// Opens a connection and leaves it open.
    pub fn connect(&self) -> Result<TcpStream> {
        Namespace(&self.from).enter(|| connect(self.target, LONG_TIMEOUT))
    }

    fn send(&self, timeout: Duration) -> Result<()> {
        let target = self.target;
        Namespace(&self.from).enter(|| match self.kind {
            Kind::Tcp => {
                let mut stream = connect(target, timeout)?;
                echo(&stream)?;
                // Wait for the close, so that the connection's last packets do not run into the next fault.
                stream.shutdown(Shutdown::Write)?;
                Ok(stream.read_to_end(&mut Vec::new()).map(drop)?)
            }
            Kind::TcpReset => {
                let stream = connect(target, timeout)?;
                echo(&stream)?;
                Ok(SockRef::from(&stream).set_linger(Some(Duration::ZERO))?)
            }
            Kind::TcpAbandoned => {
                let mut stream = connect(target, timeout)?;
                stream.write_all(b"hello")?;
                Ok(stream.peek(&mut [0]).map(drop)?)
            }
            Kind::TcpBulk => bulk(&connect(target, timeout)?),
            Kind::Udp => {
                datagrams(target, timeout, |socket| socket.send(b"hello").and_then(|_| socket.recv(&mut [0; 8])))
            }
            Kind::UdpLarge => {
                datagrams(target, timeout, |socket| socket.send(&[7; 1200]).and_then(|_| socket.recv(&mut [0; 8])))
            }
            Kind::UdpFragmented => {
                datagrams(target, timeout, |socket| socket.send(&[7; 3000]).and_then(|_| socket.recv(&mut [0; 8])))
            }
            Kind::UdpOneWay => {
                datagrams(target, timeout, |socket| (0..ONE_WAY_DATAGRAMS).map(|_| socket.send(b"hits:1|c")).sum())
            }
            Kind::UdpSegmented => datagrams(target, timeout, |socket| {
                setsockopt(socket, UdpGsoSegment, &(SEGMENT_BYTES as i32))?;
                socket.send(&[7; SEGMENT_BYTES * SEGMENTS])?;
                (0..SEGMENTS).map(|_| socket.recv(&mut [0; SEGMENT_BYTES])).sum()
            }),
            Kind::UdpAbandoned => datagrams(target, timeout, |socket| socket.send(b"hello")),
            Kind::Ping => ping(target, timeout),
        })
    }
}

fn is_network_failure(error: &anyhow::Error) -> bool {
    const ERRORS: [Errno; 10] = [
        // A read or write has timed out.
        Errno::EAGAIN,
        Errno::ECONNREFUSED,
        Errno::ECONNRESET,
        Errno::EHOSTUNREACH,
        Errno::ENETUNREACH,
        Errno::EMSGSIZE,
        // A prohibit route, or ICMPv6's "administratively prohibited".
        Errno::EACCES,
        // The sender's own firewall has dropped a datagram.
        Errno::EPERM,
        // No source address or port is free.
        Errno::EADDRNOTAVAIL,
        // The neighbour table is full.
        Errno::ENOBUFS,
    ];
    let Some(error) = error.downcast_ref::<io::Error>() else { return false };
    error.kind() == io::ErrorKind::TimedOut
        || error.raw_os_error().is_some_and(|number| ERRORS.contains(&Errno::from_raw(number)))
}

fn connect(target: SocketAddr, timeout: Duration) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&target, timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    Ok(stream)
}

pub fn echo(mut stream: &TcpStream) -> Result<()> {
    stream.write_all(b"hello")?;
    Ok(stream.read_exact(&mut [0; 5])?)
}

fn bulk(mut stream: &TcpStream) -> Result<()> {
    let received = thread::scope(|scope| {
        scope.spawn(move || stream.write_all(&vec![0; BULK_BYTES as usize]));
        io::copy(&mut stream.take(BULK_BYTES), &mut io::sink())
    })?;
    ensure!(received == BULK_BYTES, "only {received} bytes came back");
    Ok(())
}

fn datagrams(
    target: SocketAddr,
    timeout: Duration,
    exchange: impl FnOnce(&UdpSocket) -> io::Result<usize>,
) -> Result<()> {
    let socket =
        UdpSocket::bind((if target.is_ipv4() { IpAddr::from([0; 4]) } else { Ipv6Addr::UNSPECIFIED.into() }, 0))?;
    socket.connect(target)?;
    socket.set_read_timeout(Some(timeout))?;
    Ok(exchange(&socket).map(drop)?)
}

/// Pings over a raw socket, as `ping` does for root. The kernel then frees each reply as having no socket.
fn ping(target: SocketAddr, timeout: Duration) -> Result<()> {
    // Type, code, checksum (the kernel's job over IPv6), identifier 0x1234, sequence 1.
    let (protocol, request, reply_at, reply_type) = match target {
        SocketAddr::V4(_) => (Protocol::ICMPV4, [8, 0, 0xe5, 0xca, 0x12, 0x34, 0, 1], 20, 0),
        SocketAddr::V6(_) => (Protocol::ICMPV6, [128, 0, 0, 0, 0x12, 0x34, 0, 1], 0, 129),
    };
    let mut socket = Socket::new(Domain::for_address(target), Type::RAW, Some(protocol))?;
    socket.set_read_timeout(Some(timeout))?;
    socket.connect(&target.into())?;
    socket.send(&request)?;
    let mut packet = [0xff; 128];
    while packet[reply_at] != reply_type {
        ensure!(socket.read(&mut packet)? > reply_at, "a short ICMP packet came back");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_namespace_is_not_a_network_failure() {
        let traffic: Traffic = "no-such-pod tcp 192.0.2.1:80".parse().unwrap();
        let message = format!("{:#}", traffic.must_fail().unwrap_err());
        assert!(message.contains("the lab has no namespace no-such-pod"), "{message}");
    }

    #[test]
    fn only_the_errors_of_a_network_count() {
        let counts = |errno: Errno| is_network_failure(&io::Error::from(errno).into());
        assert!([Errno::ETIMEDOUT, Errno::ECONNREFUSED, Errno::EAGAIN].into_iter().all(counts));
        assert!(![Errno::EINVAL, Errno::EMFILE, Errno::EAFNOSUPPORT].into_iter().any(counts));
    }
}
