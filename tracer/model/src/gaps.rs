//! What the records leave out, and whether that can hide a packet of some flow.

use std::{collections::VecDeque, net::IpAddr};

use foldhash::HashMap;

use crate::{KernelProbe, NodeState, Selection, Time, Tuple};

/// Past this many pairs, the loss counts as anyone's.
const MAX_PAIRS: usize = 10_000;
const MAX_EARLIER_SELECTIONS: usize = 16;

/// Events that never reached user space.
#[derive(Clone, Debug)]
pub struct LostEvents {
    /// They were lost before this time.
    pub time: Time,
    pub count: u64,
    /// They were all about packets between these pairs of addresses. `None` if they may have been about any.
    pub between: Option<Vec<(IpAddr, IpAddr)>>,
}

#[derive(Clone, Debug, Default)]
pub struct Gaps {
    pub lost_events: u64,
    /// When the latest of the connections began that the records have only in a sum.
    pub last_summed: Option<Time>,
    last_loss: Option<Time>,
    last_loss_of_any_flow: Option<Time>,
    last_loss_between: HashMap<(IpAddr, IpAddr), Time>,
    /// The latest comes first. A filter by name changes with each pod, and that must not hide the other pods' past.
    earlier_selections: VecDeque<(Time, Selection)>,
}

/// Why podpath may not have seen a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlindSpot {
    LostEvents,
    Missing(KernelProbe),
}

fn unordered(one: IpAddr, other: IpAddr) -> (IpAddr, IpAddr) {
    (one.min(other), one.max(other))
}

impl Gaps {
    pub(crate) fn add(&mut self, LostEvents { time, count, between }: &LostEvents) {
        self.lost_events = self.lost_events.saturating_add(*count);
        self.last_loss = Some(*time);
        match between {
            Some(pairs) if self.last_loss_between.len() + pairs.len() <= MAX_PAIRS => {
                self.last_loss_between.extend(pairs.iter().map(|&(one, other)| (unordered(one, other), *time)));
            }
            _ => {
                self.last_loss_between.clear();
                self.last_loss_of_any_flow = Some(*time);
            }
        }
    }

    /// All the loss so far, in one record.
    pub(crate) fn total(&self) -> Option<LostEvents> {
        self.last_loss.map(|time| LostEvents { time, count: self.lost_events, between: None })
    }
}

impl NodeState {
    pub(crate) fn select(&mut self, selection: Selection) {
        if let Some(earlier) = self.selection.replace((self.now, selection)) {
            self.gaps.earlier_selections.push_front(earlier);
            self.gaps.earlier_selections.truncate(MAX_EARLIER_SELECTIONS);
        }
    }

    /// Since when the kernel's filter has admitted this tuple without a break. `None` if it does not now.
    pub fn selected_since(&self, tuple: Tuple) -> Option<Time> {
        let selections = self.selection.iter().chain(&self.gaps.earlier_selections);
        selections.take_while(|(_, selection)| selection.admits(tuple)).map(|&(since, _)| since).last()
    }

    /// `None` if `probes` would have shown whatever has happened since that time to a packet with one of these tuples.
    pub fn blind_spot(
        &self,
        tuples: impl IntoIterator<Item = Tuple>,
        since: Time,
        probes: &[KernelProbe],
    ) -> Option<BlindSpot> {
        let last_loss =
            |tuple: Tuple| self.gaps.last_loss_between.get(&unordered(tuple.src.address, tuple.dst.address));
        if tuples.into_iter().filter_map(last_loss).chain(&self.gaps.last_loss_of_any_flow).any(|&time| time >= since) {
            return Some(BlindSpot::LostEvents);
        }
        probes.iter().copied().find(|&probe| self.coverage.lacks(probe)).map(BlindSpot::Missing)
    }

    /// The same for the whole trace, and a packet whose addresses are not known.
    pub fn any_blind_spot(&self, probes: &[KernelProbe]) -> Option<BlindSpot> {
        self.gaps.last_loss.map(|_| BlindSpot::LostEvents).or_else(|| self.blind_spot([], Time::default(), probes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Protocol, Record, testing::*};

    #[test]
    fn a_new_address_in_the_filter_leaves_the_others_selected() {
        let mut state = NodeState::default();
        for (time, hosts) in [(10, &[1, 3][..]), (20, &[1]), (30, &[1, 3])] {
            let addresses = Some(hosts.iter().map(|host| ip(&format!("10.0.0.{host}")).into()).collect());
            state.apply(&Record::Tick(Time(time)));
            state.apply(&Record::Selection(Selection { addresses, ..Selection::default() }));
        }
        let since = |src| state.selected_since(tuple(Protocol::Tcp, src, "10.0.0.2:80"));
        assert_eq!(["10.0.0.1:5", "10.0.0.3:5", "10.0.0.4:5"].map(since), [Some(Time(10)), Some(Time(30)), None]);
    }

    #[test]
    fn loss_hides_only_packets_between_the_same_addresses_and_from_before_it() {
        let mut state = NodeState::default();
        let [flooded, quiet] = ["10.0.0.1:5", "10.0.0.3:5"].map(|src| tuple(Protocol::Tcp, src, "10.0.0.2:80"));
        let between = Some(vec![(ip("10.0.0.2"), ip("10.0.0.1"))]);
        state.apply(&Record::Lost(LostEvents { time: Time(10), count: 5, between }));
        assert_eq!(state.blind_spot([quiet, flooded], Time(9), &[]), Some(BlindSpot::LostEvents));
        assert_eq!(state.blind_spot([flooded], Time(11), &[]), None);
        assert_eq!(state.blind_spot([quiet], Time(9), &[]), None);
        assert_eq!(state.any_blind_spot(&[]), Some(BlindSpot::LostEvents));

        state.apply(&Record::Lost(LostEvents { time: Time(20), count: 1, between: None }));
        assert_eq!(state.blind_spot([quiet], Time(9), &[]), Some(BlindSpot::LostEvents));
        assert_eq!(state.gaps.lost_events, 6);
    }
}
