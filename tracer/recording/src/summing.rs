//! Replaces the events of cleanly finished connections with their totals, when there are many.
//!
//! A connection's end is known only after its first events have come. So the records wait in their order, behind the
//! first connection that may yet be summed. At a low rate none may be, and nothing waits.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use podpath_model::{
    BufferId, ConnectionSum, Counts, Endpoint, HookCall, PacketEvent, Point, RateLimit, Record, RouteStep, Time, Tuple,
};

/// This many connections a second are kept whole, and after a quiet time [`BURST`] at once.
const WHOLE_PER_SECOND: u32 = 20;
const BURST: u32 = 100;
/// A connection that has not ended after this long is kept whole.
const LONGEST_WAIT: Duration = Duration::from_secs(4);
/// The kernel's counters are read a second after an event, so a connection's totals are final after this much silence.
const TOTALS_ARE_FINAL: Duration = Duration::from_millis(1200);
const MAX_WAITING: usize = 150_000;
/// Sums are written every second while that makes no more than this many a second, and otherwise less often.
const SUMS_PER_SECOND: u32 = 50;
const LONGEST_SUM: Duration = Duration::from_secs(30);
/// One connection between the same ends is kept whole this often, to show their path.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(60);
/// Samples have a rate of their own, so that ever new clients do not fill the file.
const SAMPLES_PER_SECOND: u32 = 5;
const FORGET_INTERVAL: Duration = Duration::from_secs(10);

/// What the analysis knows of a connection.
pub struct Connection {
    pub id: u64,
    pub last_seen: Time,
    pub progress: Progress,
    /// Of this connection alone.
    pub sum: ConnectionSum,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Open,
    /// A packet was dropped, refused, unanswered, retransmitted or slow.
    Troubled,
    ClosedCleanly,
}

/// Finds the connection that a packet with this tuple belonged to at this time.
pub type FindConnection<'a> = &'a dyn Fn(Tuple, Time) -> Option<Connection>;

type Ends = (Tuple, Option<Endpoint>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Kept,
    Summed,
}

pub struct Summer {
    waiting: VecDeque<Record>,
    /// The latest tick that has come in.
    now: Time,
    whole: RateLimit,
    samples: RateLimit,
    last_samples: HashMap<Ends, Time>,
    sums: BTreeMap<Ends, ConnectionSum>,
    last_written: Time,
    last_forgotten: Time,
    /// The connections whose events are being left out, each with the time of the last packet in its totals.
    summed: HashMap<u64, Time>,
    /// Later hops, verdicts and route steps name only these.
    summed_buffers: HashSet<BufferId>,
    summed_calls: HashSet<HookCall>,
}

impl Default for Summer {
    fn default() -> Self {
        Self {
            waiting: VecDeque::new(),
            now: Time::default(),
            whole: RateLimit::new(WHOLE_PER_SECOND, BURST),
            samples: RateLimit::new(SAMPLES_PER_SECOND, BURST),
            last_samples: HashMap::default(),
            sums: BTreeMap::new(),
            last_written: Time::default(),
            last_forgotten: Time::default(),
            summed: HashMap::default(),
            summed_buffers: HashSet::default(),
            summed_calls: HashSet::default(),
        }
    }
}

impl Summer {
    pub fn push(&mut self, record: Record) {
        self.now = record.tick().unwrap_or(self.now);
        self.waiting.push_back(record);
    }

    /// The records that need wait no longer. With `is_last`, that is all of them.
    pub fn release(&mut self, find: FindConnection, is_last: bool) -> Vec<Record> {
        let mut released = Vec::new();
        while let Some(record) = self.waiting.pop_front() {
            let Some(fate) = self.fate_of(&record, find, is_last) else {
                self.waiting.push_front(record);
                break;
            };
            if let Some(time) = record.tick() {
                released.extend(self.take_sums(time, false));
                self.forget_old(time);
            }
            if fate == Fate::Kept {
                released.push(record);
            }
        }
        if is_last && !self.sums.is_empty() {
            released.extend(self.take_sums(self.now, true).chain([Record::Tick(self.now)]));
        }
        released
    }

    /// `None` while it must wait.
    fn fate_of(&mut self, record: &Record, find: FindConnection, is_last: bool) -> Option<Fate> {
        let is_summed = match record {
            Record::Packet(event) => self.fate_of_packet(event, find, is_last)? == Fate::Summed,
            Record::FlowCounters(counters) => self.is_in_a_sum(counters.tuple, counters.time, find),
            Record::DropCounter(counter) => self.is_in_a_sum(counter.tuple, counter.after, find),
            Record::QueueWait(wait) => self.is_in_a_sum(wait.tuple, wait.enqueued, find),
            Record::HookVerdict(verdict) => self.summed_calls.remove(&verdict.call),
            Record::RuleActed { buffer, .. } | Record::Route(RouteStep { buffer: Some(buffer), .. }) => {
                self.summed_buffers.contains(buffer)
            }
            _ => false,
        };
        Some(if is_summed { Fate::Summed } else { Fate::Kept })
    }

    fn is_in_a_sum(&self, tuple: Tuple, time: Time, find: FindConnection) -> bool {
        !self.summed.is_empty()
            && find(tuple, time).and_then(|found| self.summed.get(&found.id)).is_some_and(|&until| time <= until)
    }

    fn fate_of_packet(&mut self, event: &PacketEvent, find: FindConnection, is_last: bool) -> Option<Fate> {
        let goes_on = event.followed && self.summed_buffers.contains(&event.buffer);
        let fate = if goes_on || self.is_in_a_sum(event.packet.tuple, event.time, find) {
            Fate::Summed
        } else if !event.followed && !event.repeat && event.packet.segment().is_some_and(|segment| segment.opens()) {
            self.decide(event, find, is_last)?
        } else {
            Fate::Kept
        };
        if fate == Fate::Kept {
            self.summed_buffers.remove(&event.buffer);
            return Some(fate);
        }
        self.summed_buffers.insert(event.buffer);
        if let Point::Netfilter { call, .. } = event.point {
            self.summed_calls.insert(call);
        }
        Some(fate)
    }

    /// Settles the fate of the connection that this SYN opens.
    fn decide(&mut self, syn: &PacketEvent, find: FindConnection, is_last: bool) -> Option<Fate> {
        if self.whole.take_turn(syn.time) {
            return Some(Fate::Kept);
        }
        let can_wait = !is_last && self.now.since(syn.time) < LONGEST_WAIT && self.waiting.len() < MAX_WAITING;
        let is_final = |found: &Connection| is_last || self.now.since(found.last_seen) >= TOTALS_ARE_FINAL;
        match find(syn.packet.tuple, syn.time).filter(|found| found.sum.time == syn.time) {
            Some(found) if found.progress == Progress::Troubled => Some(Fate::Kept),
            Some(found) if found.progress == Progress::ClosedCleanly && is_final(&found) => Some(self.add(&found)),
            _ if can_wait => None,
            _ => Some(Fate::Kept),
        }
    }

    fn add(&mut self, connection: &Connection) -> Fate {
        let (ends, time) = ((connection.sum.tuple, connection.sum.backend), connection.sum.time);
        if !self.last_samples.contains_key(&ends) && self.samples.take_turn(time) {
            self.last_samples.insert(ends, time);
            return Fate::Kept;
        }
        self.summed.insert(connection.id, connection.last_seen);
        let nothing = Counts { closed: true, ..Counts::default() };
        let empty = ConnectionSum { connections: 0, request: nothing, reply: nothing, ..connection.sum };
        let sum = self.sums.entry(ends).or_insert(empty);
        sum.time = time;
        sum.connections += 1;
        for (total, more) in [(&mut sum.request, connection.sum.request), (&mut sum.reply, connection.sum.reply)] {
            total.packets += more.packets;
            total.bytes += more.bytes;
            total.data = total.data.combine(more.data, u64::saturating_add);
        }
        Fate::Summed
    }

    fn take_sums(&mut self, time: Time, is_last: bool) -> impl Iterator<Item = Record> + use<> {
        let interval = Duration::from_secs(self.sums.len() as u64) / SUMS_PER_SECOND;
        let mut due = BTreeMap::new();
        if is_last || time.since(self.last_written) >= interval.clamp(Duration::from_secs(1), LONGEST_SUM) {
            self.last_written = time;
            due = std::mem::take(&mut self.sums);
        }
        due.into_values().map(|sum| Record::Summed(sum.into()))
    }

    fn forget_old(&mut self, time: Time) {
        if time.since(self.last_forgotten) >= FORGET_INTERVAL {
            self.last_forgotten = time;
            self.summed.retain(|_, last_packet| time.since(*last_packet) < FORGET_INTERVAL);
            self.last_samples.retain(|_, sampled| time.since(*sampled) < SAMPLE_INTERVAL);
            self.summed_buffers.clear();
            self.summed_calls.clear();
        }
    }
}
