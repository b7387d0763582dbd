//! Limits how often something happens, or for how much of the time, and still lets it happen at once after a quiet time.

use std::time::Duration;

use crate::Time;

#[derive(Clone, Copy, Debug)]
pub struct TimeBudget {
    /// Spending some time is paid for after this many times as long.
    share: u32,
    /// How much may be spent that has not been paid for.
    credit: Duration,
    paid_at: Time,
}

impl TimeBudget {
    /// In the long run, one part in `share` of the time can be spent.
    pub const fn new(share: u32, credit: Duration) -> Self {
        Self { share, credit, paid_at: Time(0) }
    }

    pub fn has_room(&self, now: Time) -> bool {
        self.paid_at.since(now) <= self.credit * self.share
    }

    pub fn spend(&mut self, now: Time, cost: Duration) {
        self.paid_at = self.paid_at.max(now) + cost * self.share;
    }
}

/// Each turn uses up one interval of a budget that may take all of the time.
#[derive(Clone, Copy, Debug)]
pub struct RateLimit {
    interval: Duration,
    budget: TimeBudget,
}

impl RateLimit {
    pub fn new(per_second: u32, at_once: u32) -> Self {
        let interval = Duration::from_secs(1) / per_second;
        Self { interval, budget: TimeBudget::new(1, interval * (at_once - 1)) }
    }

    pub fn take_turn(&mut self, now: Time) -> bool {
        let has_room = self.budget.has_room(now);
        if has_room {
            self.budget.spend(now, self.interval);
        }
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_come_in_a_burst_and_then_at_their_rate() {
        let mut budget = RateLimit::new(20, 100);
        assert_eq!((0..500).filter(|_| budget.take_turn(Time(5))).count(), 100);
        assert_eq!((1..=3000).filter(|&step| budget.take_turn(Time(5) + Duration::from_millis(step))).count(), 60);
    }
}
