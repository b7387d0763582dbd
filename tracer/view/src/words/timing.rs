//! Where a connection's time went, and tables of times.

use std::time::Duration;

use podpath_analysis::{PairSummary, Timing};
use podpath_model::Latencies;

use super::{joined, loss::percent};

/// A shorter time is not worth a line, unless all is asked for.
const NOTABLE: Duration = Duration::from_millis(10);
const SLOW_APPLICATION: Duration = Duration::from_millis(500);

/// With about three digits, as "0.05 ms", "812 ms" or "5.0 s".
pub fn duration(time: Duration) -> String {
    let milliseconds = time.as_secs_f64() * 1e3;
    match time.as_micros() {
        ..1000 => format!("{milliseconds:.2} ms"),
        1000..100_000 => format!("{milliseconds:.1} ms"),
        100_000..2_000_000 => format!("{milliseconds:.0} ms"),
        _ => format!("{:.1} s", time.as_secs_f64()),
    }
}

/// In the order in which a request meets them. A queue that held nothing is left out.
pub fn parts(timing: &Timing) -> Vec<(&'static str, Duration)> {
    let held = |queue: Duration| Some(queue).filter(|queue| !queue.is_zero());
    let parts = [
        ("this node", Some(timing.node.stack)),
        ("its queue", held(timing.node.queue)),
        (if timing.is_server_traced { "network" } else { "network and far host" }, timing.network),
        ("far node", timing.far_node.map(|far| far.stack)),
        ("far node's queue", timing.far_node.and_then(|far| held(far.queue))),
        ("application", timing.application),
    ];
    parts.into_iter().filter_map(|(part, time)| Some((part, time?))).collect()
}

/// "801 ms: this node 0.05 ms, its queue 800 ms, network 1.2 ms."
pub fn split(timing: &Timing, shows_all: bool) -> Option<String> {
    let parts = parts(timing);
    let total = parts.iter().fold(Duration::ZERO, |sum, (_, time)| sum.saturating_add(*time));
    let is_applications = timing.application.is_some_and(|time| time >= SLOW_APPLICATION && time > total / 5 * 4);
    let blame = if is_applications { ". The application is slow, and the network is not" } else { "" };
    let listed = joined(parts.iter().map(|(part, time)| format!("{part} {}", duration(*time))), ", ");
    (shows_all || total >= NOTABLE).then(|| format!("{}: {listed}{blame}", duration(total)))
}

/// "0.12/0.30/1.1", in milliseconds.
pub fn percentiles(latencies: &Latencies) -> String {
    let figure = |time: Duration| {
        let decimals = [1_000, 10_000].into_iter().filter(|&limit| time.as_micros() < limit).count();
        format!("{:.decimals$}", time.as_secs_f64() * 1e3)
    };
    latencies.percentiles().map(|times| joined([times.p50, times.p95, times.p99].map(figure), "/")).unwrap_or_default()
}

/// The pairs that retransmit or are slow, under a heading. With `shows_all`, every pair.
pub fn pair_table(pairs: &[PairSummary], shows_all: bool) -> Vec<Vec<String>> {
    const MAX_ROWS: usize = 5;
    let is_notable = |pair: &&PairSummary| {
        let is_slow = |times: &Latencies| times.percentiles().is_some_and(|times| times.p95 >= NOTABLE);
        shows_all || pair.retransmitted() != [0, 0] || is_slow(&pair.round_trips) || is_slow(&pair.first_bytes)
    };
    let row = |pair: &PairSummary| {
        let place = joined(pair.backend.iter().chain(&pair.node), " on ");
        let place = if place.is_empty() { place } else { format!(" ({place})") };
        vec![
            format!("{} -> {}{place}", pair.source, pair.destination),
            joined(pair.retransmitted().map(percent), "/"),
            percentiles(&pair.round_trips),
            percentiles(&pair.first_bytes),
        ]
    };
    let mut rows: Vec<_> =
        pairs.iter().filter(is_notable).take(if shows_all { usize::MAX } else { MAX_ROWS }).map(row).collect();
    if !rows.is_empty() {
        rows.insert(0, ["", "retransmitted", "round trip", "first byte"].map(str::to_owned).to_vec());
        rows.push(vec!["Shares are of requests/replies, and times are p50/p95/p99 in ms.".to_owned()]);
    }
    rows
}
