//! Where a node's records lie on the clock that all share, and how sure that is.

use std::{ops::Range, time::Duration};

use podpath_model::Time;

#[derive(Clone, Debug, Default)]
pub struct ClockOffset {
    /// Nanoseconds from its own clock to the common one.
    pub shift: i64,
    /// When it was recording, by its own clock.
    pub span: Range<Time>,
    /// How its clock is related to each other node's, by that node's number.
    pub ties: Vec<Option<ClockSync>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockSync {
    /// Packets that both saw, or that each shares with a third.
    Packets,
    SameKernel,
    /// Both kernels say that their clocks are right, to within this much together.
    Synchronised(Duration),
}

impl ClockSync {
    /// The possible error of the common clock, plus the time that a packet can take between the nodes.
    pub fn margin(self) -> Duration {
        Duration::from_millis(100) + if let Self::Synchronised(error) = self { error } else { Duration::ZERO }
    }
}

impl ClockOffset {
    pub fn common(&self, own: Time) -> Time {
        own.shifted(self.shift)
    }

    pub fn own(&self, common: Time) -> Time {
        common.shifted(self.shift.saturating_neg())
    }
}
