//! `podpath report`.

use std::{
    io::{self, BufWriter, IsTerminal, Read, Seek, Write},
    path::PathBuf,
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use podpath_analysis::{
    FlowSummary,
    playback::{Report, Timeline},
};
use podpath_recording::{Ending, MAX_NODES, Recording};
use podpath_view as view;

use super::{Common, Exit, Format, answer, notice, print};

const FLOWS_IN_MEMORY_BYTES: usize = 8 << 20;

#[derive(Args)]
pub struct Files {
    /// Recordings, or - for stdin. Those of several nodes are joined
    #[arg(required = true, value_name = "FILE")]
    pub paths: Vec<PathBuf>,
}

impl Files {
    /// Each file's nodes.
    pub fn open(&self) -> Result<Vec<Vec<Recording>>> {
        ensure!(self.paths.len() <= MAX_NODES, "give at most {MAX_NODES} recordings");
        let open = |path: &PathBuf| Recording::open(path).with_context(|| format!("cannot read {}", path.display()));
        self.paths.iter().map(open).collect()
    }

    /// A file that is given twice, or with a copy of itself, counts once.
    pub fn line_up(&mut self) -> Result<Timeline> {
        let mut seen = std::collections::HashSet::new();
        let files = self.open()?.into_iter().zip(std::mem::take(&mut self.paths));
        let opened = files.flat_map(|(parts, path)| parts.into_iter().map(move |part| (part, path.clone())));
        let is_new = |(recording, _): &(Recording, _)| {
            seen.insert((recording.header.node.clone(), recording.header.clock.unix_nanoseconds, recording.first_tick))
        };
        let recordings;
        (recordings, self.paths) = opened.filter(is_new).unzip();
        ensure!(self.paths.len() <= MAX_NODES, "the files have more than {MAX_NODES} nodes");
        Ok(Timeline::new(recordings)?)
    }
}

/// JSON lists the flows after the findings, which are known last.
fn spool(batches: mpsc::Receiver<Vec<FlowSummary>>) -> io::Result<impl Read> {
    let mut file = BufWriter::new(tempfile::spooled_tempfile(FLOWS_IN_MEMORY_BYTES));
    for (index, flow) in batches.into_iter().flatten().enumerate() {
        write!(file, "{}\n    {}", if index == 0 { "" } else { "," }, view::json::line(&flow))?;
    }
    file.rewind()?;
    Ok(file.into_inner()?)
}

pub fn run(mut files: Files, common: &Common) -> Result<Exit> {
    ensure!(
        common.format != Format::Pcapng || !io::stdout().is_terminal(),
        "pcapng is binary. Send it to a file, or to `tshark -r -`"
    );
    let timeline = files.line_up()?;
    let (sender, batches) = mpsc::sync_channel(4);
    let spooler = thread::spawn(|| spool(batches));
    // If it has failed, its result says why.
    let mut send = |flows| _ = sender.send(flows);
    let report = Report::read(&timeline, if common.format == Format::Json { Some(&mut send) } else { None })?;
    drop(sender);
    let spooled = spooler.join().expect("it does not panic");
    let mut flows = spooled.context("cannot keep the list of flows in a temporary file; set TMPDIR")?;
    for (path, about) in files.paths.iter().zip(&report.recordings) {
        view::about::ending_note(about.ending, about.seconds)
            .into_iter()
            .for_each(|note| notice(format_args!("{}: {note}", path.display())));
    }
    let mut stdout = BufWriter::new(io::stdout());
    let written = match common.format {
        Format::Text => print(&view::text::report(&report, answer::width(), common.verbose)).map(drop),
        Format::Markdown => print(&view::markdown::report(&report)).map(drop),
        Format::Json => {
            view::json::report(&report, &mut flows, &mut stdout).and_then(|()| stdout.flush()).map_err(Into::into)
        }
        Format::Pcapng => view::pcapng::write(&timeline, &report, stdout),
    };
    let is_unread = |error: &anyhow::Error| {
        error.root_cause().downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    written.or_else(|error| if is_unread(&error) { Ok(()) } else { Err(error.context("cannot write the report")) })?;
    Ok(match answer::exit(report.findings.iter().map(|reported| &*reported.finding)) {
        Exit::Healthy if report.recordings.iter().any(|about| about.ending == Ending::Damaged) => Exit::CannotTell,
        exit => exit,
    })
}
