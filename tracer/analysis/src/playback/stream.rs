//! One recording's records, which a thread of its own decodes ahead.

use std::{sync::mpsc, thread};

use podpath_model::{Record, Time};
use podpath_recording::{Ending, Reader, Refusal, StopReason};

use crate::prefetch::{prefetch, prefetch_counts};

const PREFETCHED_RECORDS: usize = 4;
const BATCH_RECORDS: usize = 2048;
const QUEUED_BATCHES: usize = 4;

/// What is known of a recording once all of it has been read.
#[derive(Clone, Copy)]
pub struct StreamEnd {
    pub ending: Ending,
    pub stop_reason: Option<StopReason>,
    pub skipped: u64,
    pub refusal: Option<Refusal>,
}

#[derive(Default)]
struct Batch {
    records: Vec<Record>,
    end: Option<StreamEnd>,
}

pub struct Stream {
    batches: mpsc::Receiver<Batch>,
    records: std::vec::IntoIter<Record>,
    /// The first tick and the latest so far, by its own clock.
    pub span: Option<(Time, Time)>,
    pub events: u64,
    pub end: Option<StreamEnd>,
    /// It comes after `batches`, because the thread ends only once that is dropped.
    _decoder: JoinOnDrop,
}

/// A reader counts against the memory limit until its thread has ended.
struct JoinOnDrop(Option<thread::JoinHandle<Option<()>>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}

impl Stream {
    pub(super) fn start(reader: Reader) -> Self {
        let (sender, batches) = mpsc::sync_channel(QUEUED_BATCHES);
        let decoder = JoinOnDrop(Some(thread::spawn(move || decode_ahead(reader, &sender))));
        Self { batches, records: Vec::new().into_iter(), span: None, events: 0, end: None, _decoder: decoder }
    }

    /// The time up to which its next records reach, as far as is known. `None` if it has no more.
    pub(super) fn next_time(&mut self) -> Option<Time> {
        while self.records.len() == 0 {
            let batch = self.batches.recv().ok()?;
            self.records = batch.records.into_iter();
            self.end = batch.end;
        }
        let tick = self.records.as_slice().iter().find_map(Record::tick);
        Some(tick.or(self.span.map(|(_, latest)| latest)).unwrap_or_default())
    }

    /// Stops after the next tick, or at the end of a batch. [`Self::next_time`] waits for the next batch.
    pub(super) fn take_until_tick(&mut self, mut take: impl FnMut(&Record)) {
        let records = self.records.as_slice();
        let tick = records.iter().position(|record| record.tick().is_some());
        let last = tick.unwrap_or(records.len().saturating_sub(1));
        for (position, record) in records.iter().enumerate().take(last + 1) {
            // The decoder's thread wrote the event, so it is not in this CPU's cache.
            if let Some(Record::Packet(event)) = records.get(position + PREFETCHED_RECORDS) {
                prefetch_counts(event);
                prefetch(&**event);
            }
            self.events += u64::from(record.is_event());
            take(record);
        }
        if let Some(Record::Tick(time)) = self.records.nth(last) {
            self.span = Some((self.span.map_or(time, |(first, _)| first), time));
        }
    }
}

/// Returns `None` if the stream was dropped first.
fn decode_ahead(mut reader: Reader, sender: &mpsc::SyncSender<Batch>) -> Option<()> {
    while reader.ending.is_none() {
        sender.send(read_batch(&mut reader)).ok()?;
        if reader.take_has_released() && reader.ending.is_none() {
            // The last of these gets into the queue only when the analysis is done with all that came before.
            for _ in 0..=QUEUED_BATCHES {
                sender.send(Batch::default()).ok()?;
            }
        }
    }
    Some(())
}

fn read_batch(reader: &mut Reader) -> Batch {
    let mut records = Vec::with_capacity(BATCH_RECORDS);
    // State can be large, so a batch ends with it.
    let is_small = |record: &Record| record.is_event() || record.tick().is_some();
    while records.len() < BATCH_RECORDS && reader.read_into(&mut records).is_some_and(is_small) {}
    let end = reader.ending.map(|ending| StreamEnd {
        ending,
        stop_reason: reader.stop_reason(),
        skipped: reader.skipped(),
        refusal: reader.check().err(),
    });
    Batch { records, end }
}
