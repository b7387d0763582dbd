//! How the traffic between two workloads has fared over the last minutes.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashMap;
use podpath_model::Time;

use super::{FlowEntry, Slot};

/// As long as a failed flow is kept.
const KEPT_SLOTS: u64 = 180;
/// The share that fails is taken over at most this many.
const SHARE_SLOTS: usize = 15;
const MAX_PAIRS: usize = 20_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub worked: u64,
    pub failed: u64,
    pub packets: u64,
    pub retransmits: u64,
    /// The longest connect time.
    pub delay: Duration,
}

struct History {
    since: Time,
    samples: BTreeMap<Slot, Sample>,
}

/// By [`Labels::pair`](super::Labels::pair).
#[derive(Default)]
pub struct Histories {
    pairs: HashMap<u64, History>,
    last_sweep: Slot,
}

impl Histories {
    /// Adds what the flow has done since `previous`, and tells it since when its pair has had traffic.
    pub fn note(&mut self, flow: &mut FlowEntry, previous: Option<&FlowEntry>) {
        if self.pairs.len() >= MAX_PAIRS && !self.pairs.contains_key(&flow.labels.pair) {
            return;
        }
        let new = || History { since: flow.first_seen, samples: BTreeMap::new() };
        let history = self.pairs.entry(flow.labels.pair).or_insert_with(new);
        flow.pair_since = history.since;

        let has_become = |test: fn(&FlowEntry) -> bool| test(flow) && !previous.is_some_and(test);
        let first = history.samples.entry(Slot::of(flow.first_seen)).or_default();
        first.worked += flow.totals.connections * u64::from(has_become(|flow| flow.own_state.is_working()));
        first.failed += u64::from(has_become(|flow| flow.own_state.is_troubled()));
        first.delay = first
            .delay
            .max(flow.connect_time.filter(|_| has_become(|flow| flow.connect_time.is_some())).unwrap_or_default());

        let before = previous.map(|previous| previous.totals).unwrap_or_default();
        let last = history.samples.entry(Slot::of(flow.last_seen)).or_default();
        last.packets = last.packets.saturating_add(flow.totals.packets.saturating_sub(before.packets));
        last.retransmits += flow.totals.retransmits.saturating_sub(before.retransmits);
    }

    pub fn forget_old(&mut self, now: Slot) {
        if now.back(KEPT_SLOTS / 10) > self.last_sweep {
            self.last_sweep = now;
            self.pairs.retain(|_, history| {
                history.samples = history.samples.split_off(&now.back(KEPT_SLOTS));
                !history.samples.is_empty()
            });
        }
    }

    /// Of the pair's connections while it was last failing, in percent.
    pub fn failing_share(&self, pair: u64, since: Time) -> Option<u64> {
        let samples = self.pairs.get(&pair)?.samples.range(Slot::of(since)..).rev().map(|(_, sample)| sample);
        let while_failing = samples.skip_while(|sample| sample.failed == 0).take(SHARE_SLOTS);
        let (failed, all) = while_failing
            .fold((0, 0), |(failed, all), sample| (failed + sample.failed, all + sample.failed + sample.worked));
        (failed > 0).then(|| (100 * failed).div_ceil(all))
    }

    /// One for each of the last `count` slots, oldest first.
    pub fn recent(&self, pair: u64, now: Slot, count: usize) -> Vec<Sample> {
        let mut recent = vec![Sample::default(); count];
        for (slot, sample) in self.pairs.get(&pair).into_iter().flat_map(|history| &history.samples) {
            if let Some(place) = recent.iter_mut().nth_back(slot.age_at(now)) {
                *place = *sample;
            }
        }
        recent
    }
}
