//! Writes records as they come, within a size limit.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Chunker, Header, Output, Ring, end_mark, preamble};
use crate::trace::{Record, Time};

#[derive(Clone, Copy)]
pub struct Room {
    pub bytes: u64,
    /// If given, older records make room for newer ones.
    pub window: Option<Duration>,
}

pub struct Recorder {
    header: Header,
    chunker: Chunker,
    /// Sealed, and not yet written.
    ready: Vec<Vec<u8>>,
    /// `None` for a ring that stays in memory until it is saved.
    output: Option<Output>,
    ring: Option<Ring>,
    max_bytes: u64,
    now: Time,
    last_trimmed: Time,
    pub events: u64,
    pub is_full: bool,
}

impl Recorder {
    pub fn new(header: Header, mut output: Option<Output>, room: Room) -> Result<Self> {
        output.iter_mut().try_for_each(|output| output.append(&preamble(&header)))?;
        // A ring's file grows until it is rewritten with the ring alone.
        let ring_bytes = if output.is_some() { room.bytes / 2 } else { room.bytes };
        Ok(Self {
            header,
            chunker: Chunker::default(),
            ready: Vec::new(),
            output,
            ring: room.window.map(|window| Ring::new(window, ring_bytes)),
            max_bytes: room.bytes.saturating_sub(end_mark().len() as u64),
            now: Time::default(),
            last_trimmed: Time::default(),
            events: 0,
            is_full: false,
        })
    }

    pub fn output(&self) -> Option<&Output> {
        self.output.as_ref()
    }

    pub fn push(&mut self, record: &Record) {
        if let Record::Tick(time) = record {
            self.now = *time;
        }
        self.events += u64::from(record.is_event());
        self.ready.extend(self.chunker.push(record));
    }

    /// Writes the blocks that are complete.
    pub fn write(&mut self) -> Result<()> {
        for sealed in std::mem::take(&mut self.ready) {
            if let Some(output) = self.output.as_mut().filter(|_| !self.is_full) {
                let fits = |output: &Output| output.written + sealed.len() as u64 <= self.max_bytes;
                if let Some(ring) = &self.ring
                    && (!fits(output) || self.now.since(self.last_trimmed) > ring.window)
                {
                    output.replace(|file| ring.write(&self.header, file))?;
                    self.last_trimmed = self.now;
                }
                self.is_full = !fits(output);
                if self.is_full {
                    ensure!(
                        output.written > preamble(&self.header).len() as u64,
                        "the node's state alone is over the size limit. Raise --max-size"
                    );
                } else {
                    output.append(&sealed)?;
                }
            }
            if let Some(ring) = &mut self.ring {
                ring.push(self.now, sealed);
            }
        }
        Ok(())
    }

    /// Writes all that it has, complete or not.
    pub fn flush(&mut self) -> Result<()> {
        self.ready.extend(self.chunker.flush());
        self.write()
    }

    pub fn finish(&mut self) -> Result<()> {
        self.flush()?;
        self.output.iter_mut().try_for_each(|output| output.append(&end_mark()))
    }

    /// Writes the ring as a recording of its own.
    pub fn save(&mut self, output: &mut Output) -> Result<()> {
        self.flush()?;
        let mut bytes = Vec::new();
        self.ring.iter().try_for_each(|ring| ring.write(&self.header, &mut bytes))?;
        output.append(&[bytes, end_mark()].concat())
    }
}
