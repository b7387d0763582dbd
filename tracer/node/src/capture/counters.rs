//! Collects the counts of packets that were not followed.
//!
//! The kernel follows a packet whenever a counter has been quiet for its refresh interval. So one read of the counter,
//! an interval after its last event, misses nothing, and an idle node costs no reads at all.

use std::{collections::VecDeque, time::Duration};

use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use foldhash::HashMap;
use podpath_ebpf::{
    counter::{Counter, REFRESH_INTERVAL},
    event::{EvictionEvent, SkbEvent, flag, hook},
    headers::tcp,
    table::Entry,
};
use podpath_model::{DropCounter, Record, Time, Tuple};

use super::{
    clock, decode,
    maps::{self, Plain},
};

/// So many evicted counters take up to 8 MiB. In a worse flood, the rest count as lost.
const MAX_EVICTED: usize = 28_000;

/// A counter as it was at an event.
struct Reported {
    time: Time,
    key: u64,
    place: u32,
    tuple: Tuple,
    packets: u64,
    is_drop: bool,
}

impl Reported {
    fn news_in(&self, counter: &Counter) -> Option<Record> {
        if counter.packets == self.packets {
            None
        } else if self.is_drop {
            Some(Record::DropCounter(DropCounter { after: self.time, tuple: self.tuple, packets: counter.packets }))
        } else {
            // Another connection may have taken the ports. It has events of its own, and the kernel has sent these totals.
            (clock::from_kernel(counter.first_packet) <= self.time).then(|| decode::flow_counters(self.tuple, counter))
        }
    }
}

pub struct CounterReader {
    map: Array<MapData, Plain<Entry>>,
    /// How long after an event its counter is read.
    pub delay: Duration,
    unread: VecDeque<Reported>,
    /// Those that were gone from the table at the last read. Their evictions may still be in the ring buffer.
    missed: Vec<Reported>,
    /// The last totals of those that were evicted before they were due.
    evicted: HashMap<u64, Counter>,
    /// The flows whose totals are incomplete.
    lost: Vec<Tuple>,
}

impl CounterReader {
    pub fn new(programs: &mut Ebpf) -> Self {
        let delay = Duration::from_nanos(REFRESH_INTERVAL);
        Self {
            map: maps::take(programs, "COUNTERS"),
            delay,
            unread: VecDeque::new(),
            missed: Vec::new(),
            evicted: HashMap::default(),
            lost: Vec::new(),
        }
    }

    pub fn note(&mut self, event: &SkbEvent) {
        if let Some(tuple) = decode::tuple(&event.headers.tuple).filter(|_| event.flags & flag::COUNTED != 0) {
            // The flow has outlasted its counter, and the new one starts from nothing.
            let starts_midway = event.counter.packets == 1 && event.headers.tcp_flags & tcp::SYN == 0;
            if starts_midway && self.evicted.contains_key(&event.counter_key) {
                self.lost.push(tuple);
            }
            self.unread.push_back(Reported {
                time: clock::from_kernel(event.time),
                key: event.counter_key,
                place: event.counter_place as u32,
                tuple,
                packets: event.counter.packets,
                is_drop: event.hook == hook::DROP,
            });
        }
    }

    pub fn note_eviction(&mut self, event: &EvictionEvent) {
        if self.evicted.len() < MAX_EVICTED {
            self.evicted.insert(event.key, event.counter);
        }
    }

    /// Returns the flows whose counts have been lost to an eviction. The ring buffer must be read between two calls.
    pub fn read_due(&mut self, now: Time, mut sink: impl FnMut(Record)) -> Vec<Tuple> {
        for reported in std::mem::take(&mut self.missed) {
            match self.counter_of(&reported) {
                Some(counter) => reported.news_in(&counter).into_iter().for_each(&mut sink),
                None => self.lost.push(reported.tuple),
            }
        }
        while let Some(reported) = self.unread.pop_front_if(|reported| reported.time + self.delay <= now) {
            match self.counter_of(&reported) {
                Some(counter) => reported.news_in(&counter).into_iter().for_each(&mut sink),
                None => self.missed.push(reported),
            }
        }
        self.evicted.retain(|_, counter| clock::from_kernel(counter.last_packet) + self.delay > now);
        std::mem::take(&mut self.lost)
    }

    fn counter_of(&self, reported: &Reported) -> Option<Counter> {
        let span =
            |counter: &Counter| clock::from_kernel(counter.first_packet)..=clock::from_kernel(counter.last_packet);
        let evicted = self.evicted.get(&reported.key).filter(|counter| span(counter).contains(&reported.time));
        evicted.copied().or_else(|| {
            let Plain(entry) = self.map.get(&reported.place, 0).ok()?;
            (entry.key == reported.key).then_some(entry.counter)
        })
    }
}
