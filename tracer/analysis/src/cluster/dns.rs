//! The DNS queries of all the nodes, each counted once.

use std::collections::BTreeMap;

use podpath_model::{DnsCode, Latencies, Protocol, RecordType};

use super::Cluster;
use crate::{
    Address, NamedAddress,
    flow::{DnsExchange, SearchCost},
};

#[derive(Clone, Debug, Default)]
pub struct DnsSummary {
    /// Those with the most failed queries come first, and then the busiest.
    pub replicas: Vec<DnsReplica>,
    pub search_cost: SearchCost,
}

#[derive(Clone, Debug)]
pub struct DnsReplica {
    pub server: NamedAddress,
    pub replica: NamedAddress,
    /// A code of `None` counts the queries without a reply.
    pub queries: BTreeMap<(Option<RecordType>, Option<DnsCode>), u64>,
    pub latencies: Latencies,
}

impl DnsReplica {
    pub fn count(&self, has_code: impl Fn(Option<DnsCode>) -> bool) -> u64 {
        self.queries.iter().filter(|((_, code), _)| has_code(*code)).map(|(_, count)| count).sum()
    }

    pub fn failed(&self) -> u64 {
        self.count(|code| code.is_none_or(DnsCode::is_error))
    }
}

impl Cluster {
    /// With several nodes, each counts the queries of its own clients.
    pub fn dns(&self) -> DnsSummary {
        let (mut replicas, mut search_cost) = (BTreeMap::new(), SearchCost::default());
        for stats in self.members.iter().map(|member| &member.analysis.flows.dns) {
            for (key, counted) in stats.replicas.iter().filter(|(key, _)| key.is_asked_here || self.members.len() == 1)
            {
                let named = |endpoint, name| NamedAddress { address: Address::of(endpoint, Protocol::Udp), name };
                let mut states = self.members.iter().map(|member| &member.analysis.state);
                let pod = counted
                    .pod
                    .clone()
                    .or_else(|| states.find_map(|state| state.pod_name(key.replica.address).cloned()));
                let replica = replicas.entry((key.server, key.replica)).or_insert_with(|| DnsReplica {
                    server: named(key.server, counted.service.clone()),
                    replica: named(key.replica, pod),
                    queries: BTreeMap::new(),
                    latencies: Latencies::default(),
                });
                counted.queries.iter().for_each(|(&kind, count)| *replica.queries.entry(kind).or_default() += count);
                replica.latencies.merge(&counted.latencies);
            }
            search_cost.lookups += stats.search_cost.lookups;
            search_cost.misses += stats.search_cost.misses;
            search_cost.time = search_cost.time.saturating_add(stats.search_cost.time);
        }
        let mut replicas: Vec<_> = replicas.into_values().collect();
        replicas.sort_by_key(|replica| std::cmp::Reverse((replica.failed(), replica.count(|_| true))));
        DnsSummary { replicas, search_cost }
    }

    /// The latest queries, the newest first.
    pub fn recent_queries(&self) -> Vec<DnsExchange> {
        let mut queries = Vec::new();
        for member in &self.members {
            let is_own = |query: &&DnsExchange| self.members.len() == 1 || member.analysis.state.hosts(query.client);
            let recent = member.analysis.flows.dns.recent.iter().filter(is_own);
            queries.extend(recent.map(|query| (member.offset.common(query.result.time), query.clone())));
        }
        queries.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
        queries.into_iter().map(|(_, query)| query).collect()
    }
}
