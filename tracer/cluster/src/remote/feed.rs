//! One node's records, as they come from its pod.

use std::{
    io::Read,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow};
use podpath_model::{Header, Record, Time, spec::Briefing};
use podpath_recording::{Ending, Reader, StopReason};
use tokio::{
    runtime::Handle,
    sync::{Notify, mpsc, oneshot, watch},
    task::JoinHandle,
};
use tokio_util::io::SyncIoBridge;

use crate::launch::{AgentPod, RemoteProcess};

/// Batches that wait for the other nodes. Beyond this the node is held back, and counts the events that it loses.
const MAX_WAITING_BATCHES: usize = 2000;

enum Message {
    /// The records up to a tick, or up to the end.
    Batch(Vec<Record>),
    /// With podpath's error message, unless the recording was whole.
    Ended(Option<String>),
}

/// What the first blocks of a recording tell.
struct Start {
    header: Header,
    first_tick: Time,
    latest_tick: Time,
}

pub struct Feed {
    /// Its wall clock is this machine's, so that nodes with wrong clocks still line up.
    pub header: Header,
    pub first_tick: Time,
    /// Why podpath ended early on the node, until that has been reported.
    pub error: Option<String>,
    pub pod: AgentPod,
    messages: mpsc::Receiver<Message>,
    next_batch: Vec<Record>,
    latest_tick: Time,
    last_heard: Instant,
    has_all_batches: bool,
    stop: Option<oneshot::Sender<()>>,
}

impl Feed {
    /// Returns once podpath is tracing on the node. `arrivals` is notified whenever more records have come.
    ///
    /// The arguments must make podpath write a recording to stdout.
    pub async fn start(
        pod: AgentPod,
        arguments: Vec<String>,
        briefing: watch::Receiver<Briefing>,
        arrivals: Arc<Notify>,
    ) -> Result<Self> {
        let launched = SystemTime::now();
        let RemoteProcess { stdout, stop, last_message } = pod.container.start_podpath(&arguments, briefing).await?;
        let (start_sender, start) = oneshot::channel();
        let (sender, mut messages) = mpsc::channel(MAX_WAITING_BATCHES);
        let stdout = SyncIoBridge::new(stdout);
        // The reader of recordings blocks, and unpacking takes CPU time.
        tokio::task::spawn_blocking(move || {
            decode(stdout, last_message, start_sender, |message| {
                let is_received = sender.blocking_send(message).is_ok();
                arrivals.notify_one();
                is_received
            });
        });
        let Start { mut header, first_tick, latest_tick } = start.await??;

        // podpath started after it was launched, and has run for at least as long as its latest tick says. The middle
        // of that range needs no clock of the node's.
        let elapsed = launched.elapsed().unwrap_or_default();
        let max_error = elapsed.saturating_sub(latest_tick.since(Time::default())) / 2;
        let started = (launched + max_error).duration_since(SystemTime::UNIX_EPOCH)?;
        header.clock.unix_nanoseconds = started.as_nanos() as u64;
        header.clock.max_error_milliseconds = Some(max_error.as_millis() as u32 + 1);

        let next_batch = match messages.recv().await.context("the node's records broke off")? {
            Message::Batch(batch) => batch,
            Message::Ended(_) => unreachable!("the first tick ends a batch"),
        };
        Ok(Self {
            header,
            first_tick,
            error: None,
            pod,
            messages,
            next_batch,
            latest_tick,
            last_heard: Instant::now(),
            has_all_batches: false,
            stop: Some(stop),
        })
    }

    /// Waits for podpath to end, and returns all its records.
    pub async fn collect(mut self) -> Result<(Header, Vec<Record>)> {
        while let Some(message) = self.messages.recv().await {
            match message {
                Message::Batch(batch) => self.next_batch.extend(batch),
                Message::Ended(Some(error)) => return Err(anyhow!(error)),
                Message::Ended(None) => break,
            }
        }
        Ok((self.header, self.next_batch))
    }

    /// Asks podpath to stop. Its last records are still to come.
    pub fn stop(&mut self) {
        self.stop = None;
    }

    pub fn has_ended(&self) -> bool {
        self.has_all_batches && self.next_batch.is_empty()
    }

    pub(super) fn silence(&self) -> Duration {
        self.last_heard.elapsed()
    }

    /// Adds a record of the plugin's own just ahead of the next tick, and so after the node's first records.
    pub fn insert(&mut self, record: Record) {
        self.next_batch.insert(self.next_batch.len().saturating_sub(1), record);
    }

    /// The time at which the next batch ends. `None` if that batch has not come.
    pub(super) fn next_time(&mut self) -> Option<Time> {
        while self.next_batch.is_empty() {
            match self.messages.try_recv().ok()? {
                Message::Batch(batch) => self.next_batch = batch,
                Message::Ended(error) => {
                    self.has_all_batches = true;
                    self.error = error;
                }
            }
            self.last_heard = Instant::now();
        }
        if let Some(tick) = self.next_batch.last().and_then(Record::tick) {
            self.latest_tick = tick;
        }
        Some(self.latest_tick)
    }

    pub(super) fn take_batch(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.next_batch)
    }
}

/// Reads a recording to its end, or until `send` returns false.
fn decode(
    stdout: impl Read + Send + 'static,
    last_message: JoinHandle<String>,
    start_sender: oneshot::Sender<Result<Start>>,
    send: impl Fn(Message) -> bool,
) {
    let error = || Handle::current().block_on(last_message).unwrap_or_default();
    let Some((start, first_records, mut reader)) = read_start(stdout) else {
        let _ = start_sender.send(Err(anyhow!(error())));
        return;
    };
    let _ = start_sender.send(Ok(start));
    let mut batch = Vec::new();
    for record in first_records.into_iter().chain(&mut reader) {
        let is_tick = record.tick().is_some();
        batch.push(record);
        if is_tick && !send(Message::Batch(std::mem::take(&mut batch))) {
            return;
        }
    }
    if send(Message::Batch(batch)) {
        let ended_well = reader.ending == Some(Ending::Whole) && reader.stop_reason() != Some(StopReason::Error);
        send(Message::Ended((!ended_well).then(error)));
    }
}

/// Reads to the end of the first block that has a tick. `None` if podpath ends before that.
fn read_start(stdout: impl Read + Send + 'static) -> Option<(Start, Vec<Record>, Reader)> {
    let mut reader = Reader::new(stdout, 0).ok()?;
    let mut records = Vec::new();
    let mut ticks = Vec::new();
    while ticks.is_empty() || !reader.is_between_blocks() {
        let record = reader.next()?;
        ticks.extend(record.tick());
        records.push(record);
    }
    let start = Start { header: reader.headers[0].clone(), first_tick: ticks[0], latest_tick: *ticks.last()? };
    Some((start, records, reader))
}
