//! The state records and ticks of the blocks that have left a ring. A failure is explained from the state of its time.

use podpath_model::{NodeState, Record, Time};

use super::BlockQueue;
use crate::{Chunker, container::unseal};

pub struct History {
    max_bytes: u64,
    chunker: Chunker,
    queue: BlockQueue,
    /// The state before the oldest block, once any has been dropped.
    base: Option<NodeState>,
}

impl History {
    pub fn new(max_bytes: u64) -> Self {
        Self { max_bytes, chunker: Chunker::default(), queue: BlockQueue::default(), base: None }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.blocks.is_empty()
    }

    pub fn has_older_than(&self, time: Time) -> bool {
        self.queue.has_older_than(time)
    }

    /// The time from which it knows the state.
    pub fn start(&self) -> Time {
        self.base.as_ref().map_or(Time::default(), |base| base.now)
    }

    pub fn add<'a>(&mut self, time: Time, records: impl Iterator<Item = &'a Record>) {
        let mut blocks: Vec<_> = records.filter_map(|record| self.chunker.push(record)).collect();
        blocks.extend(self.chunker.flush());
        blocks.into_iter().for_each(|sealed| self.queue.push(time, sealed));
    }

    pub fn trim(&mut self, window_start: Time) {
        while (self.has_older_than(window_start) || self.is_too_large())
            && let Some((_, records)) = self.queue.pop()
        {
            let base = self.base.get_or_insert_default();
            records.iter().for_each(|record| base.apply(record));
        }
    }

    /// The largest block is not counted. It holds the first whole ruleset, which would otherwise be in the base.
    fn is_too_large(&self) -> bool {
        let largest = || self.queue.blocks.iter().map(|(_, sealed)| sealed.len() as u64).max().unwrap_or(0);
        self.queue.bytes > self.max_bytes && self.queue.bytes - largest() > self.max_bytes
    }

    /// They add up to the state at the start of the ring's blocks, which are changes from it.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let mut state = self.queue.state.clone();
        let later = self.queue.blocks.iter().flat_map(move |(_, sealed)| unseal(sealed, &mut state));
        self.base.iter().flat_map(NodeState::records).chain(later)
    }
}
