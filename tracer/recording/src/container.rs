//! Writes the file's outer form: gzip members, each whole by itself, so that a file that is cut off loses only its last.

use std::{
    io::{Read, Write},
    time::Duration,
};

use flate2::{Compression, Crc, bufread::GzDecoder, write::GzEncoder};
use podpath_model::{Header, Record, Time};

use crate::{
    StopReason, header,
    memory::Meter,
    state::FileState,
    wire::{Decoder, Encoder, Input, Owner},
};

pub const MAGIC: &str = "podpath recording ";
pub const VERSION: u32 = 3;
/// A block's length and checksum.
pub const BLOCK_HEAD_BYTES: usize = 8;

/// A block is sealed when it has this much, or at the first tick that makes it this old.
const BLOCK_BYTES: usize = 256 << 10;
const BLOCK_TIME: Duration = Duration::from_millis(400);

fn gzip_member(parts: &[&[u8]]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::new(4));
    parts
        .iter()
        .try_for_each(|part| gzip.write_all(part))
        .and_then(|()| gzip.finish())
        .expect("a vector takes any length")
}

/// The start of a file with these nodes.
pub fn preamble(headers: &[Header]) -> Vec<u8> {
    gzip_member(&[format!("{MAGIC}{VERSION}\n{}\n", header::to_json(headers)).as_bytes()])
}

/// A block has a checksum besides gzip's, which is lost when a browser unpacks the file.
pub fn seal(block: &[u8]) -> Vec<u8> {
    let mut checksum = Crc::new();
    checksum.update(block);
    gzip_member(&[&(block.len() as u32).to_le_bytes(), &checksum.sum().to_le_bytes(), block])
}

/// The end of a whole file. A copy of a file in format 1 or 2 has no reason to give.
pub fn end_mark(reason: Option<StopReason>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(reason) = reason {
        let mut encoder = Encoder::default();
        encoder.stop(reason);
        bytes = seal(&[Owner::AllNodes.to_bytes(), encoder.take_block()].concat());
    }
    bytes.extend(seal(&[]));
    bytes
}

/// Turns one node's records into sealed blocks.
#[derive(Default)]
pub struct Chunker {
    /// The node's position among the file's headers.
    part: usize,
    encoder: Encoder,
    last_sealed: Time,
}

impl Chunker {
    pub fn of_part(part: usize) -> Self {
        Self { part, ..Self::default() }
    }

    /// Returns a block if this record completes one.
    pub fn push(&mut self, record: &Record) -> Option<Vec<u8>> {
        self.encoder.push(record);
        match *record {
            Record::Tick(time) if time.since(self.last_sealed) >= BLOCK_TIME => self.last_sealed = time,
            _ if self.encoder.length() >= BLOCK_BYTES => {}
            _ => return None,
        }
        self.flush()
    }

    pub fn flush(&mut self) -> Option<Vec<u8>> {
        if self.encoder.length() == 0 {
            return None;
        }
        Some(seal(&[Owner::Node(self.part).to_bytes(), self.encoder.take_block()].concat()))
    }

    /// The blocks for all of a node's records.
    pub fn encode(part: usize, records: impl IntoIterator<Item = Record>) -> Vec<u8> {
        let mut chunker = Self::of_part(part);
        let mut blocks: Vec<_> = records.into_iter().filter_map(|record| chunker.push(&record)).collect();
        blocks.extend(chunker.flush());
        blocks.concat()
    }
}

/// The records of a block that this process sealed. `state` is what the blocks before it add up to.
pub fn unseal(sealed: &[u8], state: &mut FileState) -> Vec<Record> {
    const OWN_BLOCK: &str = "this process wrote the block";
    let mut unpacked = Vec::new();
    GzDecoder::new(sealed).read_to_end(&mut unpacked).expect(OWN_BLOCK);
    let block = &unpacked[BLOCK_HEAD_BYTES..];
    let (_, start) = Owner::of(block).expect(OWN_BLOCK);
    let entries = &block[start..];
    let mut unlimited = Meter::default();
    let mut input = Input::new(entries, &mut unlimited);
    let mut decoder = Decoder::default();
    let mut records = Vec::new();
    while !input.rest.is_empty() {
        let known = records.len();
        decoder.next(&mut input, state, &mut records).expect(OWN_BLOCK);
        records[known..].iter().for_each(|record| state.apply(record));
    }
    records
}
