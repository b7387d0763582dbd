//! Collects the counts of packets that were not followed.
//!
//! The kernel follows a packet whenever a counter has been quiet for its refresh interval. So one read of the counter,
//! an interval after its last event, misses nothing, and an idle node costs no reads at all.

use std::{collections::VecDeque, time::Duration};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use podpath_ebpf::{
    counter::{Counter, REFRESH_INTERVAL},
    event::{SkbEvent, flag, hook},
};
use podpath_model::{DropCounter, Record, Time, Tuple};

use super::{
    clock, decode,
    maps::{self, Plain},
};

/// A counter as it was at an event.
struct Reported {
    time: Time,
    key: u64,
    tuple: Tuple,
    packets: u64,
    is_drop: bool,
}

pub struct CounterReader {
    map: HashMap<MapData, u64, Plain<Counter>>,
    /// How long after an event its counter is read.
    pub delay: Duration,
    unread: VecDeque<Reported>,
}

impl CounterReader {
    pub fn new(programs: &mut Ebpf) -> Self {
        let delay = Duration::from_nanos(REFRESH_INTERVAL);
        Self { map: maps::take(programs, "COUNTERS"), delay, unread: VecDeque::new() }
    }

    pub fn note(&mut self, event: &SkbEvent) {
        if let Some(tuple) = decode::tuple(&event.headers.tuple).filter(|_| event.flags & flag::COUNTED != 0) {
            self.unread.push_back(Reported {
                time: clock::from_kernel(event.time),
                key: event.counter_key,
                tuple,
                packets: event.counter.packets,
                is_drop: event.hook == hook::DROP,
            });
        }
    }

    /// Returns the flows whose counters had been evicted from the kernel's map before they were read.
    pub fn read_due(&mut self, now: Time, mut sink: impl FnMut(Record)) -> Vec<Tuple> {
        let mut evicted = Vec::new();
        while let Some(Reported { time, key, tuple, packets, is_drop }) =
            self.unread.pop_front_if(|reported| reported.time + self.delay <= now)
        {
            match self.map.get(&key, 0) {
                Err(_) => evicted.push(tuple),
                Ok(Plain(counter)) if counter.packets == packets => {}
                Ok(Plain(counter)) if is_drop => {
                    sink(Record::DropCounter(DropCounter { after: time, tuple, packets: counter.packets }))
                }
                // Another connection has taken the ports. It has events of its own, and the kernel has sent these totals.
                Ok(Plain(counter)) if clock::from_kernel(counter.first_packet) > time => {}
                Ok(Plain(counter)) => sink(decode::flow_counters(tuple, &counter)),
            }
        }
        evicted
    }
}
