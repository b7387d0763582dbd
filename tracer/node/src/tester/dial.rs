//! Makes one of `check`'s tests, from the network namespace that the thread is in.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures::future::join_all;
use podpath_model::connectivity::{CLOSED_PORT, Dial, Outcome, Probe};
use rustix::net::sockopt;
use socket2::Type;
use tokio::{
    net::{TcpStream, UdpSocket},
    time::{Instant, sleep, timeout},
};

use super::exchange;
use crate::{
    kube::Resolver,
    probe::{
        dns::{self, Question, Reply},
        ping::Pinger,
        sockets,
    },
};

/// The kernel repeats a SYN, and a request for a neighbour's MAC, after a second.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
/// Calico's proxy ARP, for one, can hold a pod's first packet for up to 0.8 s.
const SLOW_START: Duration = Duration::from_millis(950);
/// One lost packet may be chance, so such a test is made this many more times.
const REPEATS: usize = 8;
const PASSED: Outcome = Outcome::Passed { at_full_size: false };

pub async fn run(Dial { from, probe, after }: &Dial, resolver: Option<&Resolver>) -> Outcome {
    sleep(*after).await;
    let once = async || attempt(probe, *from, resolver).await;
    let (first, started_late) = match probe {
        &Probe::Dns { queries, .. } => together(join_all((0..queries).map(|_| once())).await),
        _ => once().await,
    };
    if first != Outcome::Lossy && (first.is_failure() || !started_late) {
        return first;
    }
    let spaced = async |index| {
        sleep(Duration::from_millis(20) * index as u32).await;
        once().await
    };
    match together(join_all((0..REPEATS).map(spaced)).await) {
        (passed @ Outcome::Passed { .. }, false) => passed,
        _ => Outcome::Lossy,
    }
}

fn together(mut tries: Vec<(Outcome, bool)>) -> (Outcome, bool) {
    let is_any_late = tries.iter().any(|(_, is_late)| *is_late);
    let failures = tries.iter().filter(|(outcome, _)| outcome.is_failure()).count();
    (if (1..tries.len()).contains(&failures) { Outcome::Lossy } else { tries.swap_remove(0).0 }, is_any_late)
}

/// Also returns whether its first packet had to be sent again.
async fn attempt(probe: &Probe, from: IpAddr, resolver: Option<&Resolver>) -> (Outcome, bool) {
    let started = Instant::now();
    let timed = |outcome: Result<(), Outcome>| (outcome.err().unwrap_or(PASSED), started.elapsed() >= SLOW_START);
    match *probe {
        Probe::Listener(server) | Probe::Node(server) => match connect(server).await {
            Ok(stream) => {
                let is_late = started.elapsed() >= SLOW_START;
                (exchange::ask(stream).await, is_late)
            }
            Err(_) if matches!(probe, Probe::Node(_)) && ping(server.ip(), None).await.is_ok() => (PASSED, false),
            Err(error) => (failure(error), false),
        },
        Probe::UnattendedPod(address) => match timed(knock(address).await) {
            (PASSED, is_late) => (ping_at_full_size(address).await.unwrap_or(PASSED), is_late),
            failed => failed,
        },
        Probe::UnattendedNode(address) => match ping_at_full_size(address).await {
            Some(outcome) => (outcome, false),
            None => (knock(address).await.err().unwrap_or(PASSED), false),
        },
        Probe::Handshake(server) => timed(connect(server).await.map(drop).map_err(failure)),
        Probe::Named { ref name, port } => match resolve(name, from, resolver).await {
            Ok(address) => (connect(SocketAddr::new(address, port)).await.map_or_else(failure, |_| PASSED), false),
            Err(outcome) => (outcome, false),
        },
        Probe::Dns { server, .. } => {
            timed(query(server, &Question::control(resolver.and_then(Resolver::cluster_domain))).await.map(drop))
        }
    }
}

fn failure(error: io::Error) -> Outcome {
    match error.raw_os_error() {
        None if error.kind() == io::ErrorKind::TimedOut => Outcome::Silent,
        Some(nix::libc::EMFILE | nix::libc::ENFILE | nix::libc::ENOMEM) => Outcome::NotMade(error.to_string()),
        _ => Outcome::Failed(error.to_string()),
    }
}

async fn connect(server: SocketAddr) -> io::Result<TcpStream> {
    timeout(CONNECT_TIMEOUT, TcpStream::connect(server)).await?
}

/// A reset shows that packets get there and back. A firewall that rejects looks the same, and rejects pings too.
async fn knock(address: IpAddr) -> Result<(), Outcome> {
    match connect(SocketAddr::new(address, CLOSED_PORT)).await {
        Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => Err(failure(error)),
        _ => match ping(address, None).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Err(failure(error)),
            _ => Ok(()),
        },
    }
}

/// Does it a second time, if nothing comes of the first.
async fn twice<T>(attempt: impl AsyncFn() -> io::Result<T>) -> io::Result<T> {
    match timeout(RETRY_INTERVAL, attempt()).await {
        Ok(result) => result,
        Err(_) => timeout(CONNECT_TIMEOUT - RETRY_INTERVAL, attempt()).await?,
    }
}

async fn ping(address: IpAddr, size: Option<u32>) -> io::Result<()> {
    let pinger = Pinger::new(address)?;
    pinger.connect()?;
    twice(async || pinger.ping(size.unwrap_or(Pinger::USUAL_SIZE)).await).await
}

/// `None` if it answers no ping at all.
async fn ping_at_full_size(address: IpAddr) -> Option<Outcome> {
    ping(address, None).await.ok()?;
    let socket = udp_to(SocketAddr::new(address, CLOSED_PORT)).ok()?;
    let mtu = if address.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) }.ok()?;
    Some(match ping(address, Some(mtu.min(u16::MAX.into()))).await {
        Ok(()) => Outcome::Passed { at_full_size: true },
        Err(_) => Outcome::LargeRequestLost,
    })
}

fn udp_to(server: SocketAddr) -> io::Result<UdpSocket> {
    let socket = sockets::open(server.ip(), Type::DGRAM, None, None)?;
    socket.connect(&server.into())?;
    sockets::for_datagrams(socket)
}

async fn query(server: IpAddr, question: &Question) -> Result<Reply, Outcome> {
    let query = question.query().map_err(|error| Outcome::NotMade(error.to_string()))?;
    let socket = udp_to(SocketAddr::new(server, dns::PORT)).map_err(failure)?;
    let exchange = async || {
        socket.send(&query).await?;
        let mut reply = vec![0; 4096];
        let length = socket.recv(&mut reply).await?;
        Ok(question.read(&reply[..length], Duration::ZERO))
    };
    let reply = twice(exchange).await.map_err(failure)?;
    if reply.is_error { Err(Outcome::Failed(reply.answer.code)) } else { Ok(reply) }
}

/// The name's first address in the family of `like`.
async fn resolve(name: &str, like: IpAddr, resolver: Option<&Resolver>) -> Result<IpAddr, Outcome> {
    let resolver = resolver.ok_or_else(|| Outcome::NotMade("the pod's DNS settings were not found".to_owned()))?;
    if let Some(&listed) = resolver.listed(name).first() {
        return Ok(listed);
    }
    for candidate in resolver.candidates(name) {
        let reply = query(resolver.servers[0], &Question::new(candidate, like.is_ipv6())).await?;
        if let Some(&address) = reply.addresses.first() {
            return Ok(address);
        }
    }
    Err(Outcome::Failed("the name has no address".to_owned()))
}
