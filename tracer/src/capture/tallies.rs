//! Collects the counts of packets that were not followed.
//!
//! The kernel follows a packet whenever a counter has been quiet for its refresh interval. So one read of the counter,
//! an interval after its last sighting, misses nothing, and an idle node costs no reads at all.

use std::{collections::VecDeque, time::Duration};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use podpath_ebpf::{
    counter::{Counter, REFRESH_INTERVAL},
    event::{PacketEvent, flag, hook},
};

use super::{
    clock, decode,
    maps::{self, Plain},
};
use crate::trace::{Tally, Time, Tuple};

pub struct Tallies {
    counters: HashMap<MapData, u64, Plain<Counter>>,
    /// When to read which counter, and the packets it had counted when last seen.
    due: VecDeque<(Time, u64, Tuple, u64)>,
}

impl Tallies {
    pub fn new(programs: &mut Ebpf) -> Self {
        Self { counters: maps::take(programs, "COUNTERS"), due: VecDeque::new() }
    }

    pub fn note(&mut self, event: &PacketEvent) {
        if event.flags & flag::COUNTED != 0
            && event.hook != hook::DROP
            && let Some(tuple) = decode::tuple(&event.headers.tuple)
        {
            let due = clock::from_kernel(event.time) + Duration::from_nanos(REFRESH_INTERVAL);
            self.due.push_back((due, event.counter_key, tuple, event.counter.packets));
        }
    }

    pub fn next_due(&mut self, now: Time) -> Option<Tally> {
        while let Some((_, key, tuple, known)) = self.due.pop_front_if(|(due, ..)| *due <= now) {
            if let Ok(Plain(counter)) = self.counters.get(&key, 0)
                && counter.packets != known
            {
                return Some(Tally {
                    time: clock::from_kernel(counter.last_packet),
                    tuple,
                    counts: decode::counts(&counter),
                });
            }
        }
        None
    }
}
