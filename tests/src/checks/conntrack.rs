//! Conntrack's own faults, for which no rule is to blame.

use std::{
    io::{Read, Write},
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::json;
use socket2::{Domain, Protocol, Socket, Type};

use super::expect;
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer},
    traffic::{self, Traffic},
};

pub fn snat_ports_used_up() -> Result<()> {
    let _lab = Lab::build("eni")?;
    Namespace("n1")
        .shell("iptables-nft -t nat -I POSTROUTING -d 192.0.2.80 -p tcp -j SNAT --to-source 10.0.1.10:5000-5001")?;
    let traffic: Traffic = "cart tcp 192.0.2.80:8080".parse()?;
    let _open = [traffic.connect()?, traffic.connect()?];
    traffic.must_fail()?;
    expect(
        &podpath::why("n1", "shop/cart 192.0.2.80:8080")?,
        json!({"cause": "conntrack-insert-failed", "culprit": {"source": "10.0.1.10"}, "evidence": [{"text": ["10.0.1.10:500"]}]}),
    )
}

/// The Service's backend is replaced while a client keeps sending from the same port.
pub fn stale_udp_entry() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    let pod = "name = 'kube-system/old'\nnode = 'n1'\nveth = 'eni-old'\naddresses = ['10.0.1.12']\nwiring.eni = 0";
    lab.add_pod("old", &toml::from_str(pod)?)?;
    let serve_from = |address| {
        Namespace("n1")
            .shell(&format!("iptables-nft -t nat -R KUBE-SEP-DNS 1 -p udp -j DNAT --to-destination {address}:5353"))
    };
    serve_from("10.0.1.12")?;
    let socket = Namespace("web").enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    let ask = |seconds| {
        socket.set_read_timeout(Some(Duration::from_secs_f32(seconds)))?;
        socket.send_to(b"hello", "172.20.0.53:53").and_then(|_| socket.recv(&mut [0; 8]))
    };
    ask(30.0)?;
    Namespace("old").shell("ip address del 10.0.1.12/32 dev eth0")?;
    serve_from("10.0.2.20")?;
    "web udp 172.20.0.53:53".parse::<Traffic>()?.must_work()?;

    let mut tracer = Tracer::record("n1", "--proto udp")?;
    let stale =
        json!({"cause": "stale-conntrack-entry", "summary": ["sends it to 10.0.1.12:5353", "now give 10.0.2.20:5353"]});
    tracer.repeat_until(&stale, || {
        ensure!(ask(0.5).is_err(), "the old socket should get no answer");
        Ok(())
    })?;
    let finding = tracer.await_finding(&stale)?.clone();
    tracer.finish()?;
    crate::scenario::mend(&finding)?;
    Ok(ask(30.0).map(drop)?)
}

/// A reply is far outside the TCP window. kube-proxy's INVALID rule drops it, and without that rule it is forwarded
/// untranslated.
pub fn invalid_reply() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let (service, backend): (Traffic, SocketAddr) = ("cart tcp 172.20.0.11:80".parse()?, "10.0.1.11:8080".parse()?);
    for (words, is_reset) in [("--ctstate INVALID -j DROP", false), ("not translated back", true)] {
        // Both have the same culprit, which one tracer would print once.
        let mut tracer = Tracer::record("n1", "")?;
        let mut stream = service.connect()?;
        let client = stream.local_addr()?;
        let mut raw = Namespace("web").enter(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?))?;
        traffic::echo(&stream)?;
        let mut packet = [0; 128];
        while raw.read(&mut packet)? == 0
            || packet[20..22] != client.port().to_be_bytes()
            || !packet[52..].starts_with(b"hello")
        {}
        let number = |at: usize| u32::from_be_bytes(std::array::from_fn(|byte| packet[at + byte]));
        let (seq, ack) = (number(28).wrapping_add(1 << 30), number(24).wrapping_add(5));
        raw.send_to(&segment(backend, client, seq, ack), &client.into())?;

        tracer.await_finding(&json!({"cause": "conntrack-invalid", "summary": [words], "fix": ["be_liberal"]}))?;
        let outcome = stream.write_all(b"hello").and_then(|()| stream.read_exact(&mut [0; 5]));
        ensure!(outcome.is_err() == is_reset, "after {words:?}, the connection gave {outcome:?}");
        Namespace("n1").shell("iptables-nft -F KUBE-FORWARD")?;
        tracer.finish()?;
    }
    Ok(())
}

/// Builds a TCP packet for IPv4, with four bytes of data.
fn segment(from: SocketAddr, to: SocketAddr, seq: u32, ack: u32) -> Vec<u8> {
    let ports = u32::from(from.port()) << 16 | u32::from(to.port());
    let mut words = [ports, seq, ack, 0x5018_ffff, 0, 0];
    let address = |end: SocketAddr| if let SocketAddr::V4(v4) = end { v4.ip().to_bits() } else { 0 };
    let pseudo_header = [address(from), address(to), 6 << 16 | size_of_val(&words) as u32];
    let sum: u64 = words.iter().chain(&pseudo_header).map(|&word| u64::from(word)).sum();
    words[4] = (0xffff - (sum % 0xffff) as u32) << 16;
    words.map(u32::to_be_bytes).concat()
}
