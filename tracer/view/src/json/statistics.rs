//! The JSON of a connection's times, and of a report's tables.

use std::time::Duration;

use podpath_analysis::{DnsReplica, DnsSummary, NamedAddress, PairSummary, Timing};
use podpath_model::{DnsCode, Latencies, RecordType};
use serde::Serialize;

fn microseconds(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

/// In microseconds.
#[derive(Serialize)]
pub struct DelayJson {
    round_trip: Option<u64>,
    first_byte: Option<u64>,
    node: u64,
    queue: u64,
    network: Option<u64>,
    far_node: Option<u64>,
    far_queue: Option<u64>,
    application: Option<u64>,
}

impl From<&Timing> for DelayJson {
    fn from(timing: &Timing) -> Self {
        Self {
            round_trip: timing.round_trip.map(microseconds),
            first_byte: timing.first_byte.map(microseconds),
            node: microseconds(timing.node.stack),
            queue: microseconds(timing.node.queue),
            network: timing.network.map(microseconds),
            far_node: timing.far_node.map(|far| microseconds(far.stack)),
            far_queue: timing.far_node.map(|far| microseconds(far.queue)),
            application: timing.application.map(microseconds),
        }
    }
}

#[derive(Serialize)]
struct PercentilesJson {
    samples: u64,
    p50: u64,
    p95: u64,
    p99: u64,
}

fn percentiles(latencies: &Latencies) -> Option<PercentilesJson> {
    let times = latencies.percentiles()?;
    let [p50, p95, p99] = [times.p50, times.p95, times.p99].map(microseconds);
    Some(PercentilesJson { samples: times.samples, p50, p95, p99 })
}

#[derive(Serialize)]
pub struct PairJson<'a> {
    source: &'a str,
    destination: &'a str,
    backend: Option<&'a str>,
    node: Option<&'a str>,
    connections: u64,
    request_retransmitted_per_mille: u64,
    reply_retransmitted_per_mille: u64,
    round_trip_microseconds: Option<PercentilesJson>,
    first_byte_microseconds: Option<PercentilesJson>,
}

impl<'a> From<&'a PairSummary> for PairJson<'a> {
    fn from(pair: &'a PairSummary) -> Self {
        let [request_retransmitted_per_mille, reply_retransmitted_per_mille] = pair.retransmitted();
        Self {
            source: &pair.source,
            destination: &pair.destination,
            backend: pair.backend.as_deref(),
            node: pair.node.as_deref(),
            connections: pair.connections,
            request_retransmitted_per_mille,
            reply_retransmitted_per_mille,
            round_trip_microseconds: percentiles(&pair.round_trips),
            first_byte_microseconds: percentiles(&pair.first_bytes),
        }
    }
}

#[derive(Serialize)]
pub struct DnsJson<'a> {
    replicas: Vec<ReplicaJson<'a>>,
    lookups: u64,
    search_misses: u64,
    search_microseconds: u64,
}

#[derive(Serialize)]
struct ReplicaJson<'a> {
    server: &'a NamedAddress,
    replica: &'a NamedAddress,
    queries: Vec<QueriesJson>,
    latency_microseconds: Option<PercentilesJson>,
}

#[derive(Serialize)]
struct QueriesJson {
    r#type: Option<RecordType>,
    code: Option<DnsCode>,
    count: u64,
}

impl<'a> From<&'a DnsSummary> for DnsJson<'a> {
    fn from(dns: &'a DnsSummary) -> Self {
        let replica = |replica: &'a DnsReplica| ReplicaJson {
            server: &replica.server,
            replica: &replica.replica,
            queries: replica
                .queries
                .iter()
                .map(|(&(r#type, code), &count)| QueriesJson { r#type, code, count })
                .collect(),
            latency_microseconds: percentiles(&replica.latencies),
        };
        Self {
            replicas: dns.replicas.iter().map(replica).collect(),
            lookups: dns.search_cost.lookups,
            search_misses: dns.search_cost.misses,
            search_microseconds: microseconds(dns.search_cost.time),
        }
    }
}
