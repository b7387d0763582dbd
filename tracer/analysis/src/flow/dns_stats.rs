//! What DNS queries have come to, for each replica, and what the clients' search lists cost.

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    time::Duration,
};

use foldhash::HashMap;
use podpath_model::{DnsCode, Endpoint, Latencies, NodeState, ObjectName, RecordType, Time};

use super::{Flow, history::QueryResult};

const MAX_REPLICAS: usize = 1000;
const MAX_RECENT: usize = 200;
const MAX_SEARCHES: usize = 10_000;
/// A resolver tries its next search domain at once.
const NEXT_DOMAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicaKey {
    pub server: Endpoint,
    /// Where DNAT sent the queries, or else the server itself.
    pub replica: Endpoint,
    /// The clients are on this node. Another node's queries are counted there too.
    pub is_asked_here: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ReplicaStats {
    pub service: Option<ObjectName>,
    pub pod: Option<ObjectName>,
    /// A code of `None` counts the queries without a reply.
    pub queries: BTreeMap<(Option<RecordType>, Option<DnsCode>), u64>,
    pub latencies: Latencies,
}

/// Of the lookups that have ended in an answer.
#[derive(Clone, Copy, Debug, Default)]
pub struct SearchCost {
    pub lookups: u64,
    /// The NXDOMAIN replies that came first, and the time that they took.
    pub misses: u64,
    pub time: Duration,
}

#[derive(Clone, Debug)]
pub struct DnsExchange {
    pub result: QueryResult,
    pub client: IpAddr,
    pub pod: Option<ObjectName>,
    pub replica: Endpoint,
}

/// A lookup that has had only NXDOMAIN so far.
struct Search {
    started: Time,
    last_reply: Time,
    misses: u64,
}

#[derive(Default)]
pub struct DnsStats {
    pub replicas: BTreeMap<ReplicaKey, ReplicaStats>,
    /// Of this node's clients.
    pub search_cost: SearchCost,
    /// Oldest first.
    pub recent: VecDeque<DnsExchange>,
    searches: HashMap<(IpAddr, u16, Option<RecordType>), Search>,
}

impl DnsStats {
    pub(super) fn note(&mut self, flow: &mut Flow, state: &NodeState) {
        let Some(queries) = flow.queries.as_mut().filter(|queries| !queries.results.is_empty()) else { return };
        let results = std::mem::take(&mut queries.results);
        let client = flow.tuple.src.address;
        let key =
            ReplicaKey { server: flow.tuple.dst, replica: flow.destination(), is_asked_here: state.hosts(client) };
        if self.replicas.len() >= MAX_REPLICAS && !self.replicas.contains_key(&key) {
            return;
        }
        for result in results {
            let replica = self.replicas.entry(key).or_default();
            replica.service = replica.service.take().or_else(|| flow.parties.service.clone());
            replica.pod = replica.pod.take().or_else(|| flow.parties.backend.clone());
            *replica.queries.entry((result.query.record_type, result.reply.map(|(code, _)| code))).or_default() += 1;
            if let Some((code, latency)) = result.reply {
                replica.latencies.add(latency);
                if key.is_asked_here {
                    self.follow_search(client, &result, code, latency);
                }
            }
            self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT - 1));
            self.recent.push_back(DnsExchange {
                result,
                client,
                pod: flow.parties.source.clone(),
                replica: key.replica,
            });
        }
    }

    fn follow_search(&mut self, client: IpAddr, result: &QueryResult, code: DnsCode, latency: Duration) {
        let (key, time) = ((client, result.query.stem, result.query.record_type), result.time);
        let earlier = self.searches.remove(&key).filter(|search| time.since(search.last_reply) < NEXT_DOMAIN);
        let Search { started, misses, .. } = earlier.unwrap_or(Search { started: time, last_reply: time, misses: 0 });
        if code == DnsCode::NOERROR {
            self.search_cost.lookups += 1;
            self.search_cost.misses += misses;
            self.search_cost.time = self.search_cost.time.saturating_add(time.since(started));
        } else if code == DnsCode::NXDOMAIN && self.searches.len() < MAX_SEARCHES {
            self.searches.insert(key, Search { started, last_reply: time + latency, misses: misses + 1 });
        }
    }

    pub(super) fn forget_old(&mut self, now: Time) {
        self.searches.retain(|_, search| now.since(search.last_reply) < NEXT_DOMAIN);
    }
}
