//! Writes the records of one or more nodes as they come, within a size limit.

use std::{io::Write, time::Duration};

use anyhow::{Result, ensure};
use podpath_model::{DnsMessage, Header, PacketEvent, Record, Time, Tuple};

use crate::{
    Chunker, FlowStatus, Output, Pruner, StopReason, end_mark, preamble,
    ring::{Ring, RingSize},
    summing::{Connection, Summer},
};

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: u64,
    /// If given, older records make room for newer ones.
    pub window: Option<Duration>,
    /// Whether a flood of cleanly finished connections is kept only as totals. It takes calls of [`Recorder::sum`].
    pub sums_connections: bool,
    /// Whether the names in DNS queries are kept.
    pub keeps_dns_names: bool,
}

impl Limits {
    /// Keeps every record, but no DNS name, until it has this size.
    pub const fn of(bytes: u64) -> Self {
        Self { bytes, window: None, sums_connections: false, keeps_dns_names: false }
    }

    /// The window of a ring that makes room only when it is full.
    pub const ENDLESS: Duration = Duration::MAX;

    /// How much of a file the rings may fill. They are in memory, and an endless one has no time to keep it small.
    fn ring_bytes(self) -> u64 {
        const MAX_ENDLESS_BYTES: u64 = 50_000_000;
        if self.window == Some(Self::ENDLESS) { self.bytes.min(MAX_ENDLESS_BYTES) } else { self.bytes }
    }
}

/// One node's share of the recorder.
struct Part {
    header: Header,
    summer: Option<Summer>,
    pruner: Pruner,
    chunker: Chunker,
    ring: Option<Ring>,
    now: Time,
    last_rewritten: Time,
}

pub struct Recorder {
    parts: Vec<Part>,
    /// Sealed blocks that the output does not have yet.
    unwritten: Vec<Vec<u8>>,
    /// `None` for a ring that stays in memory until it is saved.
    output: Option<Output>,
    /// Without the room for the end mark.
    limits: Limits,
    /// A stream cannot be rewritten, so it gets the rings only at the end.
    is_held_back: bool,
    has_records: bool,
    has_failed: bool,
    pub events: u64,
    pub is_full: bool,
}

impl Recorder {
    pub fn new(headers: &[Header], mut output: Option<Output>, limits: Limits) -> Result<Self> {
        /// An end mark with any reason fits into this.
        const END_MARK_BYTES: u64 = 80;
        let is_held_back = limits.window.is_some() && output.as_ref().is_some_and(|output| output.is_stream);
        if let Some(output) = output.as_mut().filter(|_| !is_held_back) {
            output.append(&preamble(headers))?;
        }
        let share = limits.ring_bytes() / headers.len() as u64;
        let size = match output {
            // The file grows beyond the ring until it is rewritten.
            Some(_) => RingSize { blocks: share / 2, history: share / 8, kept_flows: share / 8 },
            None => RingSize { blocks: share, history: share, kept_flows: share / 4 },
        };
        let part = |(number, header): (usize, &Header)| Part {
            header: header.clone(),
            summer: limits.sums_connections.then(Summer::default),
            pruner: Pruner::default(),
            chunker: Chunker::of_part(number),
            ring: limits.window.map(|window| Ring::new(window, size)),
            now: Time::default(),
            last_rewritten: Time::default(),
        };
        Ok(Self {
            parts: headers.iter().enumerate().map(part).collect(),
            unwritten: Vec::new(),
            output,
            limits: Limits { bytes: limits.bytes.saturating_sub(END_MARK_BYTES), ..limits },
            is_held_back,
            has_records: false,
            has_failed: false,
            events: 0,
            is_full: false,
        })
    }

    pub fn output(&self) -> Option<&Output> {
        self.output.as_ref()
    }

    pub fn push(&mut self, node: usize, record: &Record) {
        self.events += u64::from(record.is_event());
        let nameless = if self.limits.keeps_dns_names { None } else { without_dns_name(record) };
        let record = nameless.as_ref().unwrap_or(record);
        match &mut self.parts[node].summer {
            Some(summer) => summer.push(record.clone()),
            None => self.encode(node, record),
        }
    }

    /// Passes on the records that have waited for their connections to end, or with `is_last` all. `find` gives the
    /// connection that a packet on a node belonged to at a time.
    pub fn sum(&mut self, find: impl Fn(usize, Tuple, Time) -> Option<Connection>, is_last: bool) {
        for node in 0..self.parts.len() {
            let Some(summer) = &mut self.parts[node].summer else { continue };
            for record in summer.release(&|tuple, time| find(node, tuple, time), is_last) {
                self.encode(node, &record);
            }
        }
    }

    fn encode(&mut self, node: usize, record: &Record) {
        let part = &mut self.parts[node];
        if let Record::Tick(time) = record {
            part.now = *time;
        }
        let mut blocks = Vec::new();
        part.pruner.push(record, |kept| blocks.extend(part.chunker.push(kept)));
        blocks.into_iter().for_each(|sealed| self.add_block(node, sealed));
    }

    fn add_block(&mut self, node: usize, sealed: Vec<u8>) {
        let part = &mut self.parts[node];
        if let Some(ring) = &mut part.ring {
            ring.push(part.now, sealed.clone());
        }
        self.unwritten.push(sealed);
    }

    fn rings(&mut self) -> impl Iterator<Item = &mut Ring> {
        self.parts.iter_mut().filter_map(|part| part.ring.as_mut())
    }

    /// Whether a ring is past its size or its window, so that [`Self::trim`] must be called.
    pub fn needs_trimming(&self) -> bool {
        self.parts.iter().filter_map(|part| part.ring.as_ref()).any(Ring::needs_trimming)
    }

    /// Makes room in the rings, but keeps what the failing flows need. `find_flow` gives the flow that a packet on a
    /// node belonged to at a time.
    pub fn trim(&mut self, find_flow: impl Fn(usize, Tuple, Time) -> Option<FlowStatus>) {
        for (node, ring) in self.rings().enumerate().filter(|(_, ring)| ring.needs_trimming()) {
            ring.trim(&|tuple, time| find_flow(node, tuple, time));
        }
    }

    /// Writes the blocks that are complete.
    pub fn write(&mut self) -> Result<()> {
        // Blocks are changes from the ones before, so nothing can follow one that was lost.
        ensure!(!self.has_failed, "an earlier write failed");
        self.write_blocks().inspect_err(|_| self.has_failed = true)
    }

    fn write_blocks(&mut self) -> Result<()> {
        let blocks = std::mem::take(&mut self.unwritten);
        let is_due = !(self.is_full || self.is_held_back || blocks.is_empty());
        let Some(output) = self.output.as_mut().filter(|_| is_due) else { return Ok(()) };
        if let Some(window) = self.limits.window {
            let length: u64 = blocks.iter().map(|sealed| sealed.len() as u64).sum();
            let is_stale = self.parts.iter().any(|part| part.now.since(part.last_rewritten) > window);
            if is_stale || output.written + length > self.limits.bytes {
                return self.rewrite();
            }
        }
        for sealed in blocks {
            if output.written + sealed.len() as u64 > self.limits.bytes {
                return self.stop_as_full();
            }
            output.append(&sealed)?;
            self.has_records = true;
        }
        Ok(())
    }

    fn stop_as_full(&mut self) -> Result<()> {
        self.is_full = true;
        ensure!(self.has_records, "the node's state alone is over the size limit. Raise --max-size");
        Ok(())
    }

    /// Replaces the output with the rings' content.
    fn rewrite(&mut self) -> Result<()> {
        let max_bytes = self.limits.bytes;
        let fits = |file: &[u8]| file.len() as u64 <= max_bytes;
        let mut file = self.rings_as_file();
        // A ring can be one block over its size after a flush.
        if !fits(&file) {
            self.trim(|_, _, _| None);
            file = self.rings_as_file();
        }
        if !fits(&file) {
            self.rings().for_each(Ring::forget_thinned);
            file = self.rings_as_file();
        }
        if !fits(&file) {
            return self.stop_as_full();
        }
        self.parts.iter_mut().for_each(|part| part.last_rewritten = part.now);
        self.has_records = true;
        let Some(output) = &mut self.output else { return Ok(()) };
        if output.is_stream { output.append(&file) } else { output.replace(|new| new.write_all(&file)) }
    }

    /// Without an end mark.
    fn rings_as_file(&self) -> Vec<u8> {
        let header =
            |part: &Part| Header { thinned: part.ring.as_ref().and_then(Ring::thinned), ..part.header.clone() };
        let mut file = preamble(&self.parts.iter().map(header).collect::<Vec<_>>());
        for (node, ring) in self.parts.iter().filter_map(|part| part.ring.as_ref()).enumerate() {
            ring.write(node, &mut file);
        }
        file
    }

    /// Writes all that it has, complete or not.
    pub fn flush(&mut self) -> Result<()> {
        for node in 0..self.parts.len() {
            if let Some(sealed) = self.parts[node].chunker.flush() {
                self.add_block(node, sealed);
            }
        }
        self.write()
    }

    /// Ends the output. If it is full, that is the reason that it gives.
    pub fn finish(&mut self, reason: StopReason) -> Result<()> {
        self.flush()?;
        if self.is_held_back {
            self.rewrite()?;
        }
        let reason = if self.is_full { StopReason::SizeLimit } else { reason };
        self.output.iter_mut().try_for_each(|output| output.append(&end_mark(Some(reason))))
    }

    /// Writes the rings as a recording of their own.
    pub fn save(&mut self, output: &mut Output) -> Result<()> {
        self.flush()?;
        output.append(&[self.rings_as_file(), end_mark(Some(StopReason::Saved))].concat())
    }
}

/// `None` if the record has no such name.
fn without_dns_name(record: &Record) -> Option<Record> {
    let Record::Packet(event) = record else { return None };
    let message = event.dns.as_deref().filter(|message| message.name.is_some())?;
    let dns = Some(DnsMessage { name: None, ..*message }.into());
    Some(Record::Packet(PacketEvent { dns, ..PacketEvent::clone(event) }.into()))
}
