//! Counts the events that never reached user space.

use std::{fs, os::fd::RawFd, time::Duration};

use aya::maps::{MapData, PerCpuArray};
use podpath_model::Time;

/// The ring buffer overflows only while events come, so a quiet node is asked only this often.
const QUIET_INTERVAL: Duration = Duration::from_secs(1);

pub struct Loss {
    without_room: PerCpuArray<MapData, u64>,
    drop_program: Option<RawFd>,
    known: u64,
    asked: Time,
}

impl Loss {
    pub fn new(without_room: PerCpuArray<MapData, u64>, drop_program: Option<RawFd>) -> Self {
        Self { without_room, drop_program, known: 0, asked: Time::default() }
    }

    /// How many more there are than at the last call.
    pub fn take(&mut self, now: Time, is_quiet: bool) -> u64 {
        if is_quiet && now.since(self.asked) < QUIET_INTERVAL {
            return 0;
        }
        let without_room = self.without_room.get(&0, 0).map_or(0, |per_cpu| per_cpu.iter().sum());
        let total = self.known.max(without_room + self.skipped_drops().unwrap_or(0));
        self.asked = now;
        total - std::mem::replace(&mut self.known, total)
    }

    /// The kernel skips a program in an interrupt of that same program. The other hooks run with those disabled.
    fn skipped_drops(&self) -> Option<u64> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.drop_program?)).ok()?;
        info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
    }
}
