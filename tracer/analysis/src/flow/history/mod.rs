//! One flow: what it has sent, what came back, and whether it is failing.

mod packets;
mod queries;
mod symptoms;
mod timing;
mod waits;

use std::{sync::Arc, time::Duration};

use podpath_model::{Counts, Endpoint, IfIndex, Packet, PacketEvent, Time, Tuple};
use serde::Serialize;
use smallvec::SmallVec;

use self::queries::Queries;
pub use self::{
    queries::QueryResult,
    symptoms::{Pause, Reset, Symptom, SymptomKind},
    timing::Crossing,
    waits::{REPLY_TIMEOUT, REPLY_TIMEOUT_IN_TRANSIT, Wait},
};
use super::{Activity, End, Landmarks, Parties, Path, Tally, landmarks, losses::DropCount};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub(super) u64);

impl FlowId {
    /// Later flows have higher numbers.
    pub fn number(self) -> u64 {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Request,
    Reply,
}

impl Direction {
    pub fn opposite(self) -> Self {
        if self == Self::Request { Self::Reply } else { Self::Request }
    }
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Failing,
    /// It gets through, with a delay that an application would feel.
    Degraded,
    /// It failed, and has got through since.
    Recovered,
    /// It failed because its pod was starting or had just gone.
    Expected,
    Waiting,
    Answered,
    /// No reply came, and the protocol needs none.
    OneWay,
    Closed,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    pub direction: Direction,
    /// The packet that failed.
    pub path: Arc<Path>,
    /// The reset or ICMP error that came back.
    pub answer: Option<Arc<Path>>,
    pub is_over: bool,
}

impl Failure {
    pub fn of_silence(direction: Direction, path: Arc<Path>) -> Self {
        Self { kind: FailureKind::of_silence(&path), direction, path, answer: None, is_over: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Dropped,
    Refused,
    Unanswered,
}

impl FailureKind {
    /// The failure of a packet that got no reply. If the kernel freed it for no known reason, that was a drop after all.
    pub fn of_silence(path: &Path) -> Self {
        if path.end == End::Dropped { Self::Dropped } else { Self::Unanswered }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Side {
    pub path: Option<Arc<Path>>,
    pub counts: Counts,
    pub last_packet: Option<Time>,
    pub wait: Option<Wait>,
    /// A segment that the kernel freed without saying why.
    doubtful: Option<Arc<Path>>,
    crossing: Option<Crossing>,
    /// The sequence number of the first packet that was too large for some paths.
    pub first_large_seq: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Flow {
    pub id: FlowId,
    /// The request's addresses and ports before any NAT.
    pub tuple: Tuple,
    /// Where DNAT sent the request.
    pub backend: Option<Endpoint>,
    pub parties: Parties,
    pub first_seen: Time,
    pub last_seen: Time,
    pub request: Side,
    pub reply: Side,
    pub activity: Activity,
    /// From the first SYN, DNS query or ping to its answer.
    pub handshake: Option<Duration>,
    /// The flow's latest failure.
    pub failure: Option<Failure>,
    symptom: Option<Box<Symptom>>,
    /// Rises whenever `failure` or `symptom` becomes a different one.
    pub revision: u32,
    /// Its failure comes with its pod's start or end.
    pub is_expected: bool,
    pub is_podpaths: bool,
    /// The sequence number of the SYN, if that was seen.
    pub first_seq: Option<u32>,
    /// The uplink that the SYN left by.
    pub syn_exit: Option<IfIndex>,
    pub landmarks: Option<Box<Landmarks>>,
    /// The packets that the flow lost to its failure. The node's drop counts include them.
    pub dropped: DropCount,
    /// False while an idle flow has given its paths up to save memory.
    pub has_paths: bool,
    /// How many connections it stands for, if a recording has only their totals.
    pub summed: Option<u32>,
    /// The flow table's keys for this flow, one for each tuple that NAT has given it.
    pub(super) keys: SmallVec<[u64; 2]>,
    pub(super) next_review: Option<Time>,
    /// The connection that had these ports before.
    pub(super) replaced: Option<FlowId>,
    pub(super) queries: Option<Box<Queries>>,
    /// The latest.
    pub(super) pause: Option<Box<Pause>>,
    pub(super) server_ttl: Option<u8>,
    /// It waits for the counts that tell whether the connection was done.
    reset: Option<Box<Reset>>,
    /// Whether its server's response has been counted as quick or slow.
    pub(super) is_response_counted: bool,
    accepted: bool,
    is_reset_by_client: bool,
    /// Whether its backend has been credited with an answer, and charged with a failure.
    pub(super) counted_as: (bool, bool),
    /// Whether it has been counted among the connections that worked.
    pub(super) has_succeeded: bool,
    /// What the request and the reply have added to their pair's tallies.
    pub(super) tallied: [Tally; 2],
}

// The allocator's next size is 1,024 bytes, which would take 12 MiB more for a full table.
const _: () = assert!(size_of::<Flow>() <= 896);

impl Flow {
    pub(super) fn new(id: FlowId, tuple: Tuple, time: Time) -> Self {
        Self {
            id,
            tuple,
            backend: None,
            parties: Parties::default(),
            first_seen: time,
            last_seen: time,
            request: Side::default(),
            reply: Side::default(),
            failure: None,
            symptom: None,
            revision: 0,
            is_podpaths: false,
            is_expected: false,
            activity: Activity::default(),
            handshake: None,
            first_seq: None,
            syn_exit: None,
            landmarks: None,
            dropped: DropCount::default(),
            has_paths: false,
            summed: None,
            keys: SmallVec::new(),
            next_review: None,
            replaced: None,
            queries: None,
            pause: None,
            server_ttl: None,
            reset: None,
            is_response_counted: false,
            accepted: false,
            is_reset_by_client: false,
            counted_as: (false, false),
            has_succeeded: false,
            tallied: Default::default(),
        }
    }

    pub fn side(&self, direction: Direction) -> &Side {
        if direction == Direction::Request { &self.request } else { &self.reply }
    }

    fn side_mut(&mut self, direction: Direction) -> &mut Side {
        if direction == Direction::Request { &mut self.request } else { &mut self.reply }
    }

    /// Where the request goes in the end.
    pub fn destination(&self) -> Endpoint {
        self.backend.unwrap_or(self.tuple.dst)
    }

    /// From the first packet of a connection of `why` until its answer was back.
    pub fn connect_time(&self) -> Option<Duration> {
        let landmarks = self.landmarks.as_ref()?;
        Some(landmarks.reply.as_ref()?.last().time.since(landmarks.request.as_ref()?.first().time))
    }

    /// Whether this request's sequence number shows that the client has sent more than all that has come from it.
    pub(super) fn has_missed_data(&self, request: &Packet) -> bool {
        let Some((segment, first_seq)) = request.segment().zip(self.first_seq) else { return false };
        i64::from(segment.seq.wrapping_sub(first_seq) as i32) > self.request.counts.bytes.try_into().unwrap_or(i64::MAX)
    }

    pub fn is_size_probe(&self, packet: &Packet) -> bool {
        landmarks::is_size_probe(packet, self.first_seq)
            || self.landmarks.as_ref().is_some_and(|known| known.is_echo(packet))
    }

    /// This node's path of a size probe like that one.
    pub fn size_probe_like(&self, packet: &Packet) -> Option<&Arc<Path>> {
        self.landmarks.as_ref()?.size_probe(packet.length).filter(|_| self.is_size_probe(packet))
    }

    pub fn active_failure(&self) -> Option<&Failure> {
        self.failure.as_ref().filter(|failure| !failure.is_over)
    }

    /// Whether it has ever had a failure or a symptom.
    pub fn has_had_trouble(&self) -> bool {
        self.failure.is_some() || self.symptom.is_some()
    }

    pub fn health(&self) -> Health {
        match &self.failure {
            _ if self.is_expected => Health::Expected,
            None if let Some(symptom) = &self.symptom => match symptom.is_over {
                true => Health::Recovered,
                false if symptom.kind.only_delays() => Health::Degraded,
                false => Health::Failing,
            },
            Some(failure) if !failure.is_over => Health::Failing,
            Some(_) => Health::Recovered,
            None if self.request.counts.closed || self.reply.counts.closed => Health::Closed,
            None if self.request.last_packet.is_some() && self.reply.last_packet.is_some() => Health::Answered,
            None if self.is_waiting() => Health::Waiting,
            None => Health::OneWay,
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.request.wait.is_some() || self.reply.wait.is_some()
    }

    /// How often the packet that awaits an answer has been sent.
    pub fn tries(&self, direction: Direction) -> u32 {
        self.side(direction).wait.as_ref().map_or(1, |wait| wait.sent)
    }

    pub(super) fn count(&mut self, direction: Direction, counts: Option<&Counts>, time: Time) {
        self.last_seen = self.last_seen.max(time);
        let side = self.side_mut(direction);
        let is_latest = Some(time) >= side.last_packet;
        side.last_packet = side.last_packet.max(Some(time));
        // Each point counts every packet that reaches it, so the flow's total is the largest.
        let Some(new) = counts else { return };
        let old = &mut side.counts;
        let added = new.packets.saturating_sub(old.packets);
        old.packets += added;
        old.bytes = old.bytes.max(new.bytes);
        old.retransmissions = old.retransmissions.max(new.retransmissions);
        old.closed |= new.closed;
        old.finished |= new.finished;
        old.data = old.data.combine(new.data, u64::max);
        old.first_data = old.first_data.into_iter().chain(new.first_data).min();
        if is_latest {
            old.zero_window_since =
                new.zero_window_since.map(|since| old.zero_window_since.unwrap_or(since).min(since));
        }
        old.ack = if is_latest { new.ack.or(old.ack) } else { old.ack.or(new.ack) };
        self.activity.add(time, added);
    }

    pub fn connections(&self) -> u64 {
        self.summed.map_or(1, u64::from)
    }

    /// Whether it is a TCP connection that was seen from its handshake to its end.
    pub fn has_opened_and_closed(&self) -> bool {
        let has_opened = self.first_seq.is_some() && self.handshake.is_some() && self.request.counts.ack.is_some();
        let has_closed = self.is_reset_by_client || self.request.counts.closed && self.reply.counts.closed;
        has_opened && has_closed && !self.is_waiting()
    }

    fn events(&self) -> impl Iterator<Item = &PacketEvent> {
        let failed = self.failure.iter().map(|failure| &failure.path);
        self.request.path.iter().chain(&self.reply.path).chain(failed).flat_map(|path| path.events())
    }

    /// Conntrack keeps no entry for a SYN that is dropped or waits for its neighbour, so the Service picks again for
    /// the next. What happens on the way to each backend is then a flow of its own.
    pub(super) fn has_other_backend(&self, syn: &Path) -> bool {
        let pick = |event: &PacketEvent| {
            let entry = event.conntrack.filter(|entry| entry.reply.src != entry.original.dst)?;
            Some(((event.netns, entry.original), entry.reply.src))
        };
        let Some((call, backend)) = syn.events().find_map(pick) else { return false };
        self.events().filter_map(pick).any(|(other_call, other)| other_call == call && other != backend)
    }

    /// Each form that NAT is known to have given its packets.
    pub fn tuples(&self) -> impl Iterator<Item = Tuple> {
        let tuples =
            self.events().flat_map(|event| [Some(event.packet.tuple), event.conntrack.map(|entry| entry.reply)]);
        tuples.flatten().chain([self.tuple])
    }

    pub fn packets(&self) -> u64 {
        self.request.counts.packets.saturating_add(self.reply.counts.packets)
    }

    pub fn bytes(&self) -> u64 {
        self.request.counts.bytes.saturating_add(self.reply.counts.bytes)
    }

    pub fn retransmissions(&self) -> u32 {
        self.request.counts.retransmissions.saturating_add(self.reply.counts.retransmissions)
    }
}
