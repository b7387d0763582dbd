//! Healthy traffic is only counted, and that costs no answer.

use std::{fs, net::TcpStream, thread, time::Duration};

use anyhow::{Result, ensure};
use aya::programs::loaded_programs;
use nix::sys::signal::Signal;
use serde_json::json;

use super::expect;
use crate::{
    bench::{
        add_pods,
        loads::{self, Load},
    },
    lab::Lab,
    namespace::Namespace,
    podpath::{Tracer, eventually},
    recordings::{self, list},
    traffic::Traffic,
};

/// Whether the tracer has a link to this program. A program that is only loaded does not run.
fn is_attached(tracer: &Tracer, program: &str) -> Result<bool> {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", tracer.pid()))?.flatten();
    let links = descriptors.filter_map(|file| fs::read_to_string(file.path()).ok());
    let links: String = links.filter(|info| info.contains("link_type:")).collect();
    let ids: Vec<u32> = links.lines().filter_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok()).collect();
    Ok(loaded_programs().flatten().any(|info| ids.contains(&info.id()) && info.name_as_str() == Some(program)))
}

/// With a few pods and with more than can have tc programs.
pub fn follows_only_on_trouble() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    for more_pods in [0, 12] {
        add_pods(&mut lab, more_pods)?;
        let mut tracer = Tracer::record("n1", "--all")?;
        "cart tcp 172.20.0.11:80".parse::<Traffic>()?.must_work()?;
        let hops = json!([{"step": "dnat"}, {"step": "in", "name": "shop/web", "basis": "inferred"}]);
        tracer.await_finding(&json!({"verdict": "delivered", "source": "shop/cart", "hops": hops}))?;
        ensure!(is_attached(&tracer, "pp_drop")?, "the drop probe's link was not found");

        // The SYN arrives, and nothing says why no answer comes.
        Namespace("web").shell("ip rule add to 10.0.1.21 blackhole")?;
        let (target, patience) = ("10.0.1.11:8080".parse()?, Duration::from_millis(3500));
        let connect = || Namespace("cart").enter(|| Ok(TcpStream::connect_timeout(&target, patience).is_ok()));
        ensure!(!connect()?, "the rule breaks nothing");
        let hops = json!([{"step": "in", "name": "shop/web", "basis": "observed"}]);
        tracer.await_finding(&json!({"cause": "route-rejects", "hops": hops}))?;
        Namespace("web").shell("ip rule del to 10.0.1.21 blackhole")?;
        eventually("the receive tracepoint to go", || Ok(!is_attached(&tracer, "pp_receive")?))?;
        tracer.finish()?;
    }
    let tracer = Tracer::start("n1", "--always-follow")?;
    ensure!(is_attached(&tracer, "pp_receive")?, "--always-follow keeps no tracepoint");
    Ok(())
}

/// The rule is missing for one SYN, which is never sent again.
pub fn one_syn_by_the_wrong_eni() -> Result<()> {
    let _lab = Lab::build("eni")?;
    loads::prepare()?;
    let mut tracer = Tracer::record("n1", "")?;
    let noise = || loads::datagrams("web", loads::TARGET, Duration::from_secs(5));
    thread::scope(|scope| {
        let noise = scope.spawn(noise);
        Namespace("n1").shell("ip rule del pref 1536")?;
        "cart tcp 172.20.0.10:80".parse::<Traffic>()?.must_fail()?;
        noise.join().expect("it does not panic")
    })?;
    let hops = json!([{"step": "out", "device": "eth0", "basis": "observed"}]);
    tracer.await_finding(&json!({"cause": "missing-source-rule", "source": "shop/cart", "hops": hops}))?;
    tracer.finish()?.iter().try_for_each(|finding| expect(finding, json!({"source": "shop/cart"})))
}

/// Two recordings of the same connections, which reuse their ports within a second, and of one that is dropped.
pub fn sums_are_exact() -> Result<()> {
    const CONNECTIONS: u32 = 3000;
    let _lab = Lab::build("eni")?;
    loads::prepare()?;
    Namespace("cart").shell("echo 40001 40200 > /proc/sys/net/ipv4/ip_local_port_range")?;
    Namespace("n1").shell("iptables-nft -A FORWARD -s 10.0.1.11 -j DROP")?;
    let tracers = [Tracer::record("n1", "")?, Tracer::record("n1", "--every-connection")?];
    thread::scope(|scope| {
        let healthy = scope.spawn(|| loads::paced_connections(CONNECTIONS, 500));
        thread::sleep(Duration::from_secs(2));
        "web tcp 10.0.2.20:8080".parse::<Traffic>()?.must_fail()?;
        healthy.join().expect("it does not panic")
    })?;
    let mut results = Vec::new();
    for tracer in tracers {
        let path = tracer.finish_recording()?;
        let report = recordings::report(&[&path])?;
        expect(&report, json!({"findings": [{"cause": "firewall-rule", "source": "shop/web"}]}))?;
        let flows = || list(&report, "flows").iter().filter(|flow| flow["destination"] == loads::TARGET);
        flows().try_for_each(|flow| expect(flow, json!({"source": "shop/cart", "state": "closed"})))?;
        let total = |field: &str| flows().filter_map(|flow| flow[field].as_u64()).sum::<u64>();
        results.push((["connections", "packets", "bytes"].map(total), flows().count()));
    }
    let [(summed, rows), (whole, _)] = results[..] else { unreachable!("there are two tracers") };
    ensure!(summed == whole && summed[0] == u64::from(CONNECTIONS), "summed {summed:?}, whole {whole:?}");
    ensure!(summed[1] >= 5 * summed[0], "a connection has at least five packets: {summed:?}");
    ensure!(rows < CONNECTIONS as usize / 5, "{rows} flows are listed");
    Ok(())
}

/// A flood overflows the ring while podpath is stopped. Another pod's SYN from before that is still explained.
pub fn loss_elsewhere_hides_nothing() -> Result<()> {
    let _lab = Lab::build("eni")?;
    loads::prepare()?;
    Namespace("vpc").shell("nft add rule inet vpc forward ip saddr 10.0.1.11 drop")?;
    let mut tracer = Tracer::start("n1", "")?;
    tracer.signal(Signal::SIGSTOP)?;
    "web tcp 10.0.2.20:8080".parse::<Traffic>()?.must_fail()?;
    Load::Connections.run(Duration::from_secs(2))?;
    tracer.signal(Signal::SIGCONT)?;
    let finding = tracer.await_finding(&json!({"source": "shop/web"}))?;
    ensure!(finding["lost_events"].as_u64() > Some(0), "the flood lost nothing");
    expect(finding, json!({"cause": "no-reply"}))
}
