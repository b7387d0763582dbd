//! Records as the entries of a block. An entry is a variant: its number, then its fields.

use foldhash::HashMap;
use podpath_model::{FlowCounters, LostEvents, NetnsId, Record};

use super::{
    Fault, Input, Out, Wire,
    changes::{Changes, Gaps},
    events::{DecoderBlock, Definitions, EncoderBlock, step_by, step_to},
    input::Fields,
};
use crate::{StopReason, state::FileState};

/// The numbers of the entries.
pub mod kind {
    pub const TICK: u32 = 0;
    pub const PACKET: u32 = 1;
    pub const FLOW_COUNTERS: u32 = 2;
    pub const DROP_COUNTER: u32 = 3;
    pub const HOOK_VERDICT: u32 = 4;
    pub const RULE_ACTED: u32 = 5;
    pub const ROUTE: u32 = 6;
    pub const DEFINE_SITE: u32 = 7;
    pub const DEFINE_TUPLE: u32 = 8;
    pub const DEFINE_TUNNEL: u32 = 9;
    pub const DEFINE_SENDER: u32 = 10;
    pub const NODE: u32 = 11;
    pub const NETNS: u32 = 12;
    pub const NETNS_GONE: u32 = 13;
    pub const SNAPSHOT: u32 = 14;
    pub const PODS: u32 = 15;
    pub const SERVICES: u32 = 16;
    pub const API: u32 = 17;
    pub const CHANGED_BY: u32 = 18;
    pub const ENA_ALLOWANCE_RISE: u32 = 19;
    pub const COVERAGE: u32 = 20;
    pub const SELECTION: u32 = 21;
    pub const PROBE: u32 = 22;
    pub const LOST: u32 = 23;
    pub const STOP: u32 = 24;
    pub const SUMMED: u32 = 25;
    pub const QUEUE_WAIT: u32 = 26;
}

/// Whose entries a block has. It is the block's first item.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// By its position among the file's headers.
    Node(usize),
    AllNodes,
}

impl Owner {
    pub fn to_bytes(self) -> Vec<u8> {
        let mut out = Out::default();
        match self {
            Self::Node(number) => number.write(&mut out),
            Self::AllNodes => out.null(),
        }
        out.0
    }

    /// The block's owner, and where its entries start.
    pub fn of(block: &[u8]) -> Option<(Self, usize)> {
        let mut cbor = minicbor::Decoder::new(block);
        let number: Option<usize> = cbor.decode().ok()?;
        Some((number.map_or(Self::AllNodes, Self::Node), cbor.position()))
    }
}

#[derive(Default)]
pub struct Encoder {
    block: EncoderBlock,
    state: FileState,
}

impl Encoder {
    pub fn length(&self) -> usize {
        self.block.out.0.len()
    }

    pub fn take_block(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.block).out.0
    }

    pub fn stop(&mut self, reason: StopReason) {
        write_entry!(&mut self.block.out, kind::STOP, reason);
    }

    pub fn push(&mut self, record: &Record) {
        let out = &mut self.block.out;
        match record {
            Record::Tick(time) => write_entry!(out, kind::TICK, step_to(&mut self.block.last_tick, *time)),
            Record::Packet(event) => self.block.push_packet(event),
            Record::FlowCounters(counters) => self.block.push_counters(counters),
            Record::DropCounter(counter) => write_entry!(out, kind::DROP_COUNTER, counter),
            Record::QueueWait(wait) => write_entry!(out, kind::QUEUE_WAIT, wait),
            Record::HookVerdict(verdict) => write_entry!(out, kind::HOOK_VERDICT, verdict),
            Record::RuleActed { buffer, handle } => write_entry!(out, kind::RULE_ACTED, buffer, handle),
            Record::Route(step) => write_entry!(out, kind::ROUTE, step),
            Record::Node { name, netns } => write_entry!(out, kind::NODE, name, netns),
            Record::Netns(netns) => {
                out.variant(kind::NETNS, 2);
                netns.id.write(out);
                netns.write_changes(self.state.namespaces.get(&netns.id), out);
            }
            Record::NetnsGone(netns) => write_entry!(out, kind::NETNS_GONE, netns),
            Record::Snapshot(snapshot) => {
                out.variant(kind::SNAPSHOT, 2);
                snapshot.netns.write(out);
                snapshot.write_changes(self.state.snapshots.get(&snapshot.netns), out);
            }
            Record::Pods(pods) => {
                out.variant(kind::PODS, 1);
                pods.write_changes(Some(&self.state.pods), out);
            }
            Record::Services(services) => {
                out.variant(kind::SERVICES, 1);
                services.write_changes(Some(&self.state.services), out);
            }
            Record::Api(changes) => write_entry!(out, kind::API, changes),
            Record::ChangedBy { entry, process } => write_entry!(out, kind::CHANGED_BY, entry, process),
            Record::EnaAllowanceRise(rise) => write_entry!(out, kind::ENA_ALLOWANCE_RISE, rise),
            Record::Coverage(coverage) => write_entry!(out, kind::COVERAGE, coverage),
            Record::Selection(selection) => write_entry!(out, kind::SELECTION, selection),
            Record::Probe(step) => write_entry!(out, kind::PROBE, step),
            Record::Lost(LostEvents { time, count, between }) => write_entry!(out, kind::LOST, time, count, between),
            Record::Summed(sum) => write_entry!(out, kind::SUMMED, sum),
        }
        self.state.apply(record);
    }
}

/// The pieces of state that are written as changes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Piece {
    Netns(NetnsId),
    Snapshot(NetnsId),
    Pods,
    Services,
}

#[derive(Default)]
pub struct Decoder {
    block: DecoderBlock,
    gaps: HashMap<Piece, Gaps>,
}

impl Decoder {
    pub fn begin_block(&mut self) {
        self.block.clear();
    }

    pub fn heap_bytes(&self) -> usize {
        self.block.heap_bytes() + self.gaps.values().map(Gaps::heap_bytes).sum::<usize>()
    }

    /// Reads one entry, and adds its record to `records` if it has one. `state` is what the earlier ones add up to.
    #[inline(always)]
    pub fn next(
        &mut self,
        input: &mut Input,
        state: &FileState,
        records: &mut Vec<Record>,
    ) -> Result<Option<StopReason>, Fault> {
        let mut stop_reason = None;
        input.or_skip(|input| {
            let (kind, mut fields) = input.variant()?;
            let block = &mut self.block;
            match kind {
                kind::DEFINE_SITE => _ = block.sites.add(fields.next(input)?, input.meter)?,
                kind::DEFINE_TUPLE => _ = block.tuples.add(fields.next(input)?, input.meter)?,
                kind::DEFINE_TUNNEL => _ = block.tunnels.add(fields.next(input)?, input.meter)?,
                kind::DEFINE_SENDER => _ = block.senders.add(fields.next(input)?, input.meter)?,
                kind::PACKET => {
                    let time = step_by(&mut block.last_event, fields.next(input)?);
                    let event = block.unpack(time, fields.next(input)?, Definitions::get_from_newest)?;
                    records.push(Record::Packet(event));
                }
                kind::FLOW_COUNTERS => records.push(Record::FlowCounters(FlowCounters {
                    time: step_by(&mut block.last_event, fields.next(input)?),
                    tuple: *block.tuples.get_from_newest(fields.next(input)?)?,
                    counts: fields.next(input)?,
                })),
                kind::STOP => stop_reason = Some(fields.next(input)?),
                _ => records.push(self.read_rare_record(kind, input, &mut fields, state)?),
            }
            fields.finish(input)
        })?;
        Ok(stop_reason)
    }

    #[inline(never)]
    fn read_rare_record(
        &mut self,
        kind: u32,
        input: &mut Input,
        fields: &mut Fields,
        state: &FileState,
    ) -> Result<Record, Fault> {
        Ok(match kind {
            kind::TICK => Record::Tick(step_by(&mut self.block.last_tick, fields.next(input)?)),
            kind::DROP_COUNTER => Record::DropCounter(fields.next(input)?),
            kind::QUEUE_WAIT => Record::QueueWait(fields.next(input)?),
            kind::HOOK_VERDICT => Record::HookVerdict(fields.next(input)?),
            kind::RULE_ACTED => Record::RuleActed { buffer: fields.next(input)?, handle: fields.next(input)? },
            kind::ROUTE => Record::Route(fields.next(input)?),
            kind::NODE => Record::Node { name: fields.next(input)?, netns: fields.next(input)? },
            kind::NETNS => {
                let id = fields.next(input)?;
                Record::Netns(self.read_piece(Piece::Netns(id), state.namespaces.get(&id), input, fields)?)
            }
            kind::NETNS_GONE => Record::NetnsGone(fields.next(input)?),
            kind::SNAPSHOT => {
                let id = fields.next(input)?;
                Record::Snapshot(self.read_piece(Piece::Snapshot(id), state.snapshots.get(&id), input, fields)?)
            }
            kind::PODS => Record::Pods(self.read_piece(Piece::Pods, Some(&state.pods), input, fields)?),
            kind::SERVICES => {
                Record::Services(self.read_piece(Piece::Services, Some(&state.services), input, fields)?)
            }
            kind::API => Record::Api(fields.next(input)?),
            kind::CHANGED_BY => Record::ChangedBy { entry: fields.next(input)?, process: fields.next(input)? },
            kind::ENA_ALLOWANCE_RISE => Record::EnaAllowanceRise(fields.next(input)?),
            kind::COVERAGE => Record::Coverage(fields.next(input)?),
            kind::SELECTION => Record::Selection(fields.next(input)?),
            kind::PROBE => Record::Probe(fields.next(input)?),
            kind::LOST => Record::Lost(LostEvents {
                time: fields.next(input)?,
                count: fields.next(input)?,
                between: fields.next(input)?,
            }),
            kind::SUMMED => Record::Summed(fields.next(input)?),
            _ => return Err(Fault::Unknown),
        })
    }

    fn read_piece<T: Changes>(
        &mut self,
        piece: Piece,
        old: Option<&T>,
        input: &mut Input,
        fields: &mut Fields,
    ) -> Result<T, Fault> {
        if !fields.advance() {
            return Err(Fault::Damaged);
        }
        let mut gaps = self.gaps.remove(&piece).filter(|_| old.is_some()).unwrap_or_default();
        let new = T::read_changes(input, old, &mut gaps)?;
        if !gaps.is_empty() {
            self.gaps.insert(piece, gaps);
        }
        Ok(new)
    }
}
