//! TCP's retransmissions and times for each workload, destination and backend, over a whole report.

use std::{
    collections::btree_map::{BTreeMap, Entry},
    hash::BuildHasher,
};

use foldhash::{HashMap, quality::RandomState};
use podpath_model::{Latencies, Protocol, TcpData};

use super::{Cluster, FlowRef, loss_pattern::node_of};
use crate::flow::Flow;

/// Later pairs are left out.
const MAX_PAIRS: usize = 20_000;
/// `by_ends` only saves looking names up, and starts afresh at this size.
const MAX_KNOWN_ENDS: usize = 200_000;

#[derive(Clone, Debug, Default)]
pub struct PairSummary {
    /// The client's workload.
    pub source: String,
    pub destination: String,
    pub backend: Option<String>,
    /// The server's node, if that is known.
    pub node: Option<String>,
    pub connections: u64,
    /// The request's and the reply's.
    pub data: [TcpData; 2],
    pub round_trips: Latencies,
    pub first_bytes: Latencies,
}

/// A [`PairSummary`]'s source, destination, backend and node.
type Names = (String, String, Option<String>, Option<String>);

#[derive(Default)]
pub struct Pairs {
    summaries: Vec<PairSummary>,
    /// Positions among those.
    by_names: BTreeMap<Names, usize>,
    /// The same by a hash of the client's node and address, the destination that it asked for, and the backend.
    by_ends: HashMap<u64, usize>,
    hasher: RandomState,
}

impl Pairs {
    /// `None` if it is new and there is no room.
    fn position_of(&mut self, names: Names) -> Option<usize> {
        let position = self.summaries.len();
        match self.by_names.entry(names) {
            Entry::Occupied(known) => Some(*known.get()),
            Entry::Vacant(_) if position == MAX_PAIRS => None,
            Entry::Vacant(new) => {
                let (source, destination, backend, node) = new.key().clone();
                self.summaries.push(PairSummary { source, destination, backend, node, ..PairSummary::default() });
                Some(*new.insert(position))
            }
        }
    }
}

impl PairSummary {
    fn add(&mut self, flow: &Flow) {
        self.connections = self.connections.saturating_add(flow.connections());
        for (total, side) in self.data.iter_mut().zip([&flow.request, &flow.reply]) {
            *total = total.combine(side.counts.data, u64::saturating_add);
        }
        flow.round_trip().into_iter().for_each(|time| self.round_trips.add(time));
        flow.first_byte().into_iter().for_each(|time| self.first_bytes.add(time));
    }

    /// The share of each direction's data that was sent again, in thousandths.
    pub fn retransmitted(&self) -> [u64; 2] {
        self.data.map(|data| (1000.0 * data.repeated as f64 / data.sent.max(1) as f64).round() as u64)
    }
}

impl Cluster {
    /// Makes [`Self::take_pairs`] cover the flows that expire from now on.
    pub fn keep_pairs(&mut self) {
        self.pairs.get_or_insert_default();
    }

    pub(super) fn add_to_pairs(&mut self, flow_ref: FlowRef, flow: &Flow) {
        if let Some(mut pairs) = self.pairs.take() {
            self.add_pair(&mut pairs, flow_ref, flow);
            self.pairs = Some(pairs);
        }
    }

    fn add_pair(&self, pairs: &mut Pairs, flow_ref: FlowRef, flow: &Flow) {
        let is_answered =
            flow.tuple.protocol == Protocol::Tcp && flow.reply.counts.ack.or(flow.summed.map(|_| 0)).is_some();
        if !is_answered || flow.failure.is_some() && flow.handshake.is_none() {
            return;
        }
        let ends = pairs.hasher.hash_one((flow_ref.node, flow.tuple.dst, flow.pair()));
        let position = pairs.by_ends.get(&ends).copied().or_else(|| {
            let position = pairs.position_of((
                flow.source_workload(&self.members[flow_ref.node].analysis.state),
                flow.asked_for().to_string(),
                self.backend(flow_ref, flow).map(|backend| backend.to_string()),
                node_of(self, flow.destination().address),
            ))?;
            if pairs.by_ends.len() == MAX_KNOWN_ENDS {
                pairs.by_ends.clear();
            }
            pairs.by_ends.insert(ends, position);
            Some(position)
        });
        position.into_iter().for_each(|position| pairs.summaries[position].add(flow));
    }

    /// Those that retransmit most come first, and then the slowest.
    pub fn take_pairs(&mut self) -> Vec<PairSummary> {
        let mut pairs = self.pairs.take().unwrap_or_default();
        let mut flows: Vec<_> = self.listed_flows().collect();
        flows.sort_unstable_by_key(|(flow_ref, _)| *flow_ref);
        flows.into_iter().for_each(|(flow_ref, flow)| self.add_pair(&mut pairs, flow_ref, flow));
        let mut pairs: Vec<_> =
            pairs.by_names.into_values().map(|at| std::mem::take(&mut pairs.summaries[at])).collect();
        pairs.sort_by_cached_key(|pair| {
            let slowest =
                [&pair.round_trips, &pair.first_bytes].map(|times| times.percentiles().map(|times| times.p95));
            std::cmp::Reverse((pair.retransmitted().into_iter().max(), slowest.into_iter().max()))
        });
        pairs
    }
}
