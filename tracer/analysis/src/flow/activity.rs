//! A flow's recent packets, for its sparkline.

use podpath_model::Time;

pub const SLOTS: usize = 12;
pub const SLOT_NANOSECONDS: u64 = 2_000_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    newest_slot: u32,
    /// Oldest first.
    packets: [u32; SLOTS],
}

fn slot(time: Time) -> u32 {
    (time.0 / SLOT_NANOSECONDS) as u32
}

impl Activity {
    pub(super) fn add(&mut self, time: Time, packets: u64) {
        if slot(time) > self.newest_slot {
            *self = Self { newest_slot: slot(time), packets: self.until(time) };
        }
        let age = (self.newest_slot - slot(time)) as usize;
        if let Some(count) = self.packets.iter_mut().rev().nth(age) {
            *count = count.saturating_add(packets.try_into().unwrap_or(u32::MAX));
        }
    }

    /// The packets in each slot up to `now`, oldest first.
    pub fn until(&self, now: Time) -> [u32; SLOTS] {
        let idle = slot(now).saturating_sub(self.newest_slot) as usize;
        std::array::from_fn(|index| self.packets.get(index + idle).copied().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_counts_land_in_their_own_slot_and_all_move_left_with_time() {
        let (mut activity, at) = (Activity::default(), |slot| Time(slot * SLOT_NANOSECONDS));
        [(30, 5), (32, 1), (31, 2), (3, 9)].into_iter().for_each(|(slot, packets)| activity.add(at(slot), packets));
        assert_eq!(activity.until(at(33)), [0, 0, 0, 0, 0, 0, 0, 0, 5, 2, 1, 0]);
    }
}
