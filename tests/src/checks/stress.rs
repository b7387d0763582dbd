//! Under floods and churn, podpath's memory stays bounded, it reports lost events, and it makes no false finding.

use std::{net::UdpSocket, thread, time::Duration};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::expect;
use crate::{
    bench::loads::{self, Load},
    lab::Lab,
    namespace::Namespace,
    podpath::Tracer,
    pods::{Pod, Wiring},
    recordings,
    traffic::Traffic,
    usage::Usage,
};

const MAX_MEBIBYTES: u64 = 400;
/// Long enough for any silence to become a finding.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(4);

/// Sends one datagram that a rule drops, and returns the finding to expect.
fn send_one_dropped_datagram() -> Result<Value> {
    loads::socket("cart", 0)?.send_to(b"once", "10.0.2.20:7001")?;
    Ok(
        json!({"cause": "firewall-rule", "source": "shop/cart", "hops": [{"step": "in", "place": "node"}, {"step": "drop"}]}),
    )
}

fn must_report_only_drops(tracer: Tracer) -> Result<()> {
    thread::sleep(SILENCE_TIMEOUT);
    let usage = Usage::of(tracer.pid())?;
    ensure!(usage.peak_mebibytes < MAX_MEBIBYTES, "{usage:?}");
    let admits_lost_events =
        |finding: &&Value| finding["verdict"] == "unknown" && finding["lost_events"].as_u64() > Some(0);
    tracer
        .finish()?
        .iter()
        .filter(|finding| !admits_lost_events(finding))
        .try_for_each(|finding| expect(finding, json!({"verdict": "dropped", "cause": "firewall-rule"})))
}

pub fn one_drop_amid_noise() -> Result<()> {
    let _lab = Lab::build("eni")?;
    loads::prepare()?;
    let (mut tracer, noisy) = (Tracer::start("n1", "")?, loads::socket("web", 0)?);
    let quiet = thread::scope(|scope| {
        let healthy = scope.spawn(|| Load::SmallPackets.run(Duration::from_secs(1)));
        let flood = || (0..100_000).try_for_each(|_| noisy.send_to(b"noise", "10.0.2.20:7001").map(drop));
        let quiet = flood().map_err(Into::into).and_then(|()| send_one_dropped_datagram());
        flood()?;
        healthy.join().expect("it does not panic").and(quiet)
    })?;
    tracer.await_finding(&quiet)?;
    must_report_only_drops(tracer)
}

pub fn scan_and_a_million_flows() -> Result<()> {
    let _lab = Lab::build("eni")?;
    loads::prepare().and_then(|()| loads::untrack_short_flows())?;
    Namespace("n1").shell("iptables-nft -A FORWARD -s 10.0.1.11 -p udp --dport 10000:65535 -j DROP")?;
    let (mut tracer, scanner) = (Tracer::start("n1", "")?, loads::socket("web", 0)?);
    (10_000..=u16::MAX).try_for_each(|port| scanner.send_to(b"scan", ("10.0.2.20", port)).map(drop))?;
    loads::short_flows(0..1_000_000)?;
    tracer.repeat_until(&send_one_dropped_datagram()?, || send_one_dropped_datagram().map(drop))?;
    must_report_only_drops(tracer)
}

/// While podpath is stopped it misses replies too, and must not report the connections that they answered as lost.
pub fn stopped_reader() -> Result<()> {
    let _lab = Lab::build("eni")?;
    loads::prepare()?;
    let mut tracer = Tracer::start("n1", "")?;
    tracer.signal(Signal::SIGSTOP)?;
    for _ in 0..3 {
        Load::Connections.run(Duration::from_secs(1))?;
    }
    // So many route changes also overflow podpath's netlink socket.
    let routes = |verb| {
        (0..20_000)
            .map(|number| format!("route {verb} blackhole 10.99.{}.{}\n", number / 256, number % 256))
            .collect::<String>()
    };
    Namespace("n1")
        .feed(&["ip", "-batch", "-"], &(routes("add") + &routes("delete") + "link add late type bridge\n"))?;
    tracer.signal(Signal::SIGCONT)?;
    tracer.repeat_until(&send_one_dropped_datagram()?, || send_one_dropped_datagram().map(drop))?;
    ensure!(tracer.findings.iter().any(|finding| finding["lost_events"].as_u64() > Some(0)), "no loss is shown");
    must_report_only_drops(tracer)
}

/// Each datagram starts a flow, so it is seen at two places: into the node and out of it.
pub fn loss_is_counted_exactly() -> Result<()> {
    const FLOWS: u16 = 20_000;
    let _lab = Lab::build("eni")?;
    Namespace("n1").shell("iptables-nft -t raw -A PREROUTING -p udp -j NOTRACK")?;
    let (server, path) = (loads::socket("web", 7000)?, recordings::new_path());
    let send = |port| {
        loads::socket("cart", port)?
            .send_to(b"x", "10.0.1.11:7000")
            .and_then(|_| server.recv(&mut [0]))
            .map_err(anyhow::Error::from)
    };
    // The first datagram resolves the neighbours before podpath starts.
    send(9999)?;
    let tracer = Tracer::start("n1", &format!("record --port 7000 -o {}", path.display()))?;
    tracer.signal(Signal::SIGSTOP)?;
    (10_000..10_000 + FLOWS).try_for_each(|port| send(port).map(drop))?;
    tracer.signal(Signal::SIGCONT)?;
    ensure!(tracer.finish()?.is_empty(), "nothing has failed");
    let about = &recordings::report(&[&path])?["recordings"][0];
    let [seen, lost] = ["events", "lost_events"].map(|field| about[field].as_u64().unwrap_or(0));
    ensure!(lost > 0 && seen + lost == 2 * u64::from(FLOWS), "{seen} events were seen and {lost} counted as lost");
    Ok(())
}

/// Two CPUs flood one flow. The kernel reports only a few of its drops, and counts the rest.
pub fn drops_are_counted_exactly() -> Result<()> {
    const EACH: u32 = 50_000;
    let _lab = Lab::build("eni")?;
    loads::prepare()?;
    let (tracer, noisy) = (Tracer::record("n1", "--port 7001")?, loads::socket("web", 0)?);
    let flood = || (0..EACH).try_for_each(|_| noisy.send_to(b"noise", "10.0.2.20:7001").map(drop));
    thread::scope(|scope| {
        let other = scope.spawn(flood);
        flood().and(other.join().expect("it does not panic"))
    })?;
    let report = recordings::report(&[&tracer.finish_recording()?])?;
    expect(&report, json!({"flows": [{"cause": "firewall-rule", "packets": 2 * EACH, "dropped": 2 * EACH}]}))
}

/// Many of the connections reuse the ports of one that has only just ended, and none may be called a failure.
pub fn a_flood_of_connections() -> Result<()> {
    const PORTS: usize = 1000;
    let _lab = Lab::build("eni")?;
    loads::prepare()?;
    Namespace("cart").shell(&format!("echo 40001 {} > /proc/sys/net/ipv4/ip_local_port_range", 40_000 + PORTS))?;
    let path = recordings::new_path();
    let mut tracer = Tracer::start("n1", &format!("record --every-connection --max-size 200MB -o {}", path.display()))?;
    Load::Connections.run(Duration::from_secs(3))?;
    tracer.repeat_until(&send_one_dropped_datagram()?, || send_one_dropped_datagram().map(drop))?;
    must_report_only_drops(tracer)?;

    // Raising no alarm means something only if podpath saw the flood.
    let report = recordings::report(&[&path])?;
    let flood = recordings::list(&report, "flows").iter().filter(|flow| flow["destination"] == loads::TARGET);
    let answered = flood.filter(|flow| flow["handshake_microseconds"].is_number()).count();
    ensure!(answered >= PORTS / 2, "podpath saw only {answered} connections answered, from {PORTS} ports");
    Ok(())
}

/// Adds and removes pods that all have the same address and device name, and reloads an nftables table each time.
pub fn churn(lab: &mut Lab, rounds: u32) -> Result<()> {
    for round in 0..rounds {
        let pod = Pod {
            name: format!("jobs/run-{round}"),
            node: "n1".to_owned(),
            addresses: vec![[10, 0, 1, 77].into()],
            veth: "enijob".to_owned(),
            wiring: Wiring::Routed,
            has_random_mac: false,
        };
        lab.add_pod("job", &pod)?;
        Namespace("n1").shell("nft 'add table ip churn; delete table ip churn; add table ip churn; add chain ip churn c { type filter hook forward priority 5; }'")?;
        "job tcp 10.0.1.11:8080".parse::<Traffic>()?.must_work()?;
        // Let the connection's last packets arrive before the pod is removed.
        thread::sleep(Duration::from_millis(100));
        Namespace("n1").shell("ip link delete enijob")?;
        lab.remove_pod("job")?;
    }
    Ok(())
}

pub fn two_tracers_amid_churn() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    loads::prepare()?;
    let (tracers, server) = (
        [Tracer::start("n1", "")?, Tracer::start("n1", "")?],
        Namespace("orders").enter(|| Ok(UdpSocket::bind("0.0.0.0:7001")?))?,
    );
    churn(&mut lab, 10)?;
    let quiet = send_one_dropped_datagram()?;
    server.set_nonblocking(true)?;
    ensure!(server.recv(&mut [0; 8]).is_err(), "the datagram should have been dropped");
    tracers
        .into_iter()
        .try_for_each(|mut tracer| tracer.await_finding(&quiet).map(drop).and_then(|()| must_report_only_drops(tracer)))
}
