//! What DNS queries have come to.

use podpath_analysis::{DnsReplica, DnsSummary, flow::SearchCost};
use podpath_model::DnsCode;

use super::timing::{duration, percentiles};

pub const REPLICA_HEADINGS: [&str; 6] = ["replica", "queries", "NXDOMAIN", "errors", "no reply", "p50/p95/p99 ms"];

pub fn replica_row(replica: &DnsReplica) -> [String; 6] {
    let mut errors: Vec<_> =
        replica.queries.keys().filter_map(|(_, code)| code.filter(|code| code.is_error())).collect();
    errors.sort_unstable();
    errors.dedup();
    let errors = errors.into_iter().map(|error| format!("{} {error}", replica.count(|code| code == Some(error))));
    let lost = replica.queries.iter().filter(|((_, code), _)| code.is_none());
    let lost = lost.map(|((kind, _), count)| kind.map_or(count.to_string(), |kind| format!("{count} {kind}")));
    [
        replica.replica.name.as_ref().map_or_else(|| replica.replica.address.to_string(), ToString::to_string),
        replica.count(|_| true).to_string(),
        replica.count(|code| code == Some(DnsCode::NXDOMAIN)).to_string(),
        super::joined(errors, ", "),
        super::joined(lost, ", "),
        percentiles(&replica.latencies),
    ]
}

pub fn search_cost(SearchCost { lookups, misses, time }: SearchCost) -> Option<String> {
    (misses > 0).then(|| {
        let (queries, time) = (misses as f64 / lookups as f64, time.div_f64(lookups as f64));
        format!("The search list costs a lookup {queries:.1} more queries and {} on average.", duration(time))
    })
}

/// Empty if there was no query.
pub fn table(dns: &DnsSummary, shows_all: bool) -> Vec<Vec<String>> {
    const MAX_ROWS: usize = 6;
    let heading = (!dns.replicas.is_empty()).then(|| REPLICA_HEADINGS.map(str::to_owned));
    let rows = dns.replicas.iter().take(if shows_all { usize::MAX } else { MAX_ROWS }).map(replica_row);
    heading.into_iter().chain(rows).map(Vec::from).chain(search_cost(dns.search_cost).map(|text| vec![text])).collect()
}
