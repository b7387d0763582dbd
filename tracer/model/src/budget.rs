//! Limits how much of the time goes on something, and still lets it happen at once after a quiet time.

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

    /// For [`Self::take_turn`].
    pub fn of_turns(per_second: u32, at_once: u32) -> Self {
        Self::new(1_000_000_000 / per_second, Duration::from_nanos((at_once - 1).into()))
    }

    pub fn has_room(&self, now: Time) -> bool {
        self.paid_at.since(now) <= self.credit * self.share
    }

    pub fn spend(&mut self, now: Time, cost: Duration) {
        self.paid_at = self.paid_at.max(now) + cost * self.share;
    }

    pub fn take_turn(&mut self, now: Time) -> bool {
        let has_room = self.has_room(now);
        if has_room {
            self.spend(now, Duration::from_nanos(1));
        }
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_come_in_a_burst_and_then_at_their_rate() {
        let mut budget = TimeBudget::of_turns(20, 100);
        assert_eq!((0..500).filter(|_| budget.take_turn(Time(5))).count(), 100);
        assert_eq!((1..=3000).filter(|&step| budget.take_turn(Time(5) + Duration::from_millis(step))).count(), 60);
    }
}
