//! `podpath record`.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use podpath_analysis::counted;
use podpath_recording::Limits;

use super::{
    Common, Exit, flows,
    lines::Lines,
    notice, parse_duration,
    session::{self, Saving},
    ticker::stop_if,
};

/// With `--until-finding`, what follows the failure is recorded for this long.
const AFTERMATH: Duration = Duration::from_secs(2);
const MIN_BYTES: u64 = 10_000;

#[derive(Args)]
#[command(mut_arg("output", |output| output.required(true)))]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    saving: Saving,
    /// Stop at this size, or with --ring drop the oldest records
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "25MB")]
    max_size: u64,
    /// Keep only about this much of the past, and go on for ever
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    ring: Option<Duration>,
    /// Stop soon after the first failure
    #[arg(long)]
    until_finding: bool,
    #[command(flatten)]
    flows: flows::Options,
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    let size = text.trim().parse::<ByteSize>().ok().map(|size| size.as_u64());
    size.filter(|&bytes| bytes >= MIN_BYTES).ok_or("give a size such as 500kB, 25MB or 1GiB, of at least 10kB")
}

pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    let output = options.saving.prepare()?.context("give -o FILE")?;
    ensure!(options.ring.is_none() || !output.is_stream, "--ring rewrites its file, so -o must name one");
    let format = (!output.is_stdout()).then_some(common.format);
    let room = Limits { bytes: options.max_size, window: options.ring };
    let (session, cluster, mut ticker) = options.flows.start(common, Some((Some(output), room)), false)?;
    let (mut lines, mut progress, mut first_failure) = (Lines::new(session, cluster, format), Progress::new(), None);
    let recorded = ticker.run(options.flows.duration, || {
        lines.poll()?;
        progress.show(&lines);
        first_failure = first_failure.or((options.until_finding && lines.failures > 0).then(Instant::now));
        let is_full = lines.session.recorder.as_ref().is_some_and(|recorder| recorder.is_full);
        stop_if(is_full || first_failure.is_some_and(|time| time.elapsed() >= AFTERMATH))
    });
    progress.clear();
    let recorded = recorded.and_then(|()| lines.finish(&mut ticker));
    let mut recorder = lines.session.recorder.take().expect("it was started with one");
    recorded
        .and_then(|()| recorder.finish())
        .context("the recording has stopped, and holds all but its last second")?;
    if recorder.is_full {
        // The plugin applies the other filters after it has recorded.
        let filter = if common.is_plugin { "--host, --port" } else { "A filter" };
        notice(format_args!(
            "stopped at the size limit of {}. {filter}, --ring or --max-size makes it last",
            ByteSize(room.bytes).display().si()
        ));
    }
    let output = recorder.output().expect("it was started with one");
    session::say_written(
        output,
        &format!("{:.0?}, {}", progress.started.elapsed(), counted(lines.failures as u32, "failure")),
    );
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

    fn show(&mut self, lines: &Lines) {
        let interval = Duration::from_millis(if self.is_in_place { 250 } else { 5000 });
        let Some(recorder) = lines.session.recorder.as_ref().filter(|_| self.last_shown.elapsed() >= interval) else {
            return;
        };
        self.last_shown = Instant::now();
        let text = format!(
            "recording: {} s, {} events, {}, {}",
            self.started.elapsed().as_secs(),
            recorder.events,
            ByteSize(recorder.output().map_or(0, |output| output.written)).display().si(),
            counted(lines.failures as u32, "failure"),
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
