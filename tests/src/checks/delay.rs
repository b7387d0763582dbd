//! Delay is measured within a tenth, and put in the right place.

use std::{
    net::UdpSocket,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use socket2::SockRef;

use super::expect;
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer},
    recordings,
    traffic::Traffic,
};

const CONNECTION: &str = "web tcp 172.20.0.10:80";
const ASK: &str = "shop/web shop/orders:80 --handshake-only";

fn must_be_near(microseconds: &Value, real: Duration) -> Result<()> {
    let measured = Duration::from_micros(microseconds.as_u64().context("nothing was measured")?);
    ensure!(measured.abs_diff(real) <= real / 10, "{real:?} were measured as {measured:?}");
    Ok(())
}

/// A rate limit, and a sender whose socket buffer keeps the queue at one length.
pub fn a_full_queue_is_named() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let connection: Traffic = CONNECTION.parse()?;
    Namespace("n1").shell("tc qdisc add dev eth0 root tbf rate 2mbit burst 2k limit 1m")?;
    connection.must_work()?;
    expect(&podpath::why("n1", ASK)?, json!({"verdict": "delivered"})).context("with an empty queue")?;

    let filler = Namespace("n1").enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    SockRef::from(&filler).set_send_buffer_size(100_000)?;
    filler.set_nonblocking(true)?;
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                if filler.send_to(&[0; 1000], "10.0.2.20:9125").is_err() {
                    thread::sleep(Duration::from_millis(1));
                }
            }
        });
        let checked = measure_queue(&connection);
        is_done.store(true, Ordering::Relaxed);
        checked
    })
}

fn measure_queue(connection: &Traffic) -> Result<()> {
    let named = json!({"verdict": "degraded", "cause": "slow-queue", "culprit": {"device": "eth0", "qdisc": "tbf rate 2000Kbit"}});
    let mut tracer = Tracer::record("n1", "--port 80")?;
    let started = Instant::now();
    let _stream = connection.connect()?;
    let real = started.elapsed();
    must_be_near(&tracer.await_finding(&named)?["queued_microseconds"], real)?;
    tracer.finish()?;
    let finding = podpath::why("n1", ASK)?;
    expect(&finding, named)?;
    must_be_near(&finding["delay_microseconds"]["queue"], real)
}

/// netem delays the request in turn on the client's node, in the network and on the server's node.
pub fn is_placed_without_a_common_clock() -> Result<()> {
    const DELAY: Duration = Duration::from_millis(600);
    let _lab = Lab::build("eni")?;
    CONNECTION.parse::<Traffic>()?.must_work()?;
    let places = [("n1", "eth0", "queue"), ("vpc", "n2-eth0", "network"), ("n2", "eni5b7a0c9e3f2", "far_queue")];
    for (netns, device, part) in places {
        Namespace(netns).shell(&format!("tc qdisc add dev {device} root netem delay {}ms", DELAY.as_millis()))?;
        let (far, near) = (Tracer::record("n2", "--always-follow")?, recordings::new_path());
        podpath::run("n1", podpath::command("n1", &format!("why {ASK} -o")).arg(&near))?;
        // The server's node must have read the qdisc that it names.
        thread::sleep(Duration::from_secs(2));
        let report = recordings::report(&[&near, &recordings::with_skew(&far.finish_recording()?)?])?;
        let finding = &report[if part == "network" { "passed" } else { "findings" }][0];
        must_be_near(&finding["delay_microseconds"][part], DELAY).with_context(|| format!("{part}: {finding}"))?;
        if part != "network" {
            expect(finding, json!({"culprit": {"place": netns, "device": device, "qdisc": "netem delay 600ms"}}))?;
        }
        Namespace(netns).shell(&format!("tc qdisc del dev {device} root"))?;
    }
    Ok(())
}
