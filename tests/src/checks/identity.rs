//! Packets keep their identity on a real kernel, which reuses the address of an skb at once.

use std::{
    net::UdpSocket,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::expect;
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer},
    traffic::Traffic,
};

/// Over IPv6 without flow labels, datagrams with one payload differ in nothing but their tuples.
pub fn alike_datagrams_stay_apart() -> Result<()> {
    const FLOWS_PER_POD: usize = 25;
    let _lab = Lab::build("eni")?;
    for pod in ["cart", "web", "orders"] {
        Namespace(pod).set_sysctl("ipv6/auto_flowlabels", 0)?;
    }
    let mut sockets = Vec::new();
    for _ in 0..FLOWS_PER_POD {
        for pod in ["cart", "web"] {
            sockets.push((pod, Namespace(pod).enter(|| Ok(UdpSocket::bind("[::]:0")?))?));
        }
    }
    ["cart udp [fd00:20::53]:53", "web udp [fd00:20::53]:53"]
        .into_iter()
        .try_for_each(|warm_up| warm_up.parse::<Traffic>()?.must_work())?;
    let mut tracer = Tracer::start("n1", "--all")?;
    sockets.iter().try_for_each(|(_, socket)| socket.send_to(b"the same", "[fd00:20::53]:53").map(drop))?;

    for (pod, socket) in &sockets {
        let (address, exit) = if *pod == "cart" { ("fd00:1::21", "eth1") } else { ("fd00:1::11", "eth0") };
        let client = format!("[{address}]:{}", socket.local_addr()?.port());
        let finding = tracer.await_finding(&json!({"hops": [{"packet": [format!("{client} ->")]}]}))?;
        expect(
            finding,
            json!({"source": format!("shop/{pod}"), "hops": [{"step": "dnat"}, {"step": "out", "device": exit}, {"step": "snat"}]}),
        )?;
        let packets: Vec<_> =
            finding["hops"].as_array().context("no hops")?.iter().filter_map(|hop| hop["packet"].as_str()).collect();
        ensure!(
            packets.len() == 6 && packets.iter().all(|packet| packet.contains(&client)),
            "{client} has the hops {packets:#?}"
        );
    }
    Ok(())
}

/// The dropped packet has the same skb address and bytes as an earlier one that left the node. podpath must not
/// take the two for one packet.
pub fn one_drop_in_a_stream() -> Result<()> {
    const DATAGRAMS: u32 = 300;
    let _lab = Lab::build("eni")?;
    "cart udp [fd00:20::53]:53".parse::<Traffic>()?.must_work()?;
    Namespace("n1").shell(&format!(
        "ip6tables-nft -A FORWARD -p udp --dport 9125 -m statistic --mode nth --every {DATAGRAMS} --packet 200 -j DROP"
    ))?;
    let socket = Namespace("cart").enter(|| Ok(UdpSocket::bind("[::]:0")?))?;
    let mut tracer = Tracer::start("n1", "")?;
    (0..DATAGRAMS).try_for_each(|_| socket.send_to(b"the same", "[fd00:2::20]:9125").map(drop))?;

    let hops = json!([{"step": "in", "device": "eni3f1c9a2b7d0"}, {"step": "route", "device": "eth1"}, {"step": "drop", "reason": "NETFILTER_DROP"}]);
    let finding = tracer.await_finding(&json!({"verdict": "dropped", "hops": hops}))?;
    ensure!(
        expect(finding, json!({"hops": [{"step": "out", "place": "node"}]})).is_err(),
        "it was joined to one that left: {finding}"
    );
    ensure!(tracer.finish()?.len() == 1, "there was one drop");
    Ok(())
}

/// A packet that a pod redirects to itself is never routed, and its memory soon holds a packet of another namespace.
pub fn foreign_route_lookups_stay_out() -> Result<()> {
    const RUNS: usize = 12;
    const MAX_CONNECTIONS: usize = 10_000;
    let _lab = Lab::build("eni")?;
    Namespace("cart").shell("iptables-nft -t nat -A OUTPUT -p tcp --dport 80 -j REDIRECT --to-ports 8080")?;
    let noise: Traffic = "orders tcp 10.0.1.11:8080".parse()?;
    let is_over = AtomicBool::new(false);
    let ask = || {
        let finding = podpath::why("n1", "shop/cart 10.0.2.99:80")?;
        expect(&finding, json!({"cause": "sidecar-redirect", "never": ["10.0.1.11", "10.0.2.20"]}))
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..MAX_CONNECTIONS).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                noise.works_now();
            }
        });
        let result = (0..RUNS).try_for_each(|_| ask());
        is_over.store(true, Ordering::Relaxed);
        result
    })
}
