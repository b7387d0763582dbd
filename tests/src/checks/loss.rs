//! Loss between two nodes is measured, on connections that keep working.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::expect;
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::Tracer,
    recordings::{self, list},
};

/// Twenty connections each ask and answer with 200 bytes at a time, for five seconds.
fn converse(pod: &str, listener: &TcpListener) -> Result<()> {
    let talk = |(mut client, mut server): (TcpStream, TcpStream)| -> Result<()> {
        let (started, mut message) = (Instant::now(), [0; 200]);
        while started.elapsed() < Duration::from_secs(5) {
            client.write_all(&message).and_then(|()| server.read_exact(&mut message))?;
            server.write_all(&message).and_then(|()| client.read_exact(&mut message))?;
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    };
    let connect = |_| Namespace(pod).enter(|| Ok((TcpStream::connect("10.0.2.20:7000")?, listener.accept()?.0)));
    let connections: Vec<_> = (0..20).map(connect).collect::<Result<_>>()?;
    thread::scope(|scope| {
        let talks: Vec<_> = connections.into_iter().map(|ends| scope.spawn(|| talk(ends))).collect();
        talks.into_iter().try_for_each(|talk| talk.join().expect("it does not panic"))
    })
}

fn must_measure(report: &Value, direction: &str, per_mille: u64) -> Result<()> {
    let losses: Vec<_> = list(report, "findings").iter().filter(|finding| finding["cause"] == "packet-loss").collect();
    ensure!(losses.len() == 1, "{} findings of loss: {losses:#?}", losses.len());
    expect(losses[0], json!({"verdict": "degraded", "source": "shop/cart", "loss": {"direction": direction}}))?;
    let measured = losses[0]["loss"]["per_mille"].as_u64().context("no rate")?;
    ensure!(measured.abs_diff(per_mille) * 3 <= per_mille, "{per_mille} in 1,000 were measured as {measured}");
    Ok(())
}

pub fn is_measured_with_its_direction() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let listener = Namespace("orders").enter(|| Ok(TcpListener::bind("0.0.0.0:7000")?))?;
    for (direction, port, per_mille) in [("request", "dport", 0), ("request", "dport", 10), ("reply", "sport", 100)] {
        // Every nth packet with data is dropped, so that chance plays no part.
        let every = 1000_u64.checked_div(per_mille).unwrap_or(1 << 30);
        let rule = format!("tcp {port} 7000 ip length > 200 numgen inc mod {every} == {} drop", every - 1);
        Namespace("vpc").shell(&format!("nft 'flush chain inet vpc forward; add rule inet vpc forward {rule}'"))?;
        let tracers = [Tracer::record("n1", "")?, Tracer::record("n2", "")?];
        converse("cart", &listener)?;
        let [client, server] = tracers.map(Tracer::finish_recording);
        let (client, server) = (client?, server?);
        let joined = recordings::report(&[&client, &server])?;
        if per_mille == 0 {
            ensure!(list(&joined, "findings").is_empty(), "nothing is lost: {}", joined["findings"]);
            continue;
        }
        must_measure(&joined, direction, per_mille)?;
        expect(&joined, json!({"findings": [{"confidence": "inferred", "loss": {"sign": "never-arrived"}}]}))?;
        let alone = recordings::report(&[if direction == "request" { &client } else { &server }])?;
        expect(&alone, json!({"findings": [{"confidence": "suspected", "loss": {"direction": direction}}]}))?;
    }
    Ok(())
}

/// Only the secondary ENI loses packets, and the pod on the primary one talks to the same server.
pub fn has_a_pattern() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let listener = Namespace("orders").enter(|| Ok(TcpListener::bind("0.0.0.0:7000")?))?;
    Namespace("vpc")
        .shell("nft 'insert rule inet vpc forward iifname n1-eth1 ip length > 200 numgen inc mod 20 == 19 drop'")?;
    let tracer = Tracer::record("n1", "")?;
    ["web", "cart"].into_iter().try_for_each(|pod| converse(pod, &listener))?;
    let report = recordings::report(&[&tracer.finish_recording()?])?;
    must_measure(&report, "request", 50)?;
    let shared = &report["findings"][0]["loss_pattern"]["shared"];
    ensure!(*shared == json!([{"kind": "uplink", "value": "eth1"}]), "{}", report["findings"][0]["loss_pattern"]);
    Ok(())
}
