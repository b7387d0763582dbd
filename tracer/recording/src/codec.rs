//! Records to bytes and back, a block at a time.
//!
//! Events are many, so they are postcard, in which the order of fields and variants is the format. State is rare and
//! will gain fields, so it is JSON.

use std::{hash::Hash, sync::Arc};

use foldhash::HashMap;
use podpath_model::*;
use serde::{Deserialize, Serialize};

/// The JSON of all the state that is in force at once. A node with 10,000 Services has a tenth of this.
const MAX_STATE_BYTES: usize = 512 << 20;

#[derive(Serialize, Deserialize)]
enum Entry<'a> {
    /// Any record that has no entry of its own.
    Json(&'a str),
    /// A snapshot, less its rules, which are those of the namespace's snapshot before.
    Reinspection(&'a str),
    /// Nanoseconds since the block's tick before.
    Tick(i64),
    PacketEvent(PackedSighting),
    FlowCounters {
        after: i64,
        tuple: Shared<Tuple>,
        counts: Counts,
    },
    Verdict(HookVerdict),
    RuleActed(BufferId, u64),
    Route(RouteStep),
    /// It starts each block of any node but the file's first.
    Part(u32),
    DropCounter(DropCounter),
    /// An event with its sender.
    Sent(Shared<Arc<ObjectName>>, PackedSighting),
}

/// Which of the file's nodes the block is from, and its records.
pub fn split_part(block: &[u8]) -> (usize, &[u8]) {
    match postcard::take_from_bytes(block).ok() {
        Some((Entry::Part(part), rest)) => (part as usize, rest),
        _ => (0, block),
    }
}

pub fn part_mark(part: usize) -> Vec<u8> {
    if part == 0 {
        Vec::new()
    } else {
        postcard::to_allocvec(&Entry::Part(part as u32)).expect("a vector takes any length")
    }
}

/// A value that a block spells out once, and then calls by its number.
#[derive(Serialize, Deserialize)]
enum Shared<T> {
    Known(u32),
    New(T),
}

/// The part of an event that most packets at one point have in common.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

#[derive(Serialize, Deserialize)]
struct PackedSighting {
    /// Nanoseconds since the block's event before.
    after: i64,
    site: Shared<Site>,
    call: Option<HookCall>,
    tunnel: Option<Shared<Tunnel>>,
    conntrack: Option<(Shared<Tuple>, Shared<Tuple>, bool)>,
    tuple: Shared<Tuple>,
    // From here on it is the same at each hop, which compresses well.
    buffer: BufferId,
    content: Content,
    ip_id: u32,
    length: u32,
    payload: u32,
    segment_size: u16,
    digest: Option<u32>,
    counts: Option<Counts>,
}

fn share<T: Clone + Eq + Hash>(numbers: &mut HashMap<T, u32>, value: T) -> Shared<T> {
    match numbers.get(&value) {
        Some(&number) => Shared::Known(number),
        None => {
            numbers.insert(value.clone(), numbers.len() as u32);
            Shared::New(value)
        }
    }
}

fn resolve<T: Clone>(values: &mut Vec<T>, shared: Shared<T>) -> Option<T> {
    /// A block is closed long before it has this many.
    const MAX_VALUES: usize = 1 << 20;
    match shared {
        Shared::Known(number) => values.get(number as usize).cloned(),
        Shared::New(value) => (values.len() < MAX_VALUES).then(|| values.push_mut(value).clone()),
    }
}

fn step_to(last: &mut Time, time: Time) -> i64 {
    time.0.wrapping_sub(std::mem::replace(last, time).0) as i64
}

fn step_by(last: &mut Time, nanoseconds: i64) -> Time {
    last.0 = last.0.wrapping_add_signed(nanoseconds);
    *last
}

#[derive(Default)]
struct EncoderBlock {
    bytes: Vec<u8>,
    sites: HashMap<Site, u32>,
    tuples: HashMap<Tuple, u32>,
    tunnels: HashMap<Tunnel, u32>,
    senders: HashMap<Arc<ObjectName>, u32>,
    last_event: Time,
    last_tick: Time,
}

#[derive(Default)]
pub struct Encoder {
    block: EncoderBlock,
    rulesets: HashMap<NetnsId, Arc<Ruleset>>,
}

impl Encoder {
    pub fn length(&self) -> usize {
        self.block.bytes.len()
    }

    pub fn take_block(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.block).bytes
    }

    pub fn push(&mut self, record: &Record) {
        let to_json = |record: &Record| serde_json::to_string(record).expect("state has only text keys");
        let (block, json) = (&mut self.block, &mut String::new());
        let entry = match record {
            Record::Packet(event) => match &event.sender {
                Some(pod) => Entry::Sent(share(&mut block.senders, pod.clone()), block.pack(event)),
                None => Entry::PacketEvent(block.pack(event)),
            },
            &Record::FlowCounters(FlowCounters { time, tuple, counts }) => Entry::FlowCounters {
                after: step_to(&mut block.last_event, time),
                tuple: share(&mut block.tuples, tuple),
                counts,
            },
            &Record::Tick(time) => Entry::Tick(step_to(&mut block.last_tick, time)),
            &Record::DropCounter(tally) => Entry::DropCounter(tally),
            &Record::HookVerdict(verdict) => Entry::Verdict(verdict),
            &Record::RuleActed { buffer, handle } => Entry::RuleActed(buffer, handle),
            Record::Route(step) => Entry::Route(step.clone()),
            Record::Snapshot(snapshot)
                if snapshot.ruleset.value().is_some_and(|rules| self.rulesets.get(&snapshot.netns) == Some(rules)) =>
            {
                *json = to_json(&Record::Snapshot(
                    NetnsSnapshot { ruleset: Reading::Value(Arc::default()), ..NetnsSnapshot::clone(snapshot) }.into(),
                ));
                Entry::Reinspection(json)
            }
            _ => {
                note_ruleset(&mut self.rulesets, record);
                *json = to_json(record);
                Entry::Json(json)
            }
        };
        block.bytes = postcard::to_extend(&entry, std::mem::take(&mut block.bytes)).expect("a vector takes any length");
    }
}

fn note_ruleset(rulesets: &mut HashMap<NetnsId, Arc<Ruleset>>, record: &Record) {
    match record {
        Record::Snapshot(snapshot) => {
            rulesets.extend(snapshot.ruleset.value().map(|rules| (snapshot.netns, rules.clone())))
        }
        Record::NetnsGone(netns) => _ = rulesets.remove(netns),
        _ => {}
    }
}

impl EncoderBlock {
    fn pack(&mut self, event: &PacketEvent) -> PackedSighting {
        let &PacketEvent {
            time,
            buffer,
            followed,
            ref point,
            netns,
            device,
            packet,
            conntrack,
            connection_state,
            ingress,
            routed_to,
            mark,
            frame,
            counts,
            repeat,
            sender: _,
        } = event;
        let Packet { tuple, content, ip_id, ttl, length, payload, segment_size, digest, tunnel } = packet;
        let (point, call) = match *point {
            Point::Netfilter { hook, call } => (Point::Netfilter { hook, call: HookCall(0) }, Some(call)),
            _ => (point.clone(), None),
        };
        let site =
            Site { point, netns, device, ingress, routed_to, mark, frame, connection_state, ttl, followed, repeat };
        PackedSighting {
            after: step_to(&mut self.last_event, time),
            site: share(&mut self.sites, site),
            call,
            tunnel: tunnel.map(|tunnel| share(&mut self.tunnels, tunnel)),
            conntrack: conntrack.map(|entry| {
                (share(&mut self.tuples, entry.original), share(&mut self.tuples, entry.reply), entry.is_reply)
            }),
            tuple: share(&mut self.tuples, tuple),
            buffer,
            content,
            ip_id,
            length,
            payload,
            segment_size,
            digest,
            counts,
        }
    }
}

#[derive(Default)]
struct DecoderBlock {
    sites: Vec<Site>,
    tuples: Vec<Tuple>,
    tunnels: Vec<Tunnel>,
    senders: Vec<Arc<ObjectName>>,
    last_event: Time,
    last_tick: Time,
}

#[derive(Default)]
pub struct Decoder {
    block: DecoderBlock,
    rulesets: HashMap<NetnsId, Arc<Ruleset>>,
    /// The JSON's length for each namespace's state, snapshot and reinspection, and their sum.
    state_bytes: (HashMap<NetnsId, [usize; 3]>, usize),
}

impl Decoder {
    pub fn begin_block(&mut self) {
        self.block = DecoderBlock::default();
    }

    /// Takes a record off the start of the block's bytes. `None` if they make no sense.
    pub fn next(&mut self, bytes: &mut &[u8]) -> Option<Record> {
        let entry;
        (entry, *bytes) = postcard::take_from_bytes(bytes).ok()?;
        let block = &mut self.block;
        Some(match entry {
            Entry::PacketEvent(packed) => Record::Packet(block.unpack(packed)?.into()),
            Entry::Sent(pod, packed) => {
                let sender = Some(resolve(&mut block.senders, pod)?);
                Record::Packet(PacketEvent { sender, ..block.unpack(packed)? }.into())
            }
            Entry::FlowCounters { after, tuple, counts } => Record::FlowCounters(FlowCounters {
                time: step_by(&mut block.last_event, after),
                tuple: resolve(&mut block.tuples, tuple)?,
                counts,
            }),
            Entry::Tick(after) => Record::Tick(step_by(&mut block.last_tick, after)),
            Entry::DropCounter(tally) => Record::DropCounter(tally),
            Entry::Verdict(verdict) => Record::HookVerdict(verdict),
            Entry::RuleActed(buffer, handle) => Record::RuleActed { buffer, handle },
            Entry::Route(step) => Record::Route(step),
            Entry::Part(_) => return None,
            Entry::Reinspection(json) => {
                let Record::Snapshot(snapshot) = serde_json::from_str(json).ok()? else { return None };
                let ruleset = Reading::Value(self.rulesets.get(&snapshot.netns)?.clone());
                self.account(snapshot.netns, 2, json.len())?;
                Record::Snapshot(NetnsSnapshot { ruleset, ..Arc::unwrap_or_clone(snapshot) }.into())
            }
            Entry::Json(json) => {
                let record = serde_json::from_str(json).ok()?;
                note_ruleset(&mut self.rulesets, &record);
                match &record {
                    Record::Netns(netns) => self.account(netns.id, 0, json.len())?,
                    Record::Snapshot(snapshot) => self.account(snapshot.netns, 1, json.len())?,
                    Record::NetnsGone(netns) => {
                        self.state_bytes.1 -= self.state_bytes.0.remove(netns).into_iter().flatten().sum::<usize>()
                    }
                    _ => {}
                }
                record
            }
        })
    }

    /// A small file can hold a great deal of state, so what is kept of it is bounded.
    fn account(&mut self, netns: NetnsId, part: usize, length: usize) -> Option<()> {
        let (lengths, sum) = &mut self.state_bytes;
        *sum = *sum + length - std::mem::replace(&mut lengths.entry(netns).or_default()[part], length);
        (*sum <= MAX_STATE_BYTES).then_some(())
    }
}

impl DecoderBlock {
    fn unpack(&mut self, packed: PackedSighting) -> Option<PacketEvent> {
        let PackedSighting {
            after,
            site,
            call,
            tunnel,
            conntrack,
            tuple,
            buffer,
            content,
            ip_id,
            length,
            payload,
            segment_size,
            digest,
            counts,
        } = packed;
        let Site { point, netns, device, ingress, routed_to, mark, frame, connection_state, ttl, followed, repeat } =
            resolve(&mut self.sites, site)?;
        let point = match point {
            Point::Netfilter { hook, .. } => Point::Netfilter { hook, call: call? },
            _ => point,
        };
        let tunnel = match tunnel {
            Some(tunnel) => Some(resolve(&mut self.tunnels, tunnel)?),
            None => None,
        };
        let conntrack = match conntrack {
            Some((original, reply, is_reply)) => Some(Conntrack {
                original: resolve(&mut self.tuples, original)?,
                reply: resolve(&mut self.tuples, reply)?,
                is_reply,
            }),
            None => None,
        };
        let tuple = resolve(&mut self.tuples, tuple)?;
        let packet = Packet { tuple, content, ip_id, ttl, length, payload, segment_size, digest, tunnel };
        let time = step_by(&mut self.last_event, after);
        Some(PacketEvent {
            time,
            buffer,
            followed,
            point,
            netns,
            device,
            packet,
            conntrack,
            connection_state,
            ingress,
            routed_to,
            mark,
            frame,
            counts,
            repeat,
            sender: None,
        })
    }
}
