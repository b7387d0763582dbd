//! The file's outer form: gzip members, each whole by itself, so that a file that is cut off loses only its last.

use std::{io::Write, time::Duration};

use flate2::{Compression, Crc, write::GzEncoder};
use podpath_model::{Record, Time};
use serde::{Deserialize, Serialize};

use super::{
    Header,
    codec::{Encoder, part_mark},
};

pub const MAGIC: &str = "podpath recording ";
pub const VERSION: u32 = 2;
pub const MAX_BLOCK_BYTES: u32 = 256 << 20;

/// A block is closed when it has this much, or at the first tick that makes it this old.
const BLOCK_BYTES: usize = 256 << 10;
const BLOCK_TIME: Duration = Duration::from_millis(400);

fn member(parts: &[&[u8]]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::new(4));
    parts
        .iter()
        .try_for_each(|part| gzip.write_all(part))
        .and_then(|()| gzip.finish())
        .expect("a vector takes any length")
}

/// The first node's header, with those of any others inside it.
#[derive(Serialize, Deserialize)]
pub struct Headers {
    #[serde(flatten)]
    pub first: Header,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Header>,
}

pub fn preamble(headers: &[Header]) -> Vec<u8> {
    let headers = Headers { first: headers[0].clone(), others: headers[1..].to_vec() };
    let json = serde_json::to_string(&headers).expect("a header has only text keys");
    member(&[format!("{MAGIC}{VERSION}\n{json}\n").as_bytes()])
}

/// A block has a checksum besides gzip's, which a browser that unpacks the file takes away.
pub fn checksum(block: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(block);
    crc.sum()
}

pub fn seal(block: &[u8]) -> Vec<u8> {
    member(&[&(block.len() as u32).to_le_bytes(), &checksum(block).to_le_bytes(), block])
}

pub fn end_mark() -> Vec<u8> {
    seal(&[])
}

/// Turns records into sealed blocks.
#[derive(Default)]
pub struct Chunker {
    /// Which of the file's nodes they are from.
    part: usize,
    encoder: Encoder,
    last_sealed: Time,
}

impl Chunker {
    pub fn of_part(part: usize) -> Self {
        Self { part, ..Self::default() }
    }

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
        (self.encoder.length() > 0).then(|| seal(&[part_mark(self.part), self.encoder.take_block()].concat()))
    }

    /// All of them at once.
    pub fn encode(part: usize, records: impl IntoIterator<Item = Record>) -> Vec<u8> {
        let mut chunker = Self::of_part(part);
        let blocks: Vec<_> = records.into_iter().filter_map(|record| chunker.push(&record)).flatten().collect();
        [blocks, chunker.flush().unwrap_or_default()].concat()
    }
}
