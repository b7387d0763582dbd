//! Tells the transmit tracepoint which of the pods' devices it counts at.

use std::collections::{BTreeMap, BTreeSet};

use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use podpath_ebpf::settings::{POD_END_SLOT_BITS, PodEnds, slot};

use super::maps;

type Slots = BTreeMap<u32, PodEnds>;

pub struct PodEndTable {
    /// What the kernel's map holds.
    slots: Slots,
    map: Array<MapData, PodEnds>,
}

impl PodEndTable {
    pub fn new(programs: &mut Ebpf) -> Self {
        Self { slots: Slots::new(), map: maps::take(programs, "POD_ENDS") }
    }

    /// Returns whether all of `wanted` have found room.
    pub fn replace(&mut self, wanted: &BTreeSet<u64>) -> bool {
        let (slots, mut has_all) = arrange(&self.slots, wanted);
        for (index, ends) in slots {
            if self.slots.get(&index) == Some(&ends) {
                continue;
            }
            if maps::succeeded(self.map.set(index, ends, 0)) {
                self.slots.insert(index, ends);
            } else {
                has_all = false;
            }
        }
        has_all
    }
}

/// An end that stays keeps its position, so that a program cannot miss it while its slot is being written.
fn arrange(old: &Slots, wanted: &BTreeSet<u64>) -> (Slots, bool) {
    let kept = |ends: &PodEnds| ends.map(|end| if wanted.contains(&end) { end } else { 0 });
    let mut slots: Slots = old.iter().map(|(&index, ends)| (index, kept(ends))).collect();
    let mut has_all = true;
    for &end in wanted {
        let ends = slots.entry(slot(end, POD_END_SLOT_BITS)).or_default();
        if !ends.contains(&end) {
            has_all &= ends.iter_mut().find(|other| **other == 0).map(|free| *free = end).is_some();
        }
    }
    (slots, has_all)
}

#[cfg(test)]
mod tests {
    use podpath_ebpf::settings::pod_end;

    use super::*;

    #[test]
    fn ends_that_share_a_slot_keep_their_positions_and_a_fifth_is_reported() {
        let ends = (1..).map(|netns| pod_end(netns, 2)).filter(|&end| slot(end, POD_END_SLOT_BITS) == 9);
        let [a, b, c, d, e] = Vec::from_iter(ends.take(5))[..] else { unreachable!() };
        let (crowded, has_all) = arrange(&Slots::new(), &[a, b, c, d, e].into());
        assert_eq!((crowded[&9], has_all), ([a, b, c, d], false));
        let (relieved, has_all) = arrange(&crowded, &[c, d, e].into());
        assert_eq!((relieved[&9], has_all), ([e, 0, c, d], true));
    }
}
