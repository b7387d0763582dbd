//! Unpacks a file into its headers and one node's blocks.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use flate2::{CrcReader, bufread::MultiGzDecoder};
use podpath_model::Header;

use super::{
    MAX_NODES,
    error::{Halt, PCAPNG, ReadError, identify_foreign},
};
use crate::{
    Budget, Ending,
    container::{MAGIC, VERSION},
    header, legacy,
    memory::Meter,
    wire::Owner,
};

/// The file's own, and those of people who pack it again.
const MAX_GZIP_LAYERS: usize = 3;
const GZIP_FIRST_BYTE: u8 = 0x1f;
/// One layer of gzip cannot exceed 1,032 to 1. Several layers can, but not with a real recording inside.
const MAX_UNPACKED_PER_FILE_BYTE: u64 = 1100;
const ALWAYS_UNPACKED_BYTES: u64 = 16 << 20;
const MAX_FIRST_LINE_BYTES: u64 = 512;
pub const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The most memory that a byte of a header's JSON can turn into.
const HEADER_MEMORY_FACTOR: usize = 32;
const MAX_BLOCK_BYTES: u32 = 256 << 20;
/// Enough of a block to tell whose it is.
const OWNER_BYTES: u64 = 9;

type Unpacked = Box<dyn BufRead + Send>;

#[derive(Clone, Copy)]
pub enum Format {
    /// Versions 1 and 2.
    Legacy,
    Current,
}

pub struct Preamble {
    pub headers: Vec<Header>,
    /// How many of their fields and variants were not understood.
    pub skipped: u64,
}

pub struct Blocks {
    pub format: Format,
    input: Unpacked,
    part: usize,
    block: Vec<u8>,
    position: usize,
    block_meter: Meter,
    _header_meter: Meter,
}

impl Blocks {
    /// `file_bytes` is `None` for a stream.
    pub fn open(
        input: impl Read + Send + 'static,
        file_bytes: Option<u64>,
        part: usize,
        budget: &Arc<Budget>,
    ) -> Result<(Self, Preamble), ReadError> {
        let mut input = unpack(input, file_bytes)?;
        let format = read_format(&mut input)?;
        let json = read_line(&mut input, MAX_HEADER_BYTES)?;
        if !json.ends_with(b"\n") {
            return Err(ReadError::Cut);
        }
        let mut header_meter = Meter::new(budget);
        header_meter.charge(json.len() * HEADER_MEMORY_FACTOR).map_err(Halt::from)?;
        let mut skipped = 0;
        // A terminal in the way puts a carriage return before the line end.
        let headers = header::from_json(&json, &mut skipped)
            .filter(|headers| json.ends_with(b"}\n") && headers.len() <= MAX_NODES)
            .ok_or(ReadError::Damaged)?;
        let blocks = Self {
            format,
            input,
            part,
            block: Vec::new(),
            position: 0,
            block_meter: Meter::new(budget),
            _header_meter: header_meter,
        };
        Ok((blocks, Preamble { headers, skipped }))
    }

    pub fn is_used_up(&self) -> bool {
        self.position == self.block.len()
    }

    /// The entries of the current block that have not been read.
    pub fn rest(&self) -> &[u8] {
        &self.block[self.position..]
    }

    pub fn consume(&mut self, length: usize) {
        self.position += length;
    }

    /// Goes on to the next block. Another node's block is checked and passed over.
    pub fn advance(&mut self) -> Result<(), Halt> {
        self.block = Vec::new();
        self.position = 0;
        let mut head = [[0; 4]; 2];
        self.input.read_exact(head.as_flattened_mut())?;
        let [length, checksum] = head.map(u32::from_le_bytes);
        if length > MAX_BLOCK_BYTES {
            return Err(Halt::Ended(Ending::Damaged));
        }
        let mut content = CrcReader::new(self.input.by_ref().take(length.into()));
        let mut block = Vec::new();
        content.by_ref().take(OWNER_BYTES).read_to_end(&mut block)?;
        let owner = match self.format {
            Format::Legacy => Some(legacy::owner_of(&block)),
            Format::Current => Owner::of(&block),
        };
        let entries_start = match owner {
            Some((Owner::Node(number), _)) if number != self.part => None,
            Some((_, start)) => Some(start),
            None => None,
        };
        if entries_start.is_some() {
            self.block_meter.set(length as usize)?;
            block.reserve_exact(length as usize - block.len());
            content.read_to_end(&mut block)?;
        } else {
            self.block_meter.set(0)?;
            io::copy(&mut content, &mut io::sink())?;
        }
        if content.crc().amount() < length {
            return Err(Halt::Ended(Ending::Cut));
        }
        if content.crc().sum() != checksum {
            return Err(Halt::Ended(Ending::Damaged));
        }
        if length == 0 {
            // A crash can leave zeroes in place of a file's last blocks, and two recordings can have been joined.
            let has_more = self.input.fill_buf().is_ok_and(|rest| !rest.is_empty());
            return Err(Halt::Ended(if has_more { Ending::Damaged } else { Ending::Whole }));
        }
        if owner.is_none() {
            return Err(Halt::Ended(Ending::Damaged));
        }
        self.position = entries_start.unwrap_or(block.len());
        self.block = block;
        Ok(())
    }
}

fn unpack(input: impl Read + Send + 'static, file_bytes: Option<u64>) -> Result<Unpacked, ReadError> {
    let limit = file_bytes.map_or(u64::MAX, |bytes| {
        bytes.saturating_mul(MAX_UNPACKED_PER_FILE_BYTE).saturating_add(ALWAYS_UNPACKED_BYTES)
    });
    let mut input: Unpacked = Box::new(BufReader::new(input));
    if input.fill_buf()?.is_empty() {
        return Err(ReadError::Empty);
    }
    for _ in 0..MAX_GZIP_LAYERS {
        if input.fill_buf().map_err(Halt::from)?.first() == Some(&GZIP_FIRST_BYTE) {
            let layer = Limited { inner: MultiGzDecoder::new(input), left: limit };
            input = Box::new(BufReader::with_capacity(64 << 10, layer));
        }
    }
    Ok(input)
}

/// Like [`Read::take`], except that passing the limit is an error.
struct Limited<R> {
    inner: R,
    left: u64,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.left = self.left.checked_sub(length as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        Ok(length)
    }
}

fn read_line(input: &mut Unpacked, limit: u64) -> Result<Vec<u8>, Halt> {
    let mut line = Vec::new();
    input.by_ref().take(limit).read_until(b'\n', &mut line)?;
    Ok(line)
}

fn read_format(input: &mut Unpacked) -> Result<Format, ReadError> {
    // pcapng begins with a line end.
    if input.fill_buf().map_err(Halt::from)?.starts_with(PCAPNG) {
        return Err(identify_foreign(PCAPNG));
    }
    let line = read_line(input, MAX_FIRST_LINE_BYTES)?;
    let version = line.strip_prefix(MAGIC.as_bytes()).ok_or_else(|| identify_foreign(&line))?;
    let digits = version.strip_suffix(b"\n").ok_or(ReadError::Cut)?;
    match String::from_utf8_lossy(digits).parse() {
        Ok(1 | 2) => Ok(Format::Legacy),
        Ok(VERSION) => Ok(Format::Current),
        Ok(version) if version > VERSION => Err(ReadError::Newer(version)),
        _ => Err(ReadError::Damaged),
    }
}
