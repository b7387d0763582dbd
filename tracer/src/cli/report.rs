//! `podpath report`.

use std::{
    io::{self, BufWriter, IsTerminal, Read, Seek, Write},
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use podpath_analysis::{FlowSummary, playback::Report};
use podpath_recording::Ending;
use podpath_view as view;

use super::{Common, Exit, Format, answer, files::Files, filter::FilterFlags, notice, print};

const FLOWS_IN_MEMORY_BYTES: usize = 8 << 20;
const OUTPUT_BUFFER_BYTES: usize = 128 << 10;

/// Holds the flows in a temporary file, since JSON lists them after the findings, and those are known last.
fn spool(batches: mpsc::Receiver<Vec<FlowSummary>>) -> io::Result<impl Read> {
    let mut file = tempfile::spooled_tempfile(FLOWS_IN_MEMORY_BYTES);
    for flows in batches {
        file.write_all(view::json::flow_lines(&flows).as_bytes())?;
    }
    file.rewind()?;
    Ok(file)
}

#[derive(Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    filter: FilterFlags,
}

pub fn run(options: &Options, common: &Common) -> Result<Exit> {
    ensure!(
        common.format != Format::Pcapng || !io::stdout().is_terminal(),
        "pcapng is binary. Send it to a file, or to `tshark -r -`"
    );
    let filter = options.filter.parse(&common.namespace)?.unchecked();
    let filter = filter.context("in a recording, --pod takes a pod's name or its address")?;
    let (mut timeline, paths) = options.files.line_up()?;
    timeline.filter = filter;
    let (sender, batches) = mpsc::sync_channel(4);
    let spooler = thread::spawn(|| spool(batches));
    // Sending fails only if the spooler has failed, and its result then says why.
    let mut send = |flows| _ = sender.send(flows);
    let report = Report::read(&timeline, if common.format == Format::Json { Some(&mut send) } else { None })?;
    drop(sender);
    ensure!(
        timeline.filter.is_empty() || !report.flows.is_empty() || !report.findings.is_empty(),
        "no flow in the recording matches {}. Without a filter, --format json lists them all",
        timeline.filter
    );
    let spooled = spooler.join().expect("it does not panic");
    let mut flows = spooled.context("cannot keep the list of flows in a temporary file; set TMPDIR")?;
    for (path, about) in paths.iter().zip(&report.recordings) {
        view::about::ending_note(about.ending, about.seconds)
            .into_iter()
            .for_each(|note| notice(format_args!("{}: {note}", path.display())));
    }
    let mut stdout = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout());
    let written = match common.format {
        Format::Text => print(&view::text::report(&report, answer::width(), common.verbose)).map(drop),
        Format::Markdown => print(&view::markdown::report(&report)).map(drop),
        Format::Json => {
            view::json::report(&report, &mut flows, &mut stdout).and_then(|()| stdout.flush()).map_err(Into::into)
        }
        Format::Pcapng => view::pcapng::write(&timeline, &report, stdout),
        Format::Junit => unreachable!("only `check` is given that format"),
    };
    let is_broken_pipe = |error: &anyhow::Error| {
        error.root_cause().downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    written
        .or_else(|error| if is_broken_pipe(&error) { Ok(()) } else { Err(error.context("cannot write the report")) })?;
    Ok(match answer::exit(report.findings.iter().map(|reported| &*reported.finding)) {
        Exit::Healthy if report.recordings.iter().any(|about| about.ending == Ending::Damaged) => Exit::CannotTell,
        exit => exit,
    })
}
