//! TCP's retransmissions and times for each workload, destination and backend, over a whole report.

use std::{collections::BTreeMap, net::IpAddr};

use foldhash::HashMap;
use podpath_model::{Endpoint, Latencies, Protocol, TcpData};

use super::{Cluster, FlowRef, loss_pattern::node_of};
use crate::flow::Flow;

/// Later pairs are left out.
const MAX_PAIRS: usize = 20_000;

#[derive(Clone, Debug)]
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

/// By the client's node and address, the destination that it asked for, and the backend.
#[derive(Default)]
pub struct Pairs(HashMap<(usize, IpAddr, Endpoint, Endpoint), PairSummary>);

impl PairSummary {
    fn add_totals(&mut self, connections: u64, data: [TcpData; 2]) {
        self.connections = self.connections.saturating_add(connections);
        self.data = [0, 1].map(|side| self.data[side].combine(data[side], u64::saturating_add));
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

    fn add_pair(&self, Pairs(pairs): &mut Pairs, flow_ref: FlowRef, flow: &Flow) {
        let key = (flow_ref.node, flow.tuple.src.address, flow.tuple.dst, flow.destination());
        let is_answered =
            flow.tuple.protocol == Protocol::Tcp && flow.reply.counts.ack.or(flow.summed.map(|_| 0)).is_some();
        if !is_answered
            || flow.failure.is_some() && flow.handshake.is_none()
            || pairs.len() >= MAX_PAIRS && !pairs.contains_key(&key)
        {
            return;
        }
        let pair = pairs.entry(key).or_insert_with(|| {
            let state = &self.members[flow_ref.node].analysis.state;
            PairSummary {
                source: flow.source_workload(state),
                destination: flow.asked_for().to_string(),
                backend: self.backend(flow_ref, flow),
                node: node_of(self, flow.destination().address),
                connections: 0,
                data: Default::default(),
                round_trips: Latencies::default(),
                first_bytes: Latencies::default(),
            }
        });
        pair.add_totals(flow.connections(), [flow.request.counts.data, flow.reply.counts.data]);
        flow.round_trip().into_iter().for_each(|time| pair.round_trips.add(time));
        flow.first_byte().into_iter().for_each(|time| pair.first_bytes.add(time));
    }

    /// Those that retransmit most come first, and then the slowest.
    pub fn take_pairs(&mut self) -> Vec<PairSummary> {
        let mut pairs = self.pairs.take().unwrap_or_default();
        let mut flows: Vec<_> = self.listed_flows().collect();
        flows.sort_unstable_by_key(|(flow_ref, _)| *flow_ref);
        flows.into_iter().for_each(|(flow_ref, flow)| self.add_pair(&mut pairs, flow_ref, flow));
        let mut by_workload = BTreeMap::new();
        for pair in pairs.0.into_values() {
            let key = (pair.source.clone(), pair.destination.clone(), pair.backend.clone(), pair.node.clone());
            let merge = |known: &mut PairSummary| {
                known.add_totals(pair.connections, pair.data);
                known.round_trips.merge(&pair.round_trips);
                known.first_bytes.merge(&pair.first_bytes);
            };
            by_workload.entry(key).and_modify(merge).or_insert(pair);
        }
        let mut pairs: Vec<_> = by_workload.into_values().collect();
        pairs.sort_by_cached_key(|pair| {
            let slowest =
                [&pair.round_trips, &pair.first_bytes].map(|times| times.percentiles().map(|times| times.p95));
            std::cmp::Reverse((pair.retransmitted().into_iter().max(), slowest.into_iter().max()))
        });
        pairs
    }
}
