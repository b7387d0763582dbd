//! Decides when live tracing pays for the devices' tracepoints.

use std::time::Duration;

use podpath_model::{Time, TimeBudget};

/// Long enough to see a SYN sent again twice.
const SPELL: Duration = Duration::from_millis(3200);
/// In the long run, the tracepoints are attached for one part in this many.
const SHARE: u32 = 16;
/// After a quiet time, this many spells can follow each other at once.
const BURST: u32 = 4;

pub struct Following {
    until: Option<Time>,
    is_on: bool,
    budget: TimeBudget,
}

impl Default for Following {
    fn default() -> Self {
        Self { until: None, is_on: false, budget: TimeBudget::new(SHARE, SPELL * (BURST - 1)) }
    }
}

impl Following {
    pub fn request(&mut self, now: Time) {
        if self.until.is_none() && self.budget.has_room(now) {
            self.until = Some(now + SPELL);
            self.budget.spend(now, SPELL);
        }
    }

    /// Whether the tracepoints are wanted, if that has changed.
    pub fn next_step(&mut self, now: Time) -> Option<bool> {
        self.until.take_if(|until| *until <= now);
        let is_wanted = self.until.is_some();
        (std::mem::replace(&mut self.is_on, is_wanted) != is_wanted).then_some(is_wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_requests_get_a_burst_and_then_their_share_of_the_time() {
        let mut following = Following::default();
        let mut is_on_at = |tenth: u64| {
            let now = Time::default() + Duration::from_millis(100 * tenth);
            following.request(now);
            following.next_step(now);
            following.is_on
        };
        assert!((0..130).filter(|&tenth| is_on_at(tenth)).count() >= 125);
        let share = (130..36_000).filter(|&tenth| is_on_at(tenth)).count() as f64 / 36_000.0;
        assert!((share * f64::from(SHARE) - 1.0).abs() < 0.05, "{share}");
    }
}
