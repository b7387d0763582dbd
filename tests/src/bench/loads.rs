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
pub const BLOCKED: &str = "10.0.2.20:7001";
const SOCKET_TIMEOUT: Option<Duration> = Some(Duration::from_secs(10));

#[derive(Clone, Copy)]
pub enum Load {
    SmallPackets,
    /// To port 7000 of the far pod, by another address.
    SmallPacketsTo(&'static str),
    /// Datagrams of 10,000 flows in turn.
    ManyFlows,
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

fn bind(address: &str, port: u16) -> Result<UdpSocket> {
    let socket = UdpSocket::bind((address, port))?;
    socket.set_read_timeout(SOCKET_TIMEOUT)?;
    Ok(socket)
}

fn socket_at(netns: &str, address: &str, port: u16) -> Result<UdpSocket> {
    Namespace(netns).enter(|| bind(address, port))
}

pub fn socket(netns: &str, port: u16) -> Result<UdpSocket> {
    socket_at(netns, "0.0.0.0", port)
}

/// Returns how many went from the pod to port 7000 of the far pod each second.
pub fn datagrams(pod: &str, target: &str, time: Duration) -> Result<f64> {
    let any = if target.starts_with('[') { "::" } else { "0.0.0.0" };
    let (client, server) = (socket_at(pod, any, 0)?, socket_at("orders", any, 7000)?);
    client.connect(target)?;
    rate(time, || Ok(client.send(&[0; 18]).and_then(|_| server.recv(&mut [0; 18])).map(drop)?))
}

fn listen() -> Result<TcpListener> {
    Namespace("orders").enter(|| Ok(TcpListener::bind("0.0.0.0:7000")?))
}

/// The server closes first, so the client's port is free again at once.
fn connect_and_close(listener: &TcpListener) -> Result<()> {
    Ok(TcpStream::connect(TARGET).and_then(|_client| listener.accept().map(drop))?)
}

pub fn paced_connections(count: u32, per_second: u32) -> Result<()> {
    let (listener, started) = (listen()?, Instant::now());
    Namespace("cart").enter(|| {
        (0..count).try_for_each(|number| {
            thread::sleep((Duration::from_secs(number.into()) / per_second).saturating_sub(started.elapsed()));
            connect_and_close(&listener)
        })
    })
}

impl Load {
    /// Runs the load for `time`, and returns the datagrams, writes or connections per second.
    pub fn run(self, time: Duration) -> Result<f64> {
        match self {
            Self::SmallPackets => Self::SmallPacketsTo(TARGET).run(time),
            Self::SmallPacketsTo(target) => datagrams("cart", target, time),
            Self::ManyFlows => {
                const PORTS: Range<u16> = 7200..7300;
                let open = |netns| Namespace(netns).enter(|| PORTS.map(|port| bind("0.0.0.0", port)).collect());
                let (clients, servers): (Vec<_>, Vec<_>) = (open("cart")?, open("orders")?);
                let target = TARGET.parse::<SocketAddr>()?.ip();
                let flows: Vec<_> =
                    clients.iter().flat_map(|client| PORTS.zip(&servers).map(move |server| (client, server))).collect();
                let mut turns = flows.iter().cycle();
                let mut step = || {
                    let (client, (port, server)) = turns.next().expect("it is a cycle");
                    Ok(client.send_to(&[0; 18], (target, *port)).and_then(|_| server.recv(&mut [0; 18])).map(drop)?)
                };
                flows.iter().try_for_each(|_| step())?;
                rate(time, step)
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
                let listener = listen()?;
                Namespace("cart").enter(|| rate(time, || connect_and_close(&listener)))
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
