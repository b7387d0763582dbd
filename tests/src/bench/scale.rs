//! Start, memory and CPU: at rest, on a large node, and over time.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::loads::{self, Load};
use crate::{
    checks::stress::churn,
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer},
    pods::{Pod, Wiring},
    usage::Usage,
};

const PODS: u8 = 250;
const FLOWS: u32 = 100_000;

pub fn idle(_lab: Lab) -> Result<()> {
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
pub fn why(_lab: Lab) -> Result<()> {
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

/// How fast a recording grows at 2,000 healthy connections a second.
pub fn growth(_lab: Lab) -> Result<()> {
    const SECONDS: u32 = 10;
    for options in ["", "--every-connection"] {
        let tracer = Tracer::record("n1", options)?;
        let path = tracer.recording.clone().context("it records")?;
        thread::sleep(Duration::from_millis(1500));
        let before = fs::metadata(&path)?.len();
        loads::paced_connections(2000 * SECONDS, 2000)?;
        let usage = Usage::of(tracer.pid())?;
        tracer.finish()?;
        let growth = (fs::metadata(&path)?.len() - before) as f64 / 1e3 / f64::from(SECONDS);
        let share = 100.0 * usage.processor_time.as_secs_f64() / f64::from(SECONDS);
        println!("record {options}: {growth:.1} kB/s, {share:.1}% of a core, {} MiB", usage.peak_mebibytes);
    }
    Ok(())
}

pub fn add_pods(lab: &mut Lab, count: u8) -> Result<()> {
    for number in 0..count {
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
    Ok(())
}

pub fn large_node(mut lab: Lab) -> Result<()> {
    add_pods(&mut lab, PODS)?;
    loads::untrack_short_flows()?;
    let started = Instant::now();
    let tracer = Tracer::start("n1", "")?;
    let start = started.elapsed().as_secs_f64();
    let stopped = Instant::now();
    tracer.finish()?;
    println!("with {PODS} pods: start {start:.2} s, exit {:.2} s", stopped.elapsed().as_secs_f64());
    let tracer = Tracer::start("n1", "")?;
    // Send slowly enough that podpath loses no event.
    for part in 0..FLOWS / 2000 {
        loads::short_flows(part * 2000..(part + 1) * 2000)?;
        thread::sleep(Duration::from_millis(50));
    }
    println!("and {FLOWS} flows: at most {} MiB", Usage::of(tracer.pid())?.peak_mebibytes);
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
