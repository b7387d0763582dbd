//! What `why` and `doctor` share: they run a source to its end, and print its findings once.

use std::{
    fmt::Display,
    io::{self, IsTerminal},
    sync::Arc,
};

use anyhow::Result;
use podpath_analysis::{Cluster, Finding, Verdict};
use podpath_recording::{Limits, Output, Recorder, StopReason};
use ratatui::crossterm::terminal;

use super::{
    Exit, print,
    saving::{ATTACHMENT_BYTES, say_written},
    session::{Consumer, Recording, Session},
    source::Source,
};

/// Prose is hard to read in longer lines.
const MAX_WIDTH: u16 = 110;

/// The width to wrap text to.
pub fn width() -> usize {
    match io::stdout().is_terminal().then(terminal::size) {
        // A serial console, or a terminal that nobody has sized, reports 0.
        Some(Ok((columns @ 1.., _))) => columns.min(MAX_WIDTH).into(),
        _ => MAX_WIDTH.into(),
    }
}

/// The exit status that goes with these findings.
pub fn exit<'a>(findings: impl Iterator<Item = &'a Finding>) -> Exit {
    let mut exit = Exit::Healthy;
    for finding in findings {
        if finding.verdict.is_failure() {
            return Exit::Failure;
        }
        if finding.verdict == Verdict::Unknown {
            exit = Exit::CannotTell;
        }
    }
    exit
}

pub struct Answer {
    pub findings: Vec<Finding>,
    pub cluster: Cluster,
    /// Kept until the answer is printed, since detaching its probes takes a while.
    session: Session,
}

/// Leaves the findings in the analysis until the end.
struct Collector {
    cluster: Cluster,
    notify: fn(&dyn Display),
}

impl Consumer for Collector {
    fn with_cluster<T>(&mut self, work: impl FnOnce(&mut Cluster) -> T) -> T {
        work(&mut self.cluster)
    }

    fn update(&mut self, session: &mut Session) -> Result<()> {
        session.source.take_notices().iter().for_each(|notice| (self.notify)(notice));
        Ok(())
    }
}

impl Answer {
    /// `notify` gets the source's notices as they come.
    pub async fn collect(source: Box<dyn Source>, output: Option<Output>, notify: fn(&dyn Display)) -> Result<Self> {
        let limits = Limits::of(ATTACHMENT_BYTES);
        let mut collector = Collector { cluster: source.cluster(), notify };
        let mut session = Session::new(source, output.map(|output| Recording { output: Some(output), limits }))?;
        session.run(&mut collector, |_, _| false).await?;
        collector.cluster.finish();
        let findings = collector.cluster.take_news().into_iter().map(Arc::unwrap_or_clone).collect();
        Ok(Self { findings, cluster: collector.cluster, session })
    }

    /// Prints the text, unless the recording goes to stdout, and ends the recording.
    pub fn finish(mut self, text: &str) -> Result<Exit> {
        let recorder = &mut self.session.recorder;
        if !recorder.as_ref().and_then(Recorder::output).is_some_and(Output::is_stdout) {
            print(text)?;
        }
        if let Some(recorder) = recorder {
            recorder.finish(StopReason::Answer)?;
            let output = recorder.output().expect("it was started with one");
            say_written(output, &format!("{} events", recorder.events));
        }
        Ok(exit(self.findings.iter()))
    }
}
