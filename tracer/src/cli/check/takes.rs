//! Keeps each trace that `check` makes, and writes them all as one recording.

use std::{cell::RefCell, rc::Rc};

use anyhow::Result;
use podpath_analysis::Cluster;
use podpath_model::{Header, Record};
use podpath_recording::{Limits, MAX_NODES, Output, Recorder, StopReason};

use crate::cli::{
    notice,
    saving::{ATTACHMENT_BYTES, say_written},
    source::{Ready, Source},
};

/// A take is one node's records of one trace, so a node can have several.
pub struct Takes {
    output: Option<Output>,
    headers: Vec<Header>,
    records: Rc<RefCell<Vec<(usize, Record)>>>,
}

/// Passes a source's records on, and keeps a copy.
struct Kept {
    source: Box<dyn Source>,
    first_take: usize,
    records: Rc<RefCell<Vec<(usize, Record)>>>,
}

impl Takes {
    pub fn new(output: Option<Output>) -> Self {
        Self { output, headers: Vec::new(), records: Rc::default() }
    }

    /// How many more are kept.
    pub fn room(&self) -> usize {
        if self.output.is_some() { MAX_NODES - self.headers.len() } else { 0 }
    }

    pub fn go_to_stdout(&self) -> bool {
        self.output.as_ref().is_some_and(Output::is_stdout)
    }

    pub fn keep(&mut self, source: Box<dyn Source>) -> Box<dyn Source> {
        let (first_take, headers) = (self.headers.len(), source.headers());
        if headers.len() > self.room() {
            return source;
        }
        self.headers.extend(headers);
        Box::new(Kept { source, first_take, records: self.records.clone() })
    }

    pub fn save(self) -> Result<()> {
        let Some(output) = self.output else { return Ok(()) };
        if self.headers.is_empty() {
            notice("no node could be read, so there is no recording");
            return Ok(());
        }
        let mut recorder = Recorder::new(&self.headers, Some(output), Limits::of(ATTACHMENT_BYTES))?;
        for (take, record) in self.records.take() {
            recorder.push(take, &record);
        }
        recorder.finish(StopReason::Answer)?;
        say_written(recorder.output().expect("it was started with one"), &format!("{} events", recorder.events));
        Ok(())
    }
}

impl Source for Kept {
    fn headers(&self) -> Vec<Header> {
        self.source.headers()
    }

    fn cluster(&self) -> Cluster {
        self.source.cluster()
    }

    fn ready(&mut self) -> Ready<'_> {
        self.source.ready()
    }

    fn read(&mut self, sink: &mut dyn FnMut(usize, Record)) -> Result<()> {
        self.source.read(&mut |node, record| {
            self.records.borrow_mut().push((self.first_take + node, record.clone()));
            sink(node, record);
        })
    }

    fn serve(&mut self, cluster: &mut Cluster) {
        self.source.serve(cluster);
    }

    fn has_ended(&self) -> bool {
        self.source.has_ended()
    }
}
