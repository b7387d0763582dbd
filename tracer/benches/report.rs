//! How fast the built `podpath report` reads, in how much memory, and how small events and rule changes are in a file.

mod rules;
mod traffic;

use std::{
    io::Write,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use nix::sys::resource::{UsageWho, getrusage};
use podpath_model::{Header, Record, Time};
use podpath_recording::{Chunker, end_mark, preamble};
use rules::Rules;
use traffic::Traffic;

fn main() -> anyhow::Result<()> {
    events()?;
    rule_changes()
}

fn rule_changes() -> anyhow::Result<()> {
    const CHANGES: u64 = 60;
    println!("\nat 10,000 Services        first bytes  bytes a change  seconds to report {CHANGES}");
    for (case, rewrites_dispatch) in [("one rule", false), ("and KUBE-SERVICES anew", true)] {
        let mut rules = Rules::new();
        let mut chunker = Chunker::default();
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(&preamble(&[Header::default()]))?;
        let mut sizes = Vec::new();
        for second in 0..=CHANGES {
            let time = Time::default() + Duration::from_secs(second + 1);
            let records = [rules.snapshot(time), Record::Tick(time)];
            let blocks: Vec<_> = records.iter().filter_map(|record| chunker.push(record)).flatten().collect();
            file.write_all(&blocks)?;
            sizes.push(blocks.len() as u64);
            rules.change_one_rule();
            if rewrites_dispatch {
                rules.rewrite_dispatch();
            }
        }
        file.write_all(&end_mark(None))?;
        let started = Instant::now();
        let report = Command::new(env!("CARGO_BIN_EXE_podpath")).arg("report").arg(file.path()).output()?;
        anyhow::ensure!(report.status.success(), "it ended with {}", report.status);
        let each = sizes[1..].iter().sum::<u64>() / CHANGES;
        println!("{case:<25} {:<12} {each:<15} {:.2}", sizes[0], started.elapsed().as_secs_f64());
    }
    Ok(())
}

fn events() -> anyhow::Result<()> {
    println!("events      bytes each  format  seconds  events a second  peak memory so far");
    for wanted in [1_000_000, 3_000_000, 10_000_000] {
        let (mut file, mut chunker, mut traffic) =
            (tempfile::NamedTempFile::new()?, Chunker::default(), Traffic::new(1000, false));
        file.write_all(&preamble(&[Header::default()]))?;
        let (mut records, mut events) = (Traffic::state(), 0u64);
        while events < wanted {
            events += records.iter().filter(|record| record.is_event()).count() as u64;
            records.iter().filter_map(|record| chunker.push(record)).try_for_each(|sealed| file.write_all(&sealed))?;
            records = traffic.tick();
        }
        file.write_all(&[chunker.flush().unwrap_or_default(), end_mark(None)].concat())?;
        let each = file.as_file().metadata()?.len() as f64 / events as f64;
        for format in ["text", "json"] {
            let mut seconds = f64::INFINITY;
            // Other work on the host can only slow a run down, so the best run counts.
            for _ in 0..3 {
                let started = Instant::now();
                let status = Command::new(env!("CARGO_BIN_EXE_podpath"))
                    .args(["report", "--format", format])
                    .arg(file.path())
                    .stdout(Stdio::null())
                    .status()?;
                anyhow::ensure!(status.code() == Some(1), "it should have found the drops, and ended with {status}");
                seconds = seconds.min(started.elapsed().as_secs_f64());
            }
            let mebibytes = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss() / 1024;
            println!(
                "{events:<11} {each:<11.1} {format:<7} {seconds:<8.2} {:<16.0} {mebibytes} MiB",
                events as f64 / seconds
            );
        }
    }
    Ok(())
}
