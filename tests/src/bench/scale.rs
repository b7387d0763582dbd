//! Start, memory and CPU: at rest, on a large node, and over time.

use std::{
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::loads::{self, Load};
use crate::{
    checks::stress::churn,
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer},
    pods::{Pod, Wiring},
    settings,
    usage::Usage,
};

const PODS: u8 = 250;
const SERVICES: u32 = 10_000;
const FLOWS: u32 = 100_000;

pub fn idle() -> Result<()> {
    const TIME: Duration = Duration::from_secs(5);
    let tracer = Tracer::start("n1", "")?;
    thread::sleep(Duration::from_secs(1));
    let before = Usage::of(tracer.pid())?;
    thread::sleep(TIME);
    let after = Usage::of(tracer.pid())?;
    let share = after.processor_time.saturating_sub(before.processor_time).div_duration_f64(TIME);
    println!("idle: {:.1}% of a core, {} MiB", 100.0 * share, after.mebibytes);
    Ok(())
}

/// The time to an answer, with all backends healthy and with one of them silent.
pub fn why() -> Result<()> {
    const RUNS: usize = 5;
    let time = |what: String| {
        let run = |_| {
            let started = Instant::now();
            podpath::run("n1", &mut podpath::command("n1", "why shop/cart shop/orders"))
                .map(|_| started.elapsed().as_secs_f64())
        };
        println!("why, {what}: {:.2} s", super::median((0..RUNS).map(run).collect::<Result<_>>()?));
        anyhow::Ok(())
    };
    for count in [1, 3, 100] {
        crate::checks::why::add_backends(count)?;
        time(format!("{count} backends"))?;
        Namespace("n2").shell("iptables-nft -A FORWARD -d 10.0.3.0 -j DROP")?;
        time(format!("{count} backends, one silent"))?;
        Namespace("n2").shell("iptables-nft -F FORWARD")?;
    }
    Ok(())
}

pub fn large_node(mut lab: Lab) -> Result<()> {
    for number in 0..PODS {
        let (name, veth) = (format!("load/pod-{number}"), format!("eniload{number}"));
        lab.add_pod(
            &veth.clone(),
            &Pod {
                name,
                node: "n1".to_owned(),
                addresses: vec![[10, 0, 9, number].into()],
                veth,
                wiring: Wiring::Eni(0),
                has_random_mac: false,
            },
        )?;
    }
    let service = |number: u32| {
        let (address, comment) = (
            format!("172.21.{}.{}", number / 256, number % 256),
            format!("-m comment --comment \"load/service-{number}:http cluster IP\""),
        );
        format!(
            ":KUBE-SVC-{number} - [0:0]\n:KUBE-SEP-{number} - [0:0]\n-A KUBE-SERVICES -d {address}/32 -p tcp {comment} -m tcp --dport 80 -j KUBE-SVC-{number}
-A KUBE-SVC-{number} -j KUBE-SEP-{number}\n-A KUBE-SEP-{number} -p tcp -j DNAT --to-destination 10.0.2.20:8080\n"
        )
    };
    let rules = (0..SERVICES).map(service).collect::<String>();
    Namespace("n1").feed(&["iptables-nft-restore", "--noflush"], &format!("*nat\n{rules}COMMIT\n"))?;
    for command in ["doctor", "why shop/cart 172.20.0.10:80", "why shop/cart 10.0.2.20:81"] {
        let started = Instant::now();
        podpath::spawn_on("n1", podpath::command("n1", command).stdout(Stdio::null()))?.wait()?;
        println!("with {PODS} pods and {SERVICES} Services: {command} {:.2} s", started.elapsed().as_secs_f64());
    }
    loads::untrack_short_flows()?;
    let started = Instant::now();
    let tracer = Tracer::start("n1", "")?;
    println!("with {PODS} pods and {SERVICES} Services: start {:.2} s", started.elapsed().as_secs_f64());
    if !settings().in_vm {
        // Send slowly enough that podpath loses no event.
        for part in 0..FLOWS / 2000 {
            loads::short_flows(part * 2000..(part + 1) * 2000)?;
            thread::sleep(Duration::from_millis(50));
        }
        println!("and {FLOWS} flows: at most {} MiB", Usage::of(tracer.pid())?.peak_mebibytes);
    }
    Ok(())
}

/// Ten minutes of connections, failures, and pods that come and go.
pub fn soak() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    loads::prepare()?;
    let (tracer, mut minutes) = (Tracer::start("n1", "")?, Vec::new());
    for minute in 1..=10 {
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(60) {
            [Load::Connections, Load::BesideFailure]
                .into_iter()
                .try_for_each(|load| load.run(Duration::from_millis(100)).map(drop))?;
            churn(&mut lab, 1)?;
            thread::sleep(Duration::from_secs(1));
        }
        let usage = minutes.push_mut(Usage::of(tracer.pid())?);
        println!("minute {minute}: {} MiB, {} descriptors", usage.mebibytes, usage.descriptors);
    }
    let (settled, last) = (minutes[4], minutes[9]);
    ensure!(last.mebibytes <= settled.mebibytes * 11 / 10 && last.descriptors <= settled.descriptors + 4, "it grows");
    tracer.finish().map(drop)
}
