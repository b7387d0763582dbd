//! Makes packet events small: a block defines each site, tuple, tunnel and sender once, and times are steps.

use std::{hash::Hash, sync::Arc};

use foldhash::HashMap;
use podpath_model::*;

use super::{Fault, Input, Measure, Out, Wire, entries::kind};
use crate::memory::Meter;

/// The part of an event that most packets at one point have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Site {
    pub point: Point,
    pub netns: Option<NetnsId>,
    pub device: Option<IfIndex>,
    pub ingress: Option<IfIndex>,
    pub routed_to: Option<IfIndex>,
    pub mark: u32,
    pub frame: Option<Frame>,
    pub connection_state: u32,
    pub ttl: u8,
    pub followed: bool,
    pub repeat: bool,
    pub while_counting: bool,
    pub is_podpaths: bool,
}

/// The rest of an event, with the numbers of the block's definitions in place of their values.
pub struct PackedEvent {
    pub site: usize,
    pub tuple: usize,
    pub conntrack: Option<PackedConntrack>,
    pub call: Option<HookCall>,
    pub tunnel: Option<usize>,
    pub sender: Option<usize>,
    // From here on it is the same at each hop, which compresses well.
    pub buffer: BufferId,
    pub content: Content,
    pub ip_id: u32,
    pub length: u32,
    pub payload: u32,
    pub segment_size: u16,
    pub digest: Option<u32>,
    pub counts: Option<Counts>,
    pub dns: Option<Arc<DnsMessage>>,
}

pub struct PackedConntrack {
    pub original: usize,
    pub reply: usize,
    pub is_reply: bool,
}

structs! {
    Site {
        0 point, 1 netns, 2 device, 3 ingress, 4 routed_to, 5 mark, 6 frame, 7 connection_state, 8 ttl, 9 followed,
        10 repeat, 11 while_counting, 12 is_podpaths,
    }
    #[inline(always)]
    PackedEvent {
        0 site, 1 tuple, 2 conntrack, 3 call, 4 tunnel, 5 sender, 6 buffer, 7 content, 8 ip_id, 9 length, 10 payload,
        11 segment_size, 12 digest, 13 counts, 14 dns,
    }
    #[inline(always)]
    PackedConntrack { 0 original, 1 reply, 2 is_reply }
}

/// Returns the value's number in this block, after writing its definition if it is new.
fn define<T: Wire + Eq + Hash>(numbers: &mut HashMap<T, usize>, kind: u32, value: T, out: &mut Out) -> usize {
    let next = numbers.len();
    *numbers.entry(value).or_insert_with_key(|value| {
        write_entry!(out, kind, value);
        next
    })
}

/// Moves `last` to `time`, and returns the step in nanoseconds.
pub fn step_to(last: &mut Time, time: Time) -> i64 {
    time.0.wrapping_sub(std::mem::replace(last, time).0).cast_signed()
}

/// The reverse of [`step_to`].
pub fn step_by(last: &mut Time, nanoseconds: i64) -> Time {
    last.0 = last.0.wrapping_add_signed(nanoseconds);
    *last
}

#[derive(Default)]
pub struct EncoderBlock {
    pub out: Out,
    sites: HashMap<Site, usize>,
    tuples: HashMap<Tuple, usize>,
    tunnels: HashMap<Tunnel, usize>,
    senders: HashMap<Arc<ObjectName>, usize>,
    last_event: Time,
    pub last_tick: Time,
}

impl EncoderBlock {
    fn define_tuple(&mut self, tuple: Tuple) -> usize {
        define(&mut self.tuples, kind::DEFINE_TUPLE, tuple, &mut self.out)
    }

    /// Tuples are counted back from the newest. Most events are about a recent one, so the same few numbers recur.
    fn tuple_distance(&self, number: usize) -> usize {
        self.tuples.len() - 1 - number
    }

    pub fn push_counters(&mut self, &FlowCounters { time, tuple, counts }: &FlowCounters) {
        let number = self.define_tuple(tuple);
        let distance = self.tuple_distance(number);
        write_entry!(&mut self.out, kind::FLOW_COUNTERS, step_to(&mut self.last_event, time), distance, counts);
    }

    pub fn push_packet(&mut self, event: &PacketEvent) {
        let PacketEvent {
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
            while_counting,
            is_podpaths,
            sender,
            dns,
        } = event.clone();
        let Packet { tuple, content, ip_id, ttl, length, payload, segment_size, digest, tunnel } = packet;
        let (point, call) = match point {
            Point::Netfilter { hook, call } => (Point::Netfilter { hook, call: HookCall(0) }, Some(call)),
            _ => (point, None),
        };
        let site = Site {
            point,
            netns,
            device,
            ingress,
            routed_to,
            mark,
            frame,
            connection_state,
            ttl,
            followed,
            repeat,
            while_counting,
            is_podpaths,
        };
        let tuple = self.define_tuple(tuple);
        let conntrack = conntrack.map(|Conntrack { original, reply, is_reply }| {
            let [original, reply] = [original, reply].map(|tuple| self.define_tuple(tuple));
            PackedConntrack { original: self.tuple_distance(original), reply: self.tuple_distance(reply), is_reply }
        });
        let packed = PackedEvent {
            site: define(&mut self.sites, kind::DEFINE_SITE, site, &mut self.out),
            tuple: self.tuple_distance(tuple),
            conntrack,
            call,
            tunnel: tunnel.map(|tunnel| define(&mut self.tunnels, kind::DEFINE_TUNNEL, tunnel, &mut self.out)),
            sender: sender.map(|sender| define(&mut self.senders, kind::DEFINE_SENDER, sender, &mut self.out)),
            buffer,
            content,
            ip_id,
            length,
            payload,
            segment_size,
            digest,
            counts,
            dns,
        };
        write_entry!(&mut self.out, kind::PACKET, step_to(&mut self.last_event, time), packed);
    }
}

/// A block's definitions of one kind. One that was skipped keeps its number, and the events that use it are skipped.
pub struct Definitions<T>(Vec<Option<T>>);

impl<T> Default for Definitions<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Definitions<T> {
    /// Returns its number.
    pub fn add(&mut self, value: Option<T>, meter: &mut Meter) -> Result<usize, Fault> {
        meter.grow(&mut self.0)?;
        self.0.push(value);
        Ok(self.0.len() - 1)
    }

    pub fn get(&self, number: usize) -> Result<&T, Fault> {
        self.0.get(number).ok_or(Fault::Damaged)?.as_ref().ok_or(Fault::Unknown)
    }

    pub fn get_from_newest(&self, distance: usize) -> Result<&T, Fault> {
        self.0.iter().nth_back(distance).ok_or(Fault::Damaged)?.as_ref().ok_or(Fault::Unknown)
    }
}

#[derive(Default)]
pub struct DecoderBlock {
    pub sites: Definitions<Site>,
    pub tuples: Definitions<Tuple>,
    pub tunnels: Definitions<Tunnel>,
    pub senders: Definitions<Arc<ObjectName>>,
    pub last_event: Time,
    pub last_tick: Time,
}

impl DecoderBlock {
    /// It keeps the room for tuples, which the next block will need as well.
    pub fn clear(&mut self) {
        self.tuples.0.clear();
        *self = Self { tuples: std::mem::take(&mut self.tuples), ..Self::default() };
    }

    pub fn heap_bytes(&self) -> usize {
        self.sites.0.heap_bytes(Measure::All)
            + self.tuples.0.heap_bytes(Measure::All)
            + self.tunnels.0.heap_bytes(Measure::All)
            + self.senders.0.heap_bytes(Measure::All)
    }

    /// The formats differ in how they number tuples, so `find_tuple` looks them up.
    #[inline(always)]
    pub fn unpack(
        &self,
        time: Time,
        packed: PackedEvent,
        find_tuple: impl Fn(&Definitions<Tuple>, usize) -> Result<&Tuple, Fault>,
    ) -> Result<Arc<PacketEvent>, Fault> {
        let PackedEvent { buffer, content, ip_id, length, payload, segment_size, digest, counts, .. } = packed;
        let &Site {
            ref point,
            netns,
            device,
            ingress,
            routed_to,
            mark,
            frame,
            connection_state,
            ttl,
            followed,
            repeat,
            while_counting,
            is_podpaths,
        } = self.sites.get(packed.site)?;
        let point = match *point {
            Point::Netfilter { hook, .. } => Point::Netfilter { hook, call: packed.call.ok_or(Fault::Damaged)? },
            _ => point.clone(),
        };
        let conntrack = match packed.conntrack {
            Some(PackedConntrack { original, reply, is_reply }) => Some(Conntrack {
                original: *find_tuple(&self.tuples, original)?,
                reply: *find_tuple(&self.tuples, reply)?,
                is_reply,
            }),
            None => None,
        };
        let tuple = *find_tuple(&self.tuples, packed.tuple)?;
        let tunnel = packed.tunnel.map(|number| self.tunnels.get(number)).transpose()?.copied();
        Ok(Arc::new(PacketEvent {
            time,
            buffer,
            followed,
            point,
            netns,
            device,
            packet: Packet { tuple, content, ip_id, ttl, length, payload, segment_size, digest, tunnel },
            conntrack,
            connection_state,
            ingress,
            routed_to,
            mark,
            frame,
            counts,
            repeat,
            while_counting,
            is_podpaths,
            sender: packed.sender.map(|number| self.senders.get(number)).transpose()?.cloned(),
            dns: packed.dns,
        }))
    }
}
