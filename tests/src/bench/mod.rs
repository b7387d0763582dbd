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
const ROWS: [(&str, Load, bool); 5] = [
    ("Small packets outside the filter", Load::SmallPackets, true),
    ("Small packets", Load::SmallPackets, false),
    ("Bulk TCP", Load::Bulk, false),
    ("New connections", Load::Connections, false),
    ("Small packets beside a failing flow", Load::BesideFailure, false),
];

#[derive(Args)]
pub struct Options {
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Another tracer's command, such as pwru's or retis'. A pcap filter is added as its last argument
    #[arg(long)]
    rival: Vec<String>,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// `is_filtered` leaves the load out.
fn with_rival(command: &str, is_filtered: bool, work: impl FnOnce() -> Result<f64>) -> Result<f64> {
    let mut words = command.split_whitespace().chain([if is_filtered { "port 9" } else { "ip" }]);
    let mut rival = Process::start(
        "n1",
        Command::new(words.next().unwrap_or_default()).args(words).stdout(Stdio::null()).stderr(Stdio::null()),
    )?;
    // It is ready once it has stopped working.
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
    let rivals: Vec<_> = [TCPDUMP].into_iter().chain(options.rival.iter().map(String::as_str)).collect();
    let names: Vec<_> = rivals.iter().filter_map(|rival| rival.split(' ').next()).collect();
    println!("| Rate kept | Untraced, a second | podpath | {} |", names.join(" | "));
    let (time, mut starts, mut exits) =
        (Duration::from_secs(if settings().in_vm { 2 } else { 1 }), Vec::new(), Vec::new());
    for (name, load, is_filtered) in ROWS {
        let mut columns = vec![Vec::new(); 2 + rivals.len()];
        for _ in 0..options.rounds {
            let (untraced, started) = (load.run(time)?, Instant::now());
            let tracer = Tracer::start("n1", if is_filtered { "--port 9" } else { "" })?;
            starts.push(started.elapsed().as_secs_f64());
            let mut rates = vec![load.run(time)?];
            let stopped = Instant::now();
            let findings = tracer.finish()?;
            exits.push(stopped.elapsed().as_secs_f64());
            ensure!(findings.is_empty() != matches!(load, Load::BesideFailure), "{name} gave {:#?}", findings.first());
            for rival in &rivals {
                rates.push(with_rival(rival, is_filtered, || load.run(time))?);
            }
            let row = [untraced].into_iter().chain(rates.iter().map(|rate| 100.0 * rate / untraced));
            columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
        }
        let cells: Vec<_> = columns.into_iter().map(|column| format!("{:.0}", median(column))).collect();
        println!("| {name} | {} | {}% |", cells[0], cells[1..].join("% | "));
    }
    println!("start {:.2} s, exit {:.2} s", median(starts), median(exits));
    scale::idle()?;
    scale::large_node(lab)
}
