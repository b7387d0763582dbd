use std::{
    ops::Add,
    time::{Duration, SystemTime},
};

/// A packet's path is taken as complete once no event has been added to it for this long.
pub const SETTLE: Duration = Duration::from_millis(20);

/// Nanoseconds since podpath started on the node, by its kernel's monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub u64);

impl Time {
    pub fn shifted(self, nanoseconds: i64) -> Self {
        Self(self.0.saturating_add_signed(nanoseconds))
    }

    /// The time from `earlier` to this time. It is zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// What a node's clocks read at [`Time`] zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Clock {
    pub unix_nanoseconds: u64,
    /// How far off that can be, if the kernel says that its clock is synchronised.
    pub max_error_milliseconds: Option<u32>,
    pub uptime_nanoseconds: u64,
    /// Nodes that share a kernel, as kind's do, have the same.
    pub boot: Option<u64>,
}

impl Clock {
    pub fn wall(&self, time: Time) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.unix_nanoseconds.saturating_add(time.0))
    }
}
