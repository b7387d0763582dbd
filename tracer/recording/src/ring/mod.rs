//! The recent past, kept in memory as sealed blocks.
//!
//! When traffic fills the ring before its window has passed, the oldest blocks are thinned: their state and ticks go to
//! the history, the events of failing flows are kept, and the other events are dropped.

mod flows;
mod history;

use std::{collections::VecDeque, time::Duration};

pub use flows::{FlowHealth, FlowStatus};
use podpath_model::{Record, Thinned, Time, Tuple};

use self::{flows::KeptFlows, history::History};
use crate::{Chunker, container::unseal, state::FileState};

/// Finds the flow that a packet with this tuple belonged to at this time.
pub type FindFlow<'a> = &'a dyn Fn(Tuple, Time) -> Option<FlowStatus>;

/// How many bytes of a file each part of a ring may take.
#[derive(Clone, Copy)]
pub struct RingSize {
    pub blocks: u64,
    pub history: u64,
    pub kept_flows: u64,
}

/// Sealed blocks, oldest first, each with the time at which it was sealed.
#[derive(Default)]
struct BlockQueue {
    blocks: VecDeque<(Time, Vec<u8>)>,
    bytes: u64,
    /// What the blocks that have been taken out add up to.
    state: FileState,
}

impl BlockQueue {
    fn push(&mut self, time: Time, sealed: Vec<u8>) {
        self.bytes += sealed.len() as u64;
        self.blocks.push_back((time, sealed));
    }

    fn has_older_than(&self, time: Time) -> bool {
        self.blocks.front().is_some_and(|(sealed_at, _)| *sealed_at < time)
    }

    fn pop(&mut self) -> Option<(Time, Vec<Record>)> {
        let (time, sealed) = self.blocks.pop_front()?;
        self.bytes -= sealed.len() as u64;
        Some((time, unseal(&sealed, &mut self.state)))
    }
}

pub struct Ring {
    window: Duration,
    max_bytes: u64,
    window_start: Time,
    recent: BlockQueue,
    history: History,
    kept: KeptFlows,
    thinned_until: Time,
}

impl Ring {
    pub fn new(window: Duration, size: RingSize) -> Self {
        Self {
            window,
            max_bytes: size.blocks,
            window_start: Time::default(),
            recent: BlockQueue::default(),
            history: History::new(size.history),
            kept: KeptFlows::new(size.kept_flows),
            thinned_until: Time::default(),
        }
    }

    pub fn push(&mut self, now: Time, sealed: Vec<u8>) {
        self.window_start = now.shifted(-i64::try_from(self.window.as_nanos()).unwrap_or(i64::MAX));
        self.recent.push(now, sealed);
    }

    fn must_evict(&self) -> bool {
        self.recent.bytes > self.max_bytes || self.recent.has_older_than(self.window_start)
    }

    pub fn needs_trimming(&self) -> bool {
        self.must_evict() || self.history.has_older_than(self.window_start)
    }

    /// Brings it back within its size and its window.
    pub fn trim(&mut self, find_flow: FindFlow) {
        while self.must_evict()
            && let Some((sealed_at, records)) = self.recent.pop()
        {
            self.history.add(sealed_at, records.iter().filter(|record| !record.is_event()));
            let is_in_window = sealed_at >= self.window_start;
            for record in records {
                if is_in_window || !record.is_event() {
                    self.kept.offer(record, find_flow);
                }
            }
            self.kept.make_room(find_flow);
            self.thinned_until = sealed_at;
        }
        self.history.trim(self.window_start);
        self.kept.forget_before(self.history.start());
    }

    /// Gives up the history and the kept flows.
    pub fn forget_thinned(&mut self) {
        self.history.trim(Time(u64::MAX));
        self.kept.forget_before(Time(u64::MAX));
    }

    /// `None` if it has all records from its start on.
    pub fn thinned(&self) -> Option<Thinned> {
        let thinned = Thinned { all_flows_from: self.thinned_until, failures_from: self.kept.complete_from() };
        (!self.history.is_empty()).then_some(thinned)
    }

    /// Appends its content as a node's blocks.
    pub fn write(&self, part: usize, file: &mut Vec<u8>) {
        let mut chunker = Chunker::of_part(part);
        let mut write = |record: &Record| file.extend(chunker.push(record).unwrap_or_default());
        let mut events = self.kept.events().into_iter().peekable();
        for record in self.history.records() {
            if let Record::Tick(time) = record {
                while let Some(event) = events.next_if(|event| event.previous_tick < time) {
                    write(&event.record);
                }
            }
            write(&record);
        }
        events.for_each(|event| write(&event.record));
        file.extend(chunker.flush().unwrap_or_default());
        self.recent.blocks.iter().for_each(|(_, sealed)| file.extend(sealed));
    }
}
