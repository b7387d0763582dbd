//! One node's records, as they come from its pod.

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, anyhow};
use podpath_model::{Header, Record, Time};
use podpath_recording::{Ending, Reader};
use tokio::sync::watch;

use crate::{api::RUNTIME, launch::AgentPod};

/// Batches that wait for the other nodes. Beyond this the node is held back, and counts what it then loses.
const MAX_WAITING: usize = 2000;

enum Message {
    /// Up to a tick, or to the end.
    Batch(Vec<Record>),
    /// With podpath's complaint, unless it ended well.
    Ended(Option<String>),
}

pub struct Feed {
    /// Its clock is this machine's.
    pub header: Header,
    pub first_tick: Time,
    /// Why it ended early, until somebody has said so.
    pub complaint: Option<String>,
    pub outpost: AgentPod,
    messages: mpsc::Receiver<Message>,
    next: Vec<Record>,
    latest: Time,
    last_heard: Instant,
    is_over: bool,
    stop: watch::Sender<()>,
}

impl Feed {
    /// Returns once podpath traces there. The arguments must make it write a recording to stdout.
    pub fn start(outpost: AgentPod, arguments: &[String]) -> Result<Self> {
        let ((stop, stopped), launched) = (watch::channel(()), SystemTime::now());
        let (stdout, complaint) = outpost.podpath(arguments, stopped)?;
        let complain = || RUNTIME.block_on(complaint).unwrap_or_default();
        let Ok(mut reader) = Reader::new(stdout, 0) else { return Err(anyhow!(complain())) };
        let (mut first, mut ticks) = (Vec::new(), None);
        while ticks.is_none() || !reader.is_between_blocks() {
            let Some(record) = reader.next() else { return Err(anyhow!(complain())) };
            ticks = record.tick().map(|time| (ticks.map_or(time, |(first, _)| first), time)).or(ticks);
            first.push(record);
        }
        // podpath started after it was launched, and at least this long ago. That needs no clock of the node's.
        let (first_tick, latest) = ticks.unwrap_or_default();
        let doubt = launched.elapsed().unwrap_or_default().saturating_sub(latest.since(Time::default())) / 2;
        let mut header = reader.headers[0].clone();
        header.clock.unix_nanoseconds = (launched + doubt).duration_since(SystemTime::UNIX_EPOCH)?.as_nanos() as u64;
        header.clock.max_error_milliseconds = Some(doubt.as_millis() as u32 + 1);

        let (sender, messages) = mpsc::sync_channel(MAX_WAITING);
        thread::spawn(move || {
            let mut batch = Vec::new();
            for record in first.into_iter().chain(&mut reader) {
                if batch.push_mut(record).tick().is_some() {
                    sender.send(Message::Batch(std::mem::take(&mut batch))).ok()?;
                }
            }
            sender.send(Message::Batch(batch)).ok()?;
            sender.send(Message::Ended((reader.ending != Some(Ending::Whole)).then(complain))).ok()
        });
        let next = Vec::new();
        let mut feed = Self {
            header,
            first_tick,
            complaint: None,
            outpost,
            messages,
            next,
            latest,
            last_heard: Instant::now(),
            is_over: false,
            stop,
        };
        if let Ok(Message::Batch(batch)) = feed.messages.recv() {
            feed.next = batch;
        }
        Ok(feed)
    }

    /// Waits for all its records.
    pub fn drain(mut self) -> Result<(Header, Vec<Record>)> {
        for message in &self.messages {
            match message {
                Message::Batch(batch) => self.next.extend(batch),
                Message::Ended(Some(complaint)) => return Err(anyhow!(complaint)),
                Message::Ended(None) => break,
            }
        }
        Ok((self.header, self.next))
    }

    pub fn stop(&self) {
        self.stop.send_replace(());
    }

    pub fn has_ended(&self) -> bool {
        self.is_over && self.next.is_empty()
    }

    pub(super) fn silence(&self) -> Duration {
        self.last_heard.elapsed()
    }

    /// Ahead of the next tick, and so after the node's own first records.
    pub fn add_to_state(&mut self, record: Record) {
        self.next.insert(self.next.len().saturating_sub(1), record);
    }

    /// Up to when the next batch reaches, if it has come.
    pub(super) fn next_time(&mut self) -> Option<Time> {
        while self.next.is_empty() {
            match self.messages.try_recv().ok()? {
                Message::Batch(batch) => self.next = batch,
                Message::Ended(complaint) => (self.is_over, self.complaint) = (true, complaint),
            }
            self.last_heard = Instant::now();
        }
        self.latest = self.next.last().and_then(Record::tick).unwrap_or(self.latest);
        Some(self.latest)
    }

    pub(super) fn take_next(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.next)
    }
}
