//! The one loop of every command that traces or examines nodes.
//!
//! Each record goes from the source to the recorder and the analysis. The analysis's demands go back to the source,
//! and its findings on to a consumer.

use std::time::Duration;

use anyhow::Result;
use podpath_analysis::Cluster;
use podpath_recording::{Limits, Output, Recorder};
use tokio::time::timeout;

use super::source::Source;

/// What a command does with the analysis.
pub trait Consumer {
    /// It is updated at least this often, even if no record comes.
    const UPDATE_INTERVAL: Duration = Duration::from_millis(250);

    /// Lends the analysis, which the TUI shares with its own thread.
    fn with_cluster<T>(&mut self, work: impl FnOnce(&mut Cluster) -> T) -> T;

    /// Called after each read.
    fn update(&mut self, session: &mut Session) -> Result<()>;
}

/// How a session is recorded.
pub struct Recording {
    /// `None` keeps the records in memory, to be saved later.
    pub output: Option<Output>,
    pub limits: Limits,
}

pub struct Session {
    pub source: Box<dyn Source>,
    pub recorder: Option<Recorder>,
}

impl Session {
    pub fn new(source: Box<dyn Source>, recording: Option<Recording>) -> Result<Self> {
        let recorder = match recording {
            Some(Recording { output, limits }) => Some(Recorder::new(&source.headers(), output, limits)?),
            None => None,
        };
        Ok(Self { source, recorder })
    }

    /// Runs until the source has ended or `is_done` returns true. Nothing is lost if the future is dropped early.
    pub async fn run<C: Consumer>(
        &mut self,
        consumer: &mut C,
        mut is_done: impl FnMut(&Self, &C) -> bool,
    ) -> Result<()> {
        loop {
            consumer.with_cluster(|cluster| self.read(cluster))?;
            // Outside `with_cluster`, so that a slow disk does not hold the screen up.
            if let Some(recorder) = &mut self.recorder {
                recorder.write()?;
            }
            consumer.update(self)?;
            if is_done(self, consumer) || self.source.has_ended() {
                return Ok(());
            }
            if let Ok(ready) = timeout(C::UPDATE_INTERVAL, self.source.ready()).await {
                ready?;
            }
            // Under load the source is always ready, and signals must still get their turn.
            tokio::task::yield_now().await;
        }
    }

    /// One turn of the loop, without waiting.
    pub fn read(&mut self, cluster: &mut Cluster) -> Result<()> {
        self.source.read(&mut |node, record| {
            if let Some(recorder) = &mut self.recorder {
                recorder.push(node, &record);
            }
            cluster.apply(node, &record);
        })?;
        if let Some(recorder) = &mut self.recorder {
            cluster.sum_connections(recorder, false);
            cluster.trim_rings(recorder);
        }
        self.source.serve(cluster);
        Ok(())
    }
}
