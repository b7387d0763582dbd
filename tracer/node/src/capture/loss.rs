//! Counts the events that never reached user space.

use std::{fs, os::fd::RawFd, time::Duration};

use aya::maps::{MapData, PerCpuArray};
use podpath_model::Time;

/// The ring buffer overflows only while events come, so on a quiet node the counts are read only this often.
const QUIET_INTERVAL: Duration = Duration::from_secs(1);

pub struct Loss {
    unsent: PerCpuArray<MapData, u64>,
    drop_program: Option<RawFd>,
    reported: u64,
    last_read: Time,
}

impl Loss {
    pub fn new(unsent: PerCpuArray<MapData, u64>, drop_program: Option<RawFd>) -> Self {
        Self { unsent, drop_program, reported: 0, last_read: Time::default() }
    }

    /// How many events have been lost since the last call.
    pub fn take(&mut self, now: Time, is_quiet: bool) -> u64 {
        if is_quiet && now.since(self.last_read) < QUIET_INTERVAL {
            return 0;
        }
        let unsent = self.unsent.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum());
        let total = self.reported.max(unsent + self.skipped_drops().unwrap_or(0));
        self.last_read = now;
        total - std::mem::replace(&mut self.reported, total)
    }

    /// The kernel skips a program when an interrupt would run it inside itself. Only the drop hook can be interrupted so.
    fn skipped_drops(&self) -> Option<u64> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.drop_program?)).ok()?;
        info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
    }
}
