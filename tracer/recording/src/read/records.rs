//! Decodes one node's entries, and keeps count of the memory that their records take.

use std::sync::Arc;

use podpath_model::{PacketEvent, Record, SETTLE, Time};

use super::blocks::Format;
use crate::{
    Budget, StopReason, legacy,
    memory::Meter,
    state::{FileState, OtherState},
    wire::{self, Fault, Input},
};

/// Replaced state stays in the count until there is this much of it, or a quarter of the state in force. Measuring
/// only then keeps the work in proportion to the decoding.
const MIN_BYTES_BETWEEN_MEASURES: usize = 1 << 20;
/// What the analysis holds for an event until its packet's path is complete.
const EVENT_BYTES: usize = 2 * size_of::<PacketEvent>();
/// Far beyond what a kernel has. The analysis copies these into its history of changes, where they are not counted.
const MAX_LINK_NAME_BYTES: usize = 256;
const MAX_NEXT_HOPS: usize = 4096;

enum Decoder {
    Legacy(legacy::Decoder),
    Current(wire::Decoder),
}

pub struct Records {
    pub skipped: u64,
    pub has_released: bool,
    pub stop_reason: Option<StopReason>,
    decoder: Decoder,
    state: FileState,
    other_state: OtherState,
    /// The state as last measured, and all that has been decoded since.
    state_meter: Meter,
    measured_bytes: usize,
    /// The events since time last moved on.
    event_meter: Meter,
    settled: Time,
}

impl Records {
    pub fn new(format: Format, budget: &Arc<Budget>) -> Self {
        Self {
            skipped: 0,
            has_released: false,
            stop_reason: None,
            decoder: match format {
                Format::Legacy => Decoder::Legacy(legacy::Decoder::default()),
                Format::Current => Decoder::Current(wire::Decoder::default()),
            },
            state: FileState::default(),
            other_state: OtherState::default(),
            state_meter: Meter::new(budget),
            measured_bytes: 0,
            event_meter: Meter::new(budget),
            settled: Time::default(),
        }
    }

    pub fn begin_block(&mut self) {
        match &mut self.decoder {
            Decoder::Legacy(decoder) => decoder.begin_block(),
            Decoder::Current(decoder) => decoder.begin_block(),
        }
    }

    /// Adds the record of the first entry in `bytes` to `records`, if it has one. Returns the entry's length.
    pub fn next(&mut self, bytes: &[u8], records: &mut Vec<Record>) -> Result<usize, Fault> {
        let (known, mut input) = (records.len(), Input::new(bytes, &mut self.state_meter));
        match &mut self.decoder {
            Decoder::Legacy(decoder) => records.push(decoder.next(&mut input.rest, &self.state, input.meter)?),
            Decoder::Current(decoder) => {
                self.stop_reason = decoder.next(&mut input, &self.state, records)?.or(self.stop_reason);
            }
        }
        self.skipped += input.skipped;
        let length = bytes.len() - input.rest.len();
        if let Some(record) = records.get(known) {
            self.account_for(record)?;
        }
        Ok(length)
    }

    fn account_for(&mut self, record: &Record) -> Result<(), Fault> {
        match record {
            Record::Packet(_) => self.event_meter.charge(EVENT_BYTES)?,
            Record::FlowCounters(_) => {}
            Record::Tick(time) if time.since(self.settled) >= SETTLE => {
                self.settled = *time;
                self.event_meter.set(0)?;
            }
            Record::Netns(netns)
                if netns.links.iter().any(|link| link.name.len() > MAX_LINK_NAME_BYTES)
                    || netns.routes.iter().any(|route| route.next_hops.len() > MAX_NEXT_HOPS) =>
            {
                return Err(Fault::Damaged);
            }
            _ => {
                let before = self.other_state.bytes();
                self.state.apply(record);
                self.other_state.apply(record);
                self.state_meter.charge(self.other_state.bytes().saturating_sub(before))?;
            }
        }
        let decoded_since = self.state_meter.used() - self.measured_bytes;
        if decoded_since >= MIN_BYTES_BETWEEN_MEASURES.max(self.measured_bytes / 4) {
            let decoder_bytes = match &self.decoder {
                Decoder::Legacy(decoder) => decoder.heap_bytes(),
                Decoder::Current(decoder) => decoder.heap_bytes(),
            };
            self.measured_bytes = self.state.heap_bytes() + self.other_state.bytes() + decoder_bytes;
            self.state_meter.set(self.measured_bytes)?;
            self.has_released = true;
        }
        Ok(())
    }
}
