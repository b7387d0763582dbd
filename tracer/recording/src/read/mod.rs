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
use crate::{Budget, Ending, StopReason};

/// Each takes a thread, and each pair is compared.
pub const MAX_NODES: usize = 100;

/// One node's records, in order.
pub struct Reader {
    pub headers: Vec<Header>,
    /// `None` while there is more.
    pub ending: Option<Ending>,
    refusal: Option<Refusal>,
    blocks: Blocks,
    records: Records,
    /// Where the iterator takes its record from.
    single: Vec<Record>,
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
        Ok(Self { headers: preamble.headers, ending: None, refusal: None, blocks, records, single: Vec::new() })
    }

    /// How many entries, fields and variants it has passed that only a newer podpath understands.
    pub fn skipped(&self) -> u64 {
        self.records.skipped
    }

    /// Known at the end of a whole file, from format 3 on.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.records.stop_reason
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

    /// Adds the next record to `records`, and returns it. A record is large, and this saves moving it.
    pub fn read_into<'a>(&mut self, records: &'a mut Vec<Record>) -> Option<&'a Record> {
        let known = records.len();
        while self.ending.is_none() && records.len() == known {
            let Err(halt) = self.read_entry(records) else { continue };
            records.truncate(known);
            (self.ending, self.refusal) = match halt {
                Halt::Ended(ending) => (Some(ending), None),
                Halt::Refused(refusal) => (Some(Ending::Damaged), Some(refusal)),
            };
        }
        records.get(known)
    }

    fn read_entry(&mut self, records: &mut Vec<Record>) -> Result<(), Halt> {
        while self.blocks.is_used_up() {
            self.blocks.advance()?;
            self.records.begin_block();
        }
        let length = self.records.next(self.blocks.rest(), records)?;
        self.blocks.consume(length);
        Ok(())
    }
}

impl Iterator for Reader {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        let mut single = std::mem::take(&mut self.single);
        self.read_into(&mut single);
        self.single = single;
        self.single.pop()
    }
}
