//! Everything that `why` or `doctor` does and sees goes through here, to the analysis and to the recording.

use anyhow::Result;
use podpath_analysis::{Analysis, Cluster, Finding};
use podpath_model::{Filter, Header, ProbeStep, Record};
use podpath_node::live::NodeWatcher;
use podpath_recording::{Limits, Output, Recorder};

use crate::cli::{Common, Exit, answer, session, session::ATTACHMENT_BYTES};

pub struct ProbeSession {
    pub cluster: Cluster,
    recorder: Option<Recorder>,
}

impl ProbeSession {
    pub fn header(watcher: &NodeWatcher, output: Option<Output>) -> Option<(Vec<Header>, Output)> {
        output.map(|output| (vec![session::header(watcher, Filter::default())], output))
    }

    pub fn new(recording: Option<(Vec<Header>, Output)>) -> Result<Self> {
        Self::of_cluster(Analysis::default().into(), recording)
    }

    pub fn of_cluster(cluster: Cluster, recording: Option<(Vec<Header>, Output)>) -> Result<Self> {
        let room = Limits { bytes: ATTACHMENT_BYTES, window: None };
        let recorder = recording.map(|(headers, output)| Recorder::new(&headers, Some(output), room)).transpose()?;
        Ok(Self { cluster, recorder })
    }

    pub fn apply(&mut self, record: Record) {
        self.apply_at(0, record);
    }

    pub fn apply_at(&mut self, node: usize, record: Record) {
        session::apply(&mut self.recorder, &mut self.cluster, node, record);
    }

    pub fn note(&mut self, step: ProbeStep) {
        self.apply(Record::Probe(step));
    }

    pub fn write(&mut self) -> Result<()> {
        self.recorder.iter_mut().try_for_each(Recorder::write)
    }

    /// The finding about the latest attempt, once there is one.
    pub fn concluded(&self) -> Option<&Finding> {
        let probe_run =
            self.cluster.members[0].analysis.probe_run.as_ref().filter(|probe_run| !probe_run.is_waiting())?;
        Some(&probe_run.conclusions.last()?.finding)
    }

    pub fn answer(&mut self, common: &Common, is_list: bool) -> Result<Exit> {
        self.note(ProbeStep::Done);
        self.close(|findings| common.answer_why(findings, is_list))
    }

    /// Has the answer printed, unless the recording goes to stdout, and ends the recording.
    pub fn close(&mut self, print: impl FnOnce(&[Finding]) -> Result<Exit>) -> Result<Exit> {
        self.cluster.finish();
        let findings: Vec<_> = self.cluster.take_news().into_iter().map(std::sync::Arc::unwrap_or_clone).collect();
        let exit = match self.recorder.as_ref().and_then(Recorder::output) {
            Some(output) if output.is_stdout() => answer::exit(findings.iter()),
            _ => print(&findings)?,
        };
        if let Some(recorder) = &mut self.recorder {
            recorder.finish()?;
            recorder
                .output()
                .into_iter()
                .for_each(|output| session::say_written(output, &format!("{} events", recorder.events)));
        }
        Ok(exit)
    }
}
