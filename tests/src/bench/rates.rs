//! The share of a load's rate that podpath and other tracers take.

use std::{
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::libc;

use super::{
    Options,
    loads::{self, Load},
    median, quartiles, scale,
};
use crate::{
    lab::{self, Lab},
    namespace::on_own_thread,
    podpath::Tracer,
    process::Process,
    settings,
    usage::Usage,
};

const TCPDUMP: &str = "tcpdump -i any -Z root -s 192 -w /dev/null";

#[derive(Clone, Copy)]
enum Node {
    Eni,
    /// It has too many devices for tc programs on each.
    ManyPods,
    Vxlan,
}

struct Row {
    name: &'static str,
    node: Node,
    load: Load,
    /// It leaves the load out.
    filter: &'static str,
}

const fn row(name: &'static str, node: Node, load: Load, filter: &'static str) -> Row {
    Row { name, node, load, filter }
}

const ROWS: [Row; 11] = [
    row("Datagrams outside a port filter", Node::Eni, Load::SmallPackets, "--port 9"),
    row("Datagrams outside a pod filter", Node::Eni, Load::SmallPackets, "--pod shop/web"),
    row("Datagrams, traced", Node::Eni, Load::SmallPackets, ""),
    row("New connections", Node::Eni, Load::Connections, ""),
    row("Bulk TCP", Node::Eni, Load::Bulk, ""),
    row("Beside a flow that keeps failing", Node::Eni, Load::BesideFailure, ""),
    row("10,000 flows at once", Node::Eni, Load::ManyFlows, ""),
    row("IPv6", Node::Eni, Load::SmallPacketsTo("[fd00:2::20]:7000"), ""),
    row("Through a bridge and VXLAN", Node::Vxlan, Load::SmallPacketsTo("10.244.2.7:7000"), ""),
    row("With 50 pods", Node::ManyPods, Load::SmallPackets, ""),
    row("With 50 pods, outside a pod filter", Node::ManyPods, Load::SmallPackets, "--pod shop/web"),
];

impl Node {
    fn build(self) -> Result<Lab> {
        let mut lab = Lab::build(if matches!(self, Self::Vxlan) { "vxlan" } else { "eni" })?;
        loads::prepare()?;
        if matches!(self, Self::ManyPods) {
            scale::add_pods(&mut lab, 48)?;
        }
        Ok(lab)
    }
}

/// One short sample at real-time priority. Longer ones are noisier, since the machine's speed drifts.
fn sample(load: Load) -> Result<f64> {
    let milliseconds = match load {
        // podpath follows a packet of each flow once a second, and that is part of the cost.
        Load::ManyFlows => 1000,
        _ if settings().in_vm => 500,
        _ => 120,
    };
    on_own_thread(|| {
        // SAFETY: the call only reads the parameter.
        let status = unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 }) };
        nix::Error::result(status)?;
        load.run(Duration::from_millis(20))?;
        load.run(Duration::from_millis(milliseconds))
    })
}

#[derive(Default)]
struct Waits {
    starts: Vec<f64>,
    exits: Vec<f64>,
}

fn with_podpath(row: &Row, waits: &mut Waits) -> Result<f64> {
    let started = Instant::now();
    let tracer = Tracer::start("n1", row.filter)?;
    waits.starts.push(started.elapsed().as_secs_f64());
    let has_failure = matches!(row.load, Load::BesideFailure);
    // The tracepoints that cover the start go in this time, and the deep probes that a failure brings come and go.
    let settling = Duration::from_millis(if has_failure { 800 } else { 150 });
    row.load.run(settling * if settings().in_vm { 5 } else { 1 })?;
    let rate = sample(row.load)?;
    let stopped = Instant::now();
    let findings = tracer.finish()?;
    waits.exits.push(stopped.elapsed().as_secs_f64());
    ensure!(
        findings.iter().any(|finding| finding["cause"] != "nothing-arrived") == has_failure,
        "{} gave {:#?}",
        row.name,
        findings.first()
    );
    Ok(rate)
}

fn with_rival(command: &str, row: &Row) -> Result<f64> {
    let mut words = command.split_whitespace().chain([if row.filter.is_empty() { "ip or ip6" } else { "port 9" }]);
    let mut rival = Process::start(
        "n1",
        Command::new(words.next().unwrap_or_default()).args(words).stdout(Stdio::null()).stderr(Stdio::null()),
    )?;
    // The tracer is ready once it has stopped using the CPU.
    let pause = Duration::from_millis(if settings().in_vm { 400 } else { 80 });
    let mut spent = Duration::ZERO;
    for _ in 0..200 {
        thread::sleep(pause);
        ensure!(!rival.has_ended()?, "{command} has ended");
        let before = std::mem::replace(&mut spent, Usage::of(rival.id())?.processor_time);
        if !before.is_zero() && spent.saturating_sub(before) < pause / 10 {
            break;
        }
    }
    sample(row.load)
}

fn measure(row: &Row, rivals: &[&str], rounds: u8, waits: &mut Waits) -> Result<()> {
    let _lab = row.node.build()?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut tracers: Vec<_> = (0..=rivals.len()).collect();
    let mut losses = vec![Vec::new(); tracers.len()];
    let mut untraced = vec![sample(row.load)?];
    for _ in 0..rounds {
        random.shuffle(&mut tracers);
        for &tracer in &tracers {
            let rate = if tracer == 0 { with_podpath(row, waits)? } else { with_rival(rivals[tracer - 1], row)? };
            // The kernel frees a tracer's maps a moment after it has gone.
            thread::sleep(Duration::from_millis(50));
            untraced.push(sample(row.load)?);
            let on_either_side: f64 = untraced.iter().rev().take(2).sum();
            losses[tracer].push(100.0 - 200.0 * rate / on_either_side);
        }
    }
    let cell = |[low, middle, high]: [f64; 3]| format!("{middle:.1}% ({low:.1} to {high:.1})");
    let cells: Vec<_> = losses.into_iter().map(quartiles).map(cell).collect();
    println!("| {} | {:.0} | {} |", row.name, median(untraced), cells.join(" | "));
    Ok(())
}

pub fn run(options: &Options) -> Result<()> {
    let rivals: Vec<_> = [TCPDUMP].into_iter().chain(options.rival.iter().map(String::as_str)).collect();
    let names: Vec<_> = rivals.iter().filter_map(|rival| rival.split(' ').next()).collect();
    let rows: Vec<_> = ROWS.iter().filter(|row| options.wants(row.name)).collect();
    if rows.is_empty() {
        return Ok(());
    }
    println!("| Rate lost | Untraced, a second | podpath | {} |", names.join(" | "));
    let mut waits = Waits::default();
    for row in rows {
        lab::isolated(|| measure(row, &rivals, options.rounds, &mut waits))?;
    }
    println!("start {:.2} s, exit {:.2} s", median(waits.starts), median(waits.exits));
    Ok(())
}
