//! What tracing costs, beside no tracer and beside others. docs/performance.md has the results.

pub mod loads;
mod scale;

use std::{
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;

use self::loads::Load;
pub use self::scale::soak;
use crate::{lab::Lab, podpath::Tracer, process::Process, settings, usage::Usage};

const TCPDUMP: &str = "tcpdump -i any -Z root -s 192 -w /dev/null";
/// This load is measured after podpath has detached the kprobes that the failure made it attach.
const LONG_FAILURE: &str = "Small packets while it goes on failing";
/// The rows for podpath, each with its options. A filter leaves the load out.
const ROWS: [(&str, Load, &str); 7] = [
    ("Small packets outside a port filter", Load::SmallPackets, "--port 9"),
    ("Small packets outside a pod filter", Load::SmallPackets, "--pod shop/web"),
    ("Small packets", Load::SmallPackets, ""),
    ("Bulk TCP", Load::Bulk, ""),
    ("New connections", Load::Connections, ""),
    ("Small packets as another flow begins to fail", Load::BesideFailure, ""),
    (LONG_FAILURE, Load::BesideFailure, ""),
];

#[derive(Args)]
pub struct Options {
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Another tracer's command, such as pwru's or retis'. A pcap filter is added as its last argument
    #[arg(long)]
    rival: Vec<String>,
    /// Measure only the rows whose names contain this, or `idle`, `why` or `large node`
    #[arg(long)]
    only: Option<String>,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// `is_filtered` leaves the load out.
fn with_rival(command: &str, is_filtered: bool, work: impl FnOnce() -> Result<f64>) -> Result<f64> {
    let mut words = command.split_whitespace().chain([if is_filtered { "port 9" } else { "ip" }]);
    let mut rival = Process::start(
        "n1",
        Command::new(words.next().unwrap_or_default()).args(words).stdout(Stdio::null()).stderr(Stdio::null()),
    )?;
    // The tracer is ready once it has stopped using the CPU.
    let mut spent = Duration::ZERO;
    for _ in 0..200 {
        thread::sleep(Duration::from_millis(300));
        ensure!(!rival.has_ended()?, "{command} has ended");
        let before = std::mem::replace(&mut spent, Usage::of(rival.id())?.processor_time);
        if spent.saturating_sub(before) < Duration::from_millis(30) {
            break;
        }
    }
    work()
}

pub fn run(options: &Options) -> Result<()> {
    let lab = Lab::build("eni")?;
    loads::prepare()?;
    if settings().in_vm && !options.rival.is_empty() {
        // The other tracers look kernel functions up in debugfs.
        crate::namespace::feed(&["mount", "-t", "debugfs", "debugfs", "/sys/kernel/debug"], "")?;
    }
    let is_wanted = |name: &str| name.contains(options.only.as_deref().unwrap_or(""));
    let rivals: Vec<_> = [TCPDUMP].into_iter().chain(options.rival.iter().map(String::as_str)).collect();
    let names: Vec<_> = rivals.iter().filter_map(|rival| rival.split(' ').next()).collect();
    println!("| Rate kept | Untraced, a second | podpath | {} |", names.join(" | "));
    let (time, mut starts, mut exits) =
        (Duration::from_secs(if settings().in_vm { 2 } else { 1 }), Vec::new(), Vec::new());
    for (name, load, filter) in ROWS.into_iter().filter(|row| is_wanted(row.0)) {
        let mut columns = vec![Vec::new(); 2 + rivals.len()];
        // The machine's speed drifts, so each run is compared with the untraced ones on either side of it.
        let mut untraced = load.run(time)?;
        for _ in 0..options.rounds {
            let started = Instant::now();
            let tracer = Tracer::start("n1", filter)?;
            starts.push(started.elapsed().as_secs_f64());
            if name == LONG_FAILURE {
                load.run(3 * time)?;
            }
            let (rate, stopped) = (load.run(time)?, Instant::now());
            let findings = tracer.finish()?;
            exits.push(stopped.elapsed().as_secs_f64());
            ensure!(findings.is_empty() != matches!(load, Load::BesideFailure), "{name} gave {:#?}", findings.first());
            let others = rivals.iter().map(|rival| with_rival(rival, !filter.is_empty(), || load.run(time)));
            for (column, rate) in [Ok(rate)].into_iter().chain(others).enumerate() {
                let before = std::mem::replace(&mut untraced, load.run(time)?);
                columns[1 + column].push(200.0 * rate? / (before + untraced));
                columns[0].push(untraced);
            }
        }
        let cells: Vec<_> = columns.into_iter().map(|column| format!("{:.0}", median(column))).collect();
        println!("| {name} | {} | {}% |", cells[0], cells[1..].join("% | "));
    }
    println!("start {:.2} s, exit {:.2} s", median(starts), median(exits));
    if is_wanted("idle") {
        scale::idle()?;
    }
    if is_wanted("why") {
        scale::why()?;
    }
    if is_wanted("large node") { scale::large_node(lab) } else { Ok(()) }
}
