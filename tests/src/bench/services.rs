//! A node with the rules of 10,000 Services, as kube-proxy writes them in each of its modes.

use std::{
    fs,
    net::Ipv4Addr,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::loads;
use crate::{
    kubernetes::Mode,
    namespace::Namespace,
    podpath::{self, Tracer},
    usage::Usage,
};

pub const MODES: [Mode; 3] = [Mode::IptablesNft, Mode::IptablesLegacy, Mode::Nftables];
const SERVICES: u32 = 10_000;

fn cluster_ip(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0xac15_0000 + number)
}

/// A sync rewrites all of KUBE-SERVICES, but only the chains of the Services that have changed.
fn iptables(changed: impl Iterator<Item = u32>, port: u16) -> String {
    let dispatch = |number| {
        format!(
            "-A KUBE-SERVICES -d {}/32 -p tcp -m comment --comment \"load/service-{number}:http cluster IP\" -m tcp --dport 80 -j KUBE-SVC-{number}\n",
            cluster_ip(number)
        )
    };
    let chains = |number| {
        let comment = format!("-m comment --comment load/service-{number}:http");
        format!(
            ":KUBE-SVC-{number} -\n:KUBE-SEP-{number} -\n-A KUBE-SVC-{number} {comment} -j KUBE-SEP-{number}
-A KUBE-SEP-{number} -s 10.0.2.20/32 {comment} -j KUBE-MARK-MASQ
-A KUBE-SEP-{number} -p tcp {comment} -j DNAT --to-destination 10.0.2.20:{port}\n"
        )
    };
    let rules: String = changed.map(chains).chain((0..SERVICES).map(dispatch)).collect();
    format!("*nat\n:KUBE-SERVICES -\n:KUBE-MARK-MASQ -\n{rules}COMMIT\n")
}

fn nftables(changed: impl Iterator<Item = u32>, port: u16) -> String {
    let service = |number| {
        let name = format!("AAAAAAAA-load/service-{number}/tcp/http");
        let (service, endpoint) = (format!("service-{name}"), format!("endpoint-{name}__10.0.2.20/{port}"));
        format!(
            "add chain ip kube-proxy {endpoint}
            add rule ip kube-proxy {endpoint} ip saddr 10.0.2.20 jump mark-for-masquerade
            add rule ip kube-proxy {endpoint} meta l4proto tcp dnat to 10.0.2.20:{port}
            add chain ip kube-proxy {service}
            flush chain ip kube-proxy {service}
            add rule ip kube-proxy {service} numgen random mod 1 vmap {{ 0 : goto {endpoint} }}
            add element ip kube-proxy service-ips {{ {} . tcp . 80 : goto {service} }}\n",
            cluster_ip(number)
        )
    };
    changed.map(service).collect()
}

fn sync(mode: Mode, changed: impl Iterator<Item = u32>, port: u16) -> Result<()> {
    let node = Namespace("n1");
    match mode {
        Mode::Nftables => node.feed(&["nft", "-f", "-"], &nftables(changed, port)),
        Mode::IptablesLegacy => node.feed(&["iptables-legacy-restore", "--noflush"], &iptables(changed, port)),
        _ => node.feed(&["iptables-nft-restore", "--noflush"], &iptables(changed, port)),
    }
    .map(drop)
}

fn install(mode: Mode) -> Result<()> {
    if matches!(mode, Mode::Nftables) {
        Namespace("n1").shell(
            "nft 'table ip kube-proxy { chain mark-for-masquerade { }; map service-ips { type ipv4_addr . inet_proto . inet_service : verdict; }
            chain nat-prerouting { type nat hook prerouting priority dstnat; ip daddr . meta l4proto . th dport vmap @service-ips; }; }'",
        )?;
    }
    sync(mode, 0..SERVICES, 8080)?;
    if matches!(mode, Mode::IptablesLegacy) {
        Namespace("n1").shell("iptables-nft -t nat -F; iptables-legacy -t nat -A PREROUTING -j KUBE-SERVICES")?;
    }
    Ok(())
}

pub fn measure(mode: Mode) -> Result<()> {
    install(mode)?;
    for command in ["doctor", "why shop/cart load/service-9000", "why shop/cart 10.0.2.20:7001 --udp"] {
        let started = Instant::now();
        podpath::spawn_on("n1", podpath::command("n1", command).stdout(Stdio::null()).stderr(Stdio::null()))?.wait()?;
        println!("{SERVICES} Services in {} mode: {command} {:.2} s", mode.name(), started.elapsed().as_secs_f64());
    }
    record_amid_changes(mode)
}

/// Each second, a new flow is dropped and a Service changes.
fn record_amid_changes(mode: Mode) -> Result<()> {
    let started = Instant::now();
    let tracer = Tracer::record("n1", "")?;
    let start = started.elapsed().as_secs_f64();
    let path = tracer.recording.clone().context("it records")?;
    let mut ports = 9000..;
    let mut run = |seconds| {
        let started = Instant::now();
        for port in ports.by_ref().take(seconds) {
            let next = Instant::now() + Duration::from_secs(1);
            loads::socket("web", 0)?.send_to(b"x", loads::BLOCKED)?;
            sync(mode, [u32::from(port)].into_iter(), port)?;
            thread::sleep(next.saturating_duration_since(Instant::now()));
        }
        anyhow::Ok((Usage::of(tracer.pid())?, fs::metadata(&path)?.len(), started.elapsed()))
    };
    let (first, first_size, _) = run(5)?;
    let (last, last_size, time) = run(40)?;
    println!(
        "  record: start {start:.2} s, {:.1}% of a core, at most {} MiB, {} kB at first and then {:.1} kB/s",
        100.0 * last.processor_time.saturating_sub(first.processor_time).div_duration_f64(time),
        last.peak_mebibytes,
        first_size / 1000,
        (last_size - first_size) as f64 / 1e3 / time.as_secs_f64(),
    );
    let findings = tracer.finish()?;
    ensure!(
        !findings.is_empty() && findings.iter().all(|finding| finding["cause"] == "firewall-rule"),
        "{findings:#?}"
    );
    Ok(())
}
