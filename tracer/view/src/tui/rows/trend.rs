//! Recent packet counts that can be added up across flows and nodes.

use podpath_analysis::{
    Member,
    flow::{Activity, SLOT_NANOSECONDS, SLOTS},
};
use podpath_model::Time;

/// A period of two seconds on the clock that all nodes share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(u64);

impl Slot {
    /// The slot that this node's records have reached.
    pub fn current(node: &Member) -> Self {
        Self::of(node.offset.common(node.analysis.state.now))
    }

    pub fn of(time: Time) -> Self {
        Self(time.0 / SLOT_NANOSECONDS)
    }

    pub fn back(self, slots: u64) -> Self {
        Self(self.0.saturating_sub(slots))
    }

    pub fn age_at(self, now: Self) -> usize {
        now.0.saturating_sub(self.0).try_into().unwrap_or(usize::MAX)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trend {
    newest: Slot,
    /// Oldest first.
    packets: [u32; SLOTS],
}

impl Trend {
    pub fn of(activity: &Activity, node: &Member) -> Self {
        Self { newest: Slot::current(node), packets: activity.until(node.analysis.state.now) }
    }

    /// The packets in each slot up to `now`, oldest first.
    pub fn until(&self, now: Slot) -> [u32; SLOTS] {
        let expired = self.newest.age_at(now).min(SLOTS);
        let mut packets = [0; SLOTS];
        packets[..SLOTS - expired].copy_from_slice(&self.packets[expired..]);
        packets
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u32::wrapping_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u32::wrapping_sub);
    }

    fn combine(&mut self, other: &Self, operation: fn(u32, u32) -> u32) {
        let newest = self.newest.max(other.newest);
        let own = self.until(newest);
        let others = other.until(newest);
        *self = Self { newest, packets: std::array::from_fn(|slot| operation(own[slot], others[slot])) };
    }
}
