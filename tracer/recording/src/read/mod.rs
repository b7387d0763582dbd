//! Reads a recording of any format as far as it is sound.

mod blocks;
mod error;
mod file;
mod records;

use std::{io::Read, sync::Arc};

pub use error::{ReadError, Refusal};
pub use file::Recording;
use podpath_model::{Header, Record};

use self::{blocks::Blocks, error::Halt, records::Records};
use crate::{Budget, Ending, StopReason, wire::Entry};

/// Each takes a thread, and each pair is compared.
pub const MAX_NODES: usize = 100;

/// One node's records, in order.
pub struct Reader {
    pub headers: Vec<Header>,
    /// `None` while there is more.
    pub ending: Option<Ending>,
    /// Known at the end of a whole file, from format 3 on.
    pub stop_reason: Option<StopReason>,
    refusal: Option<Refusal>,
    blocks: Blocks,
    records: Records,
}

impl Reader {
    /// For a stream, which has a memory limit of its own. `part` is the node's position among the headers.
    pub fn new(input: impl Read + Send + 'static, part: usize) -> Result<Self, ReadError> {
        Self::within(input, None, part, &Arc::default())
    }

    fn within(
        input: impl Read + Send + 'static,
        file_bytes: Option<u64>,
        part: usize,
        budget: &Arc<Budget>,
    ) -> Result<Self, ReadError> {
        let (blocks, preamble) = Blocks::open(input, file_bytes, part, budget)?;
        let mut records = Records::new(blocks.format, budget);
        records.skipped = preamble.skipped;
        Ok(Self { headers: preamble.headers, ending: None, stop_reason: None, refusal: None, blocks, records })
    }

    /// How many entries, fields and variants it has passed that only a newer podpath understands.
    pub fn skipped(&self) -> u64 {
        self.records.skipped
    }

    /// Call it when the records have ended. It fails if they ended because the file is past a limit.
    pub fn check(&self) -> Result<(), Refusal> {
        self.refusal.map_or(Ok(()), Err)
    }

    /// Whether it has stopped counting replaced state since the last call. A caller that queues records must then let
    /// the queue empty, or the memory limit does not hold.
    pub fn take_has_released(&mut self) -> bool {
        std::mem::take(&mut self.records.has_released)
    }

    pub fn is_between_blocks(&self) -> bool {
        self.blocks.is_used_up()
    }

    fn read_record(&mut self) -> Result<Record, Halt> {
        loop {
            while self.blocks.is_used_up() {
                self.blocks.advance()?;
                self.records.begin_block();
            }
            let (entry, length) = self.records.next(self.blocks.rest())?;
            self.blocks.consume(length);
            match entry {
                Entry::Record(record) => return Ok(record),
                Entry::Stop(reason) => self.stop_reason = Some(reason),
                Entry::Nothing => {}
            }
        }
    }
}

impl Iterator for Reader {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        if self.ending.is_some() {
            return None;
        }
        match self.read_record() {
            Ok(record) => return Some(record),
            Err(Halt::Ended(ending)) => self.ending = Some(ending),
            Err(Halt::Refused(refusal)) => {
                self.ending = Some(Ending::Damaged);
                self.refusal = Some(refusal);
            }
        }
        None
    }
}
