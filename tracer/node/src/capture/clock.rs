//! The kernel programs' clock.

use std::{fs, sync::LazyLock, time::Duration};

use nix::{libc, time::ClockId};
use podpath_model::{Clock, Time};

/// [`Time`] zero on this process's monotonic clock, and on the kernel's. The two differ inside a time namespace.
static ORIGIN: LazyLock<(u64, u64)> = LazyLock::new(|| {
    let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let mut numbers = offsets.split_whitespace().filter_map(|word| word.parse::<i64>().ok());
    let shift = numbers.next().unwrap_or(0) * 1_000_000_000 + numbers.next().unwrap_or(0);
    let own = read(ClockId::CLOCK_MONOTONIC);
    (own, own.saturating_add_signed(-shift))
});

fn read(clock: ClockId) -> u64 {
    Duration::from(clock.now().expect("Linux has this clock")).as_nanos() as u64
}

pub fn now() -> Time {
    let (origin, _) = *ORIGIN;
    Time(read(ClockId::CLOCK_MONOTONIC) - origin)
}

pub(super) fn from_kernel(nanoseconds: u64) -> Time {
    Time(nanoseconds.saturating_sub(ORIGIN.1))
}

pub(super) fn to_kernel(time: Time) -> u64 {
    time.0 + ORIGIN.1
}

pub fn clock() -> Clock {
    // SAFETY: zeroes are a valid `timex`, and with no mode set the call only fills it in.
    let (state, timex) = unsafe {
        let mut timex: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&raw mut timex), timex)
    };
    let is_synchronised = state >= 0 && state != libc::TIME_ERROR;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Clock {
        unix_nanoseconds: read(ClockId::CLOCK_REALTIME).saturating_sub(now().0),
        max_error_milliseconds: u32::try_from(timex.maxerror / 1000 + 1).ok().filter(|_| is_synchronised),
        uptime_nanoseconds: ORIGIN.1,
        boot: boot.trim().rsplit('-').next().and_then(|digits| u64::from_str_radix(digits, 16).ok()),
    }
}
