//! Loads from a pod of the ENI lab, through DNAT and policy routing, to a pod on the other node. One thread is both ends,
//! so whatever a hook costs comes off the rate.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    ops::Range,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::namespace::Namespace;

pub const TARGET: &str = "172.20.0.99:7000";
const BLOCKED: &str = "10.0.2.20:7001";
const SOCKET_TIMEOUT: Option<Duration> = Some(Duration::from_secs(10));

#[derive(Clone, Copy)]
pub enum Load {
    SmallPackets,
    /// Another pod has a thousand datagrams a second dropped meanwhile.
    BesideFailure,
    Bulk,
    Connections,
}

pub fn prepare() -> Result<()> {
    let rules = "iptables-nft -t nat -I PREROUTING -d 172.20.0.99 -j DNAT --to-destination 10.0.2.20
        iptables-nft -A FORWARD -p udp --dport 7001 -j DROP";
    Namespace("n1").shell(rules).map(drop)
}

fn rate(time: Duration, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let (started, mut steps) = (Instant::now(), 0);
    while started.elapsed() < time {
        (0..16).try_for_each(|_| step())?;
        steps += 16;
    }
    Ok(f64::from(steps) / started.elapsed().as_secs_f64())
}

pub fn socket(netns: &str, port: u16) -> Result<UdpSocket> {
    let socket = Namespace(netns).enter(|| Ok(UdpSocket::bind(("0.0.0.0", port))?))?;
    socket.set_read_timeout(SOCKET_TIMEOUT)?;
    Ok(socket)
}

impl Load {
    /// Runs the load for `time`, and returns the datagrams, writes or connections per second.
    pub fn run(self, time: Duration) -> Result<f64> {
        let listen = || Namespace("orders").enter(|| Ok(TcpListener::bind("0.0.0.0:7000")?));
        match self {
            Self::SmallPackets => {
                let (client, server) = (socket("cart", 0)?, socket("orders", 7000)?);
                client.connect(TARGET)?;
                rate(time, || Ok(client.send(&[0; 18]).and_then(|_| server.recv(&mut [0; 18])).map(drop)?))
            }
            Self::BesideFailure => {
                let (failing, is_over) = (socket("web", 7001)?, AtomicBool::new(false));
                thread::scope(|scope| {
                    scope.spawn(|| {
                        while !is_over.load(Ordering::Relaxed)
                            && (0..10).all(|_| failing.send_to(&[0; 18], BLOCKED).is_ok())
                        {
                            thread::sleep(Duration::from_millis(10));
                        }
                    });
                    let rate = Self::SmallPackets.run(time);
                    is_over.store(true, Ordering::Relaxed);
                    rate
                })
            }
            Self::Bulk => {
                let (listener, mut bytes) = (listen()?, vec![0; 48 << 10]);
                let mut client = Namespace("cart").enter(|| Ok(TcpStream::connect(TARGET)?))?;
                let (mut server, _) = listener.accept()?;
                client
                    .set_nodelay(true)
                    .and(client.set_write_timeout(SOCKET_TIMEOUT))
                    .and(server.set_read_timeout(SOCKET_TIMEOUT))?;
                rate(time, || Ok(client.write_all(&bytes).and_then(|()| server.read_exact(&mut bytes))?))
            }
            Self::Connections => {
                let (listener, target) = (listen()?, TARGET.parse::<SocketAddr>()?);
                // The server closes first, so the client's ports are free again at once.
                Namespace("cart").enter(|| {
                    rate(time, || Ok(TcpStream::connect(target).and_then(|_client| listener.accept().map(drop))?))
                })
            }
        }
    }
}

/// Makes flows of one datagram each, which the far pod reads and does not answer.
pub fn short_flows(numbers: Range<u32>) -> Result<()> {
    const PORTS: u32 = 50;
    let servers = (0..PORTS).map(|port| socket("orders", 7100 + port as u16)).collect::<Result<Vec<_>>>()?;
    Namespace("cart").enter(|| {
        for number in numbers.start / PORTS..numbers.end / PORTS {
            let client = UdpSocket::bind(("0.0.0.0", 10_000 + (number % 20_000) as u16))?;
            for server in &servers {
                client.send_to(&[0; 18], ("10.0.2.20", server.local_addr()?.port()))?;
                server.recv(&mut [0; 18])?;
            }
        }
        Ok(())
    })
}

/// A million flows would fill the machine's conntrack limit.
pub fn untrack_short_flows() -> Result<()> {
    let rule = "iptables-nft -t raw -A PREROUTING -p udp --dport 7100:7199 -j NOTRACK";
    ["n1", "n2"].into_iter().try_for_each(|node| Namespace(node).shell(rule).map(drop))
}
