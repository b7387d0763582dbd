//! When to look at which flow again.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use podpath_model::Time;

use super::FlowId;

type Deadline = (Time, FlowId);

/// A priority queue that is a plain queue for the deadlines that come in order, as those of new flows nearly all do.
#[derive(Default)]
pub struct Deadlines {
    in_order: VecDeque<Deadline>,
    others: BinaryHeap<Reverse<Deadline>>,
}

impl Deadlines {
    pub fn push(&mut self, deadline: Deadline) {
        self.others.push(Reverse(deadline));
    }

    /// For a deadline that is probably later than all that this was given before.
    pub fn append(&mut self, deadline: Deadline) {
        if self.in_order.back() <= Some(&deadline) { self.in_order.push_back(deadline) } else { self.push(deadline) }
    }

    /// Takes the earliest, unless it is after `limit`.
    pub fn pop_until(&mut self, limit: Time) -> Option<Deadline> {
        let other = self.others.peek().map(|&Reverse(other)| other).filter(|&(due, _)| due <= limit);
        let is_next = |first: &mut Deadline| first.0 <= limit && other.is_none_or(|other| *first <= other);
        self.in_order.pop_front_if(is_next).or_else(|| other.inspect(|_| _ = self.others.pop()))
    }

    /// The flows with an appended deadline up to `limit`.
    pub fn appended_until(&self, limit: Time) -> impl Iterator<Item = FlowId> {
        self.in_order.iter().take_while(move |&&(due, _)| due <= limit).map(|&(_, id)| id)
    }

    pub fn retain(&mut self, keep: impl Fn(FlowId) -> bool) {
        self.in_order.retain(|&(_, id)| keep(id));
        self.others.retain(|&Reverse((_, id))| keep(id));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn deadlines_come_out_in_order_however_they_went_in(
            given in prop::collection::vec((0..50u64, 0..5u64, any::<bool>()), 0..60),
            limit in 0..60u64,
        ) {
            let (mut deadlines, mut sorted) = (Deadlines::default(), Vec::new());
            for (due, id, is_appended) in given {
                let deadline = (Time(due), FlowId(id));
                if is_appended { deadlines.append(deadline) } else { deadlines.push(deadline) }
                sorted.push(deadline);
            }
            sorted.sort_unstable();
            let later = sorted.split_off(sorted.partition_point(|&(due, _)| due <= Time(limit)));
            prop_assert_eq!(Vec::from_iter(std::iter::from_fn(|| deadlines.pop_until(Time(limit)))), sorted);
            prop_assert_eq!(Vec::from_iter(std::iter::from_fn(|| deadlines.pop_until(Time(u64::MAX)))), later);
        }
    }
}
