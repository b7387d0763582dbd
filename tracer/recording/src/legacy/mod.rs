//! Reads formats 1 and 2. Events are postcard, in which the order of fields and variants is the format. State is JSON.

#[macro_use]
mod upgrade;
mod types;

use std::sync::Arc;

use podpath_model::{self as model, Reading, Record};
use serde::Deserialize;

use self::{
    types::*,
    upgrade::{InArc, List, Map, Text, Upgrade, metered},
};
use crate::{
    memory::Meter,
    state::FileState,
    wire::{self, Definitions, Fault, Measure, Owner, Wire, step_by},
};

#[derive(Deserialize)]
enum Entry<'a> {
    /// A [`StateRecord`].
    Json(&'a str),
    /// A snapshot without its rules, which are those of the namespace's previous snapshot.
    SnapshotWithSameRules(&'a str),
    /// Nanoseconds since the block's previous tick.
    Tick(i64),
    Packet(PackedEvent),
    FlowCounters {
        after: i64,
        tuple: Shared<Tuple>,
        counts: Counts,
    },
    HookVerdict(HookVerdict),
    RuleActed(BufferId, u64),
    Route(RouteStep),
    /// Starts each block of any node but the file's first.
    Node(u32),
    DropCounter(DropCounter),
    PacketWithSender(Shared<InArc<ObjectName>>, PackedEvent),
}

#[derive(Deserialize)]
enum StateRecord {
    Node { name: Text, netns: NetnsId },
    Coverage(Coverage),
    Netns(InArc<Netns>),
    NetnsGone(NetnsId),
    Author { entry: RoutingEntry, process: Text },
    Excess(EnaAllowanceRise),
    Pods(List<Pod>),
    Services(List<Service>),
    Catalog(List<ApiChange>),
    Inspection(Snapshot),
    Selection(Selection),
    Inquiry(ProbeStep),
    Lost { time: Time, events: u64 },
}

impl Upgrade for StateRecord {
    type Model = Record;

    fn upgrade(self) -> Record {
        match self {
            Self::Node { name, netns } => Record::Node { name: name.upgrade(), netns: netns.upgrade() },
            Self::Coverage(coverage) => Record::Coverage(coverage.upgrade()),
            Self::Netns(netns) => Record::Netns(netns.upgrade()),
            Self::NetnsGone(netns) => Record::NetnsGone(netns.upgrade()),
            Self::Author { entry, process } => Record::ChangedBy { entry: entry.upgrade(), process: process.upgrade() },
            Self::Excess(rise) => Record::EnaAllowanceRise(rise.upgrade()),
            Self::Pods(pods) => Record::Pods(pods.upgrade().into()),
            Self::Services(services) => Record::Services(services.upgrade().into()),
            Self::Catalog(changes) => Record::Api(changes.upgrade().into()),
            Self::Inspection(snapshot) => Record::Snapshot(snapshot.upgrade().into()),
            Self::Selection(selection) => Record::Selection(selection.upgrade()),
            Self::Inquiry(step) => Record::Probe(step.upgrade()),
            Self::Lost { time, events } => {
                Record::Lost(podpath_model::LostEvents { time: time.upgrade(), count: events, between: None })
            }
        }
    }
}

#[derive(Deserialize)]
struct Snapshot {
    netns: NetnsId,
    time: Time,
    sysctls: Map<i64>,
    listeners: List<Listener>,
    listen_overflows: u64,
    neighbour_tables: (Option<TableUse>, Option<TableUse>),
    ruleset: InArc<Ruleset>,
    tc_programs: List<TcProgram>,
    queues: List<Queue>,
    virtual_services: List<VirtualService>,
}

impl Upgrade for Snapshot {
    type Model = model::NetnsSnapshot;

    fn upgrade(self) -> Self::Model {
        fn reading<T>(value: T, was_read: bool) -> Reading<T> {
            if was_read { Reading::Value(value) } else { Reading::Failed { error: UNREADABLE.to_owned() } }
        }
        const UNREADABLE: &str = "the namespace could not be read";
        let sysctls = self.sysctls.upgrade();
        // Every namespace has sysctls. These formats wrote one that could not be read with everything empty.
        let was_read = !sysctls.is_empty();
        model::NetnsSnapshot {
            netns: self.netns.upgrade(),
            time: self.time.upgrade(),
            sysctls: reading(sysctls, was_read),
            listeners: reading(self.listeners.upgrade(), was_read),
            listen_overflows: reading(self.listen_overflows, was_read),
            neighbour_tables: reading(self.neighbour_tables.upgrade().into(), was_read),
            ruleset: reading(self.ruleset.upgrade(), was_read),
            tc_programs: reading(self.tc_programs.upgrade(), was_read),
            ipsec: Reading::NotAsked,
            queues: reading(self.queues.upgrade(), was_read),
            virtual_services: reading(self.virtual_services.upgrade(), was_read),
            daemons: Vec::new(),
            silent_neighbours: Vec::new(),
        }
    }
}

/// A value that a block spells out once, and then calls by its number.
#[derive(Deserialize)]
enum Shared<T> {
    Known(u32),
    New(T),
}

#[derive(Deserialize)]
struct Site {
    point: Point,
    netns: Option<NetnsId>,
    device: Option<IfIndex>,
    ingress: Option<IfIndex>,
    routed_to: Option<IfIndex>,
    mark: u32,
    frame: Option<Frame>,
    connection_state: u32,
    ttl: u8,
    followed: bool,
    repeat: bool,
}

impl Upgrade for Site {
    type Model = wire::Site;

    fn upgrade(self) -> wire::Site {
        wire::Site {
            point: self.point.upgrade(),
            netns: self.netns.upgrade(),
            device: self.device.upgrade(),
            ingress: self.ingress.upgrade(),
            routed_to: self.routed_to.upgrade(),
            mark: self.mark,
            frame: self.frame.upgrade(),
            connection_state: self.connection_state,
            ttl: self.ttl,
            followed: self.followed,
            repeat: self.repeat,
            while_counting: false,
            is_podpaths: false,
        }
    }
}

#[derive(Deserialize)]
struct PackedEvent {
    /// Nanoseconds since the block's previous event.
    after: i64,
    site: Shared<Site>,
    call: Option<HookCall>,
    tunnel: Option<Shared<Tunnel>>,
    conntrack: Option<(Shared<Tuple>, Shared<Tuple>, bool)>,
    tuple: Shared<Tuple>,
    buffer: BufferId,
    content: Content,
    ip_id: u32,
    length: u32,
    payload: u32,
    segment_size: u16,
    digest: Option<u32>,
    counts: Option<Counts>,
}

/// Which of the file's nodes the block is from, and where its records start.
pub fn owner_of(block: &[u8]) -> (Owner, usize) {
    match postcard::take_from_bytes(block) {
        Ok((Entry::Node(number), rest)) => (Owner::Node(number as usize), block.len() - rest.len()),
        _ => (Owner::Node(0), 0),
    }
}

#[derive(Default)]
pub struct Decoder {
    block: wire::DecoderBlock,
}

impl Decoder {
    pub fn begin_block(&mut self) {
        *self = Self::default();
    }

    pub fn heap_bytes(&self) -> usize {
        self.block.heap_bytes()
    }

    /// Takes a record off the start of `bytes`. `state` is what the records before it add up to.
    pub fn next(&mut self, bytes: &mut &[u8], state: &FileState, meter: &mut Meter) -> Result<Record, Fault> {
        let (entry, rest) = postcard::take_from_bytes(bytes).map_err(|_| Fault::Damaged)?;
        *bytes = rest;
        let block = &mut self.block;
        Ok(match entry {
            Entry::Json(json) => read_json(json, meter)?,
            Entry::SnapshotWithSameRules(json) => {
                let Record::Snapshot(mut snapshot) = read_json(json, meter)? else { return Err(Fault::Damaged) };
                let previous = state.snapshots.get(&snapshot.netns).ok_or(Fault::Damaged)?;
                if let Some(ruleset) = Arc::make_mut(&mut snapshot).ruleset.value_mut() {
                    *ruleset = previous.ruleset.value().cloned().unwrap_or_default();
                }
                Record::Snapshot(snapshot)
            }
            Entry::Tick(after) => Record::Tick(step_by(&mut block.last_tick, after)),
            Entry::Packet(packed) => self.unpack(packed, None, meter)?,
            Entry::PacketWithSender(sender, packed) => {
                let sender = number_of(sender, &mut block.senders, meter)?;
                self.unpack(packed, Some(sender), meter)?
            }
            Entry::FlowCounters { after, tuple, counts } => {
                let tuple = number_of(tuple, &mut block.tuples, meter)?;
                Record::FlowCounters(model::FlowCounters {
                    time: step_by(&mut block.last_event, after),
                    tuple: *block.tuples.get(tuple)?,
                    counts: counts.upgrade(),
                })
            }
            Entry::HookVerdict(verdict) => Record::HookVerdict(verdict.upgrade()),
            Entry::RuleActed(buffer, handle) => Record::RuleActed { buffer: buffer.upgrade(), handle },
            Entry::Route(step) => Record::Route(step.upgrade()),
            Entry::DropCounter(counter) => Record::DropCounter(counter.upgrade()),
            Entry::Node(_) => return Err(Fault::Damaged),
        })
    }

    fn unpack(&mut self, packed: PackedEvent, sender: Option<usize>, meter: &mut Meter) -> Result<Record, Fault> {
        let block = &mut self.block;
        // Tuples get their numbers in the order in which they are written.
        let conntrack = match packed.conntrack {
            Some((original, reply, is_reply)) => Some(wire::PackedConntrack {
                original: number_of(original, &mut block.tuples, meter)?,
                reply: number_of(reply, &mut block.tuples, meter)?,
                is_reply,
            }),
            None => None,
        };
        let event = wire::PackedEvent {
            site: number_of(packed.site, &mut block.sites, meter)?,
            tuple: number_of(packed.tuple, &mut block.tuples, meter)?,
            conntrack,
            call: packed.call.upgrade(),
            tunnel: packed.tunnel.map(|tunnel| number_of(tunnel, &mut block.tunnels, meter)).transpose()?,
            sender,
            buffer: packed.buffer.upgrade(),
            content: packed.content.upgrade(),
            ip_id: packed.ip_id,
            length: packed.length,
            payload: packed.payload,
            segment_size: packed.segment_size,
            digest: packed.digest,
            counts: packed.counts.upgrade(),
            dns: None,
        };
        let time = step_by(&mut block.last_event, packed.after);
        Ok(Record::Packet(block.unpack(time, event, Definitions::get)?))
    }
}

/// The value's number among the block's definitions, to which a new one is added.
fn number_of<T: Upgrade<Model: Wire>>(
    shared: Shared<T>,
    definitions: &mut Definitions<T::Model>,
    meter: &mut Meter,
) -> Result<usize, Fault> {
    match shared {
        Shared::Known(number) => Ok(number as usize),
        Shared::New(value) => {
            let value = value.upgrade();
            meter.charge(value.heap_bytes(Measure::All))?;
            definitions.add(Some(value), meter)
        }
    }
}

fn read_json(json: &str, meter: &mut Meter) -> Result<Record, Fault> {
    let record = metered(meter, || serde_json::from_str(json).map(StateRecord::upgrade))?;
    record.map_err(|_| Fault::Damaged)
}
