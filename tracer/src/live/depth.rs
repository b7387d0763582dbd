//! When live tracing pays for the deep probes: briefly, after a failure that is not yet explained.

use std::time::Duration;

use crate::trace::Time;

/// Long enough for the next retransmission of a stalled handshake.
const STAY: Duration = Duration::from_secs(5);
/// So that a failure that never ends keeps them attached for a small share of the time.
const REST: Duration = Duration::from_secs(55);

#[derive(Default)]
pub struct Depth {
    attached: bool,
    /// When they were last attached.
    since: Option<Time>,
}

impl Depth {
    /// Returns whether they should be attached, if that has changed.
    pub fn update(&mut self, saw_unexplained_failure: bool, now: Time) -> Option<bool> {
        if saw_unexplained_failure && self.since.is_none_or(|since| now.since(since) >= STAY + REST) {
            self.since = Some(now);
        }
        let wanted = self.since.is_some_and(|since| now.since(since) < STAY);
        (std::mem::replace(&mut self.attached, wanted) != wanted).then_some(wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_that_never_ends_is_probed_once_a_minute() {
        let mut depth = Depth::default();
        let change = |second| Some((second, depth.update(second >= 2, Time::default() + Duration::from_secs(second))?));
        assert_eq!((0..70).filter_map(change).collect::<Vec<_>>(), [(2, true), (7, false), (62, true), (67, false)]);
    }
}
