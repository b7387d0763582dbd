//! `podpath record`.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use podpath_analysis::flow::REPLY_TIMEOUT_IN_TRANSIT;
use podpath_recording::{Limits, Recorder, StopReason};
use podpath_view::counted;

use super::{
    Common, Exit,
    flows::{self, Trace},
    lines::Lines,
    notice, parse_duration,
    plugin::Plugin,
    saving::{Saving, say_written},
    session::{Consumer, Recording, Session},
    signals::Ended,
};

/// With `--until-finding`, what follows the failure is recorded for this long.
const TIME_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A lost packet counts as a failure only after a wait, and the ring must still hold it when the recording stops.
const MIN_RING_UNTIL_FINDING: Duration =
    Duration::from_secs(REPLY_TIMEOUT_IN_TRANSIT.as_secs() + TIME_AFTER_FAILURE.as_secs() + 1);
const MIN_BYTES: u64 = 10_000;
const STOPPED: &str = "the recording has stopped, and holds all but its last second";

#[derive(Args)]
#[command(mut_arg("output", |output| output.required(true)))]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    saving: Saving,
    /// Stop at this size, or with --ring or --until-finding drop the oldest records
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "25MB")]
    max_size: u64,
    /// Keep only about this much of the past, and go on for ever
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    ring: Option<Duration>,
    /// Stop soon after the first failure
    #[arg(long)]
    until_finding: bool,
    /// Keep the packets of every connection. Otherwise, past 20 a second, those that end cleanly are only counted
    #[arg(long)]
    every_connection: bool,
    /// Keep the names in DNS queries. Otherwise only their types, codes and times are kept
    #[arg(long)]
    dns_names: bool,
    #[command(flatten)]
    flows: flows::Options,
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size = text.trim().parse::<ByteSize>().ok().map(|size| size.as_u64());
    size.filter(|&bytes| bytes >= MIN_BYTES).ok_or("give a size such as 500kB, 25MB or 1GiB, of at least 10kB")
}

pub async fn run(options: &Options, common: &Common, plugin: Option<&mut Plugin<'_>>) -> Result<Exit> {
    let output = options.saving.prepare()?.context("give -o FILE")?;
    let never_ends = options.ring.is_some() && !options.until_finding;
    ensure!(!(never_ends && output.is_stream), "--ring rewrites its file, so -o must name one");
    let format = (!output.is_stdout()).then_some(common.format);
    let window = match (options.ring, options.until_finding) {
        (ring, false) => ring,
        (ring, true) => Some(ring.map_or(Limits::ENDLESS, |ring| ring.max(MIN_RING_UNTIL_FINDING))),
    };
    let limits = Limits {
        bytes: options.max_size,
        window,
        sums_connections: !options.every_connection,
        keeps_dns_names: options.dns_names,
    };
    let recording = Recording { output: Some(output), limits };
    let Trace { mut session, cluster, mut signals, .. } =
        options.flows.start(common, plugin, Some(recording), options.flows.all).await?;

    let mut lines = Lines::new(cluster, format);
    let mut progress = Progress::new();
    let mut first_failure = None;
    let is_done = |session: &Session, lines: &Lines| {
        let recorder = session.recorder.as_ref().expect("it was started with one");
        progress.show(recorder, lines.failures);
        if options.until_finding && lines.failures > 0 {
            first_failure.get_or_insert_with(Instant::now);
        }
        recorder.is_full || first_failure.is_some_and(|time| time.elapsed() >= TIME_AFTER_FAILURE)
    };
    let ended = signals.run(options.flows.duration, session.run(&mut lines, is_done)).await;
    progress.clear();
    let reason = match ended {
        Ok(Ended::TimeUp) => StopReason::TimeUp,
        Ok(Ended::Finished(())) if first_failure.is_some() => StopReason::Finding,
        _ => StopReason::Signal,
    };
    let recorded = match ended {
        Ok(_) => lines.finish(&mut session, &mut signals).await,
        Err(error) => Err(error),
    };
    let mut recorder = session.recorder.take().expect("it was started with one");
    lines.with_cluster(|cluster| cluster.sum_connections(&mut recorder, true));
    let finished = recorder.finish(if recorded.is_ok() { reason } else { StopReason::Error });
    recorded.and(finished).context(STOPPED)?;

    // It is printed as no finding, since the recording would not give it.
    lines.tell_if_nothing_matched();
    if recorder.is_full {
        let limit = ByteSize(options.max_size).display().si();
        notice(format_args!("stopped at the size limit of {limit}. A filter, --ring or --max-size makes it last"));
    }
    let summary = format!("{:.0?}, {}", progress.started.elapsed(), counted(lines.failures as u32, "failure"));
    say_written(recorder.output().expect("it was started with one"), &summary);
    Ok(Exit::Healthy)
}

/// One line that is rewritten on a terminal, and otherwise a line now and then.
struct Progress {
    started: Instant,
    last_shown: Instant,
    is_in_place: bool,
}

impl Progress {
    fn new() -> Self {
        Self { started: Instant::now(), last_shown: Instant::now(), is_in_place: io::stderr().is_terminal() }
    }

    fn show(&mut self, recorder: &Recorder, failures: u64) {
        let interval = Duration::from_millis(if self.is_in_place { 250 } else { 5000 });
        if self.last_shown.elapsed() < interval {
            return;
        }
        self.last_shown = Instant::now();
        let text = format!(
            "recording: {} s, {} events, {}, {}",
            self.started.elapsed().as_secs(),
            recorder.events,
            ByteSize(recorder.output().map_or(0, |output| output.written)).display().si(),
            counted(failures as u32, "failure"),
        );
        // The cursor goes back to the start, so a finding's line covers this one.
        let _ = if self.is_in_place {
            write!(io::stderr(), "{text}; Ctrl-C ends it\x1b[K\r")
        } else {
            writeln!(io::stderr(), "{text}")
        };
    }

    fn clear(&self) {
        if self.is_in_place {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
