//! Writes the records of one or more nodes as they come, within a size limit.

use std::{io, time::Duration};

use anyhow::{Result, ensure};
use podpath_model::{Record, Time};

use super::{Chunker, Header, Output, Pruner, Ring, end_mark, preamble};

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: u64,
    /// If given, older records make room for newer ones.
    pub window: Option<Duration>,
}

/// One node's.
struct Part {
    pruner: Pruner,
    chunker: Chunker,
    ring: Option<Ring>,
    now: Time,
    last_trimmed: Time,
}

pub struct Recorder {
    preamble: Vec<u8>,
    parts: Vec<Part>,
    /// Sealed and not yet written, each with its part's number.
    ready: Vec<(usize, Vec<u8>)>,
    /// `None` for a ring that stays in memory until it is saved.
    output: Option<Output>,
    room: Limits,
    pub events: u64,
    pub is_full: bool,
}

fn write_rings(preamble: &[u8], parts: &[Part], out: &mut impl io::Write) -> io::Result<()> {
    out.write_all(preamble)?;
    parts
        .iter()
        .enumerate()
        .try_for_each(|(number, part)| part.ring.iter().try_for_each(|ring| ring.write(number, out)))
}

impl Recorder {
    pub fn new(headers: &[Header], mut output: Option<Output>, room: Limits) -> Result<Self> {
        let preamble = preamble(headers);
        output.iter_mut().try_for_each(|output| output.append(&preamble))?;
        // A ring's file grows until it is rewritten with the ring alone.
        let ring_bytes = room.bytes / if output.is_some() { 2 } else { 1 } / headers.len() as u64;
        let part = |number| Part {
            pruner: Pruner::default(),
            chunker: Chunker::of_part(number),
            ring: room.window.map(|window| Ring::new(window, ring_bytes)),
            now: Time::default(),
            last_trimmed: Time::default(),
        };
        let room = Limits { bytes: room.bytes.saturating_sub(end_mark().len() as u64), ..room };
        Ok(Self {
            preamble,
            parts: (0..headers.len()).map(part).collect(),
            ready: Vec::new(),
            output,
            room,
            events: 0,
            is_full: false,
        })
    }

    pub fn output(&self) -> Option<&Output> {
        self.output.as_ref()
    }

    pub fn push(&mut self, number: usize, record: &Record) {
        let part = &mut self.parts[number];
        if let Record::Tick(time) = record {
            part.now = *time;
        }
        self.events += u64::from(record.is_event());
        part.pruner.push(record, |kept| self.ready.extend(part.chunker.push(kept).map(|sealed| (number, sealed))));
    }

    /// Writes the blocks that are complete.
    pub fn write(&mut self) -> Result<()> {
        for (number, sealed) in std::mem::take(&mut self.ready) {
            let Part { now, last_trimmed, .. } = self.parts[number];
            if let Some(output) = self.output.as_mut().filter(|_| !self.is_full) {
                let fits = |output: &Output| output.written + sealed.len() as u64 <= self.room.bytes;
                if self.room.window.is_some_and(|window| !fits(output) || now.since(last_trimmed) > window) {
                    output.replace(|file| write_rings(&self.preamble, &self.parts, file))?;
                    self.parts.iter_mut().for_each(|part| part.last_trimmed = part.now);
                }
                self.is_full = !fits(output);
                if self.is_full {
                    ensure!(
                        output.written > self.preamble.len() as u64,
                        "the node's state alone is over the size limit. Raise --max-size"
                    );
                } else {
                    output.append(&sealed)?;
                }
            }
            if let Some(ring) = &mut self.parts[number].ring {
                ring.push(now, sealed);
            }
        }
        Ok(())
    }

    /// Writes all that it has, complete or not.
    pub fn flush(&mut self) -> Result<()> {
        self.ready.extend(
            self.parts.iter_mut().enumerate().filter_map(|(number, part)| Some((number, part.chunker.flush()?))),
        );
        self.write()
    }

    pub fn finish(&mut self) -> Result<()> {
        self.flush()?;
        self.output.iter_mut().try_for_each(|output| output.append(&end_mark()))
    }

    /// Writes the rings as a recording of their own.
    pub fn save(&mut self, output: &mut Output) -> Result<()> {
        self.flush()?;
        let mut bytes = Vec::new();
        write_rings(&self.preamble, &self.parts, &mut bytes)?;
        output.append(&[bytes, end_mark()].concat())
    }
}
