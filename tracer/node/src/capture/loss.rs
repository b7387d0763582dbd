//! Counts the events that never reached user space, and works out whose they were.

use std::{collections::BTreeSet, fs, net::IpAddr, os::fd::RawFd, time::Duration};

use aya::{
    Ebpf,
    maps::{HashMap, MapData, PerCpuArray},
};
use podpath_ebpf::{event::LossCounts, headers::Address};
use podpath_model::{LostEvents, Time, Tuple};

use super::{
    clock,
    maps::{self, Plain},
};

/// The ring buffer overflows only while events come, so on a quiet node the counts are read only this often.
const QUIET_INTERVAL: Duration = Duration::from_secs(1);
/// It bounds the work of one read, and the size of its record.
const MAX_PAIRS: usize = 1024;

pub struct Loss {
    unsent: PerCpuArray<MapData, Plain<LossCounts>>,
    pairs: HashMap<MapData, Plain<[Address; 2]>, u8>,
    pub drop_program: Option<RawFd>,
    reported: LossCounts,
    last_read: Time,
}

impl Loss {
    pub fn new(programs: &mut Ebpf) -> Self {
        Self {
            unsent: maps::take(programs, "LOST"),
            pairs: maps::take(programs, "LOST_BETWEEN"),
            drop_program: None,
            reported: bytemuck::zeroed(),
            last_read: Time::default(),
        }
    }

    /// What has been lost since the last call. `evicted` are the flows whose counters were gone before they were read.
    pub fn take(&mut self, is_quiet: bool, evicted: &[Tuple]) -> Option<LostEvents> {
        let now = clock::now();
        if is_quiet && evicted.is_empty() && now.since(self.last_read) < QUIET_INTERVAL {
            return None;
        }
        self.last_read = now;
        let totals = self.totals();
        let before = std::mem::replace(&mut self.reported, totals);
        let of_any_flow = totals.of_any_flow - before.of_any_flow;
        let count = totals.of_noted_flows - before.of_noted_flows + of_any_flow + evicted.len() as u64;
        if count == 0 {
            return None;
        }
        // The kernel notes a pair before it counts the event, so none is missing here.
        let mut pairs = self.take_pairs();
        pairs.extend(evicted.iter().map(|tuple| (tuple.src.address, tuple.dst.address)));
        let between = (of_any_flow == 0 && pairs.len() <= MAX_PAIRS).then(|| pairs.into_iter().collect());
        Some(LostEvents { time: clock::now(), count, between })
    }

    /// They never fall, even if a read fails.
    fn totals(&self) -> LossCounts {
        let per_cpu = self.unsent.get(&0, 0);
        let sum = |field: fn(&LossCounts) -> u64| -> u64 {
            per_cpu.iter().flat_map(|per_cpu| per_cpu.iter()).map(|Plain(counts)| field(counts)).sum()
        };
        let of_any_flow = sum(|counts| counts.of_any_flow) + self.skipped_drops().unwrap_or(0);
        LossCounts {
            of_noted_flows: sum(|counts| counts.of_noted_flows).max(self.reported.of_noted_flows),
            of_any_flow: of_any_flow.max(self.reported.of_any_flow),
        }
    }

    fn take_pairs(&mut self) -> BTreeSet<(IpAddr, IpAddr)> {
        let keys: Vec<_> = self.pairs.keys().map_while(Result::ok).take(MAX_PAIRS).collect();
        keys.iter().for_each(|key| _ = maps::succeeded(self.pairs.remove(key)));
        keys.into_iter().map(|Plain([src, dst])| (src.into(), dst.into())).collect()
    }

    /// The kernel skips a program when an interrupt would run it inside itself. Only the drop hook can be interrupted so.
    fn skipped_drops(&self) -> Option<u64> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.drop_program?)).ok()?;
        info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
    }
}
