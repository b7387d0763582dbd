//! What `why` has tried, as labelled lines.

use std::time::Duration;

use podpath_analysis::{Finding, HopStats, Leg, LegKind, Sent, Tried, TriedBackend, Verdict, flow::Direction};
use podpath_model::DnsAnswer;

use super::{application, counted, joined, listed};

/// A table shows this many backends, the worst first, unless all are asked for.
const MAX_ROWS: usize = 10;

/// Each row is a sentence, or the cells of a table.
pub struct Section {
    pub label: &'static str,
    pub rows: Vec<Vec<String>>,
}

pub fn sections(finding: &Finding, shows_all: bool) -> Vec<Section> {
    let Some(tried) = &finding.tried else { return Vec::new() };
    let line = |text: Option<String>| Vec::from_iter(text.map(|text| vec![text]));
    let sections = [
        ("DNS", tried.names.iter().map(name).collect()),
        ("Legs", tried.legs.iter().map(leg).collect()),
        ("Backends", backends(tried, shows_all)),
        ("Hops", hop_table(&tried.hop_stats)),
        ("Timing", line(timing(tried))),
        ("Certificate", line(certificate(finding, tried))),
        ("Sent", line(sent(tried.sent))),
    ];
    sections.into_iter().filter(|(_, rows)| !rows.is_empty()).map(|(label, rows)| Section { label, rows }).collect()
}

/// "1 of 3 backends fails", if only some do.
pub fn share(tried: &Tried) -> Option<String> {
    let failing = tried.backends.iter().filter(|backend| backend.failed > 0).count();
    let verb = if failing == 1 { "fails" } else { "fail" };
    let has_others = tried.backends.iter().any(|backend| backend.failed == 0 && backend.answered > 0);
    (failing > 0 && has_others).then(|| format!("{failing} of {} backends {verb}", tried.backends.len()))
}

pub fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

fn name(answer: &DnsAnswer) -> Vec<String> {
    let kind = if answer.is_ipv6 { "AAAA" } else { "A" };
    let address = answer.address.map(|address| address.to_string()).unwrap_or_default();
    vec![answer.name.clone(), kind.to_owned(), answer.code.clone(), address, milliseconds(answer.time)]
}

fn leg(leg: &Leg) -> Vec<String> {
    let proxy = application::proxy_name(leg.mesh);
    let what = match leg.kind {
        LegKind::ToProxy => format!("to {proxy}"),
        LegKind::ProxysOwn => format!("from {proxy} to {}", leg.to),
        LegKind::PastProxy | LegKind::Upstream => format!("past it to {}", leg.to),
    };
    let is_open = leg.was_answered && (leg.kind == LegKind::ToProxy || !leg.verdict.is_failure());
    vec![what, if is_open { "connected".to_owned() } else { super::verdict(leg.verdict).to_lowercase() }]
}

fn backends(tried: &Tried, shows_all: bool) -> Vec<Vec<String>> {
    let all = &tried.backends;
    // The path above has the only backend.
    if all.len() < 2 && tried.listed_backends.is_none() {
        return Vec::new();
    }
    let (shown, rest) =
        all.split_at(if shows_all || all.len() == MAX_ROWS + 1 { all.len() } else { all.len().min(MAX_ROWS) });
    let mut rows: Vec<_> = shown.iter().map(backend).collect();
    let failing =
        rest.iter().filter(|backend| backend.result.is_none_or(|(verdict, _)| verdict != Verdict::Delivered)).count();
    match (rest.len(), failing) {
        (0, _) => {}
        (more, 0) => rows.push(vec![format!("and {more} more, all delivered")]),
        (more, _) => rows.push(vec![format!("and {more} more, of which {} delivered (-v shows all)", more - failing)]),
    }
    rows.extend(tried.listed_backends.map(|listed| {
        vec![format!("Only {} of the {listed} backends were tried, from as many nodes as possible.", all.len())]
    }));
    rows
}

fn backend(backend: &TriedBackend) -> Vec<String> {
    let mut result = match backend.result {
        Some((Verdict::Delivered, _)) => "delivered".to_owned(),
        Some((verdict, cause)) => format!("{} ({})", super::verdict(verdict).to_lowercase(), cause.id),
        None => "no reply so far".to_owned(),
    };
    if backend.failed > 0 && backend.answered > 0 {
        result += &format!(", {} of {} times", backend.failed, backend.failed + backend.answered);
    }
    vec![
        backend.address.to_string(),
        backend.pod.as_ref().map(ToString::to_string).unwrap_or_default(),
        backend.node.clone().unwrap_or_default(),
        backend.zone.clone().unwrap_or_default(),
        result,
        backend.answer.clone().unwrap_or_default(),
        backend.time.map(milliseconds).unwrap_or_default(),
    ]
}

fn hop_table(stats: &[HopStats]) -> Vec<Vec<String>> {
    let row = |hop: &HopStats| {
        let reply = if hop.direction == Direction::Reply { "reply " } else { "" };
        let way = format!("{reply}{} {}", if hop.is_out { "out" } else { "in" }, hop.device);
        let times =
            hop.times.map(|times| times.map(|time| format!("{:.2}", time.as_secs_f64() * 1e3))).unwrap_or_default();
        [hop.place.clone(), way, format!("{:.0}%", hop.loss * 100.0)].into_iter().chain(times).collect()
    };
    let heading = ["", "", "loss", "best", "median", "worst (ms)"].map(str::to_owned).to_vec();
    (!stats.is_empty()).then_some(heading).into_iter().chain(stats.iter().map(row)).collect()
}

/// Each stage of a name's or a URL's test.
pub fn stages(tried: &Tried) -> [(&'static str, Option<Duration>); 4] {
    let dns = tried.names.iter().map(|answer| answer.time).reduce(Duration::saturating_add);
    let web = tried.web.as_ref();
    [
        ("DNS", dns),
        ("connect", tried.connect_time),
        ("TLS", web.and_then(|web| web.tls_time)),
        ("first byte", web.and_then(|web| web.first_byte_time)),
    ]
}

fn timing(tried: &Tried) -> Option<String> {
    tried.web.as_ref()?;
    let timed = stages(tried).into_iter().filter_map(|(stage, time)| Some(format!("{stage} {}", milliseconds(time?))));
    Some(joined(timed, ", ")).filter(|text| !text.is_empty())
}

fn certificate(finding: &Finding, tried: &Tried) -> Option<String> {
    let certificate = tried.web.as_ref()?.certificate.as_ref()?;
    let names = if certificate.names.is_empty() { "no DNS name".to_owned() } else { listed(certificate.names.iter()) };
    let expiry = application::expiry(certificate).map(|time| match time.duration_since(finding.wall_time) {
        Ok(left) => {
            format!("; expires on {}, in {}", application::date(time), counted((left.as_secs() / 86_400) as u32, "day"))
        }
        Err(_) => format!("; expired on {}", application::date(time)),
    });
    Some(format!("for {names}{}; its issuer was not checked", expiry.unwrap_or_default()))
}

fn sent(sent: Sent) -> Option<String> {
    let mut parts = Vec::new();
    if sent.connections > 0 {
        let mut text = counted(sent.connections, "TCP connection");
        if sent.connections > sent.most_to_one {
            text += &format!(" (at most {} to one server)", sent.most_to_one);
        }
        text += &match sent.requests {
            0 => " with no data for the application".to_owned(),
            requests => format!(" with {}", counted(requests, "GET")),
        };
        parts.push(text);
    }
    let others = [(sent.dns_queries, "DNS query"), (sent.udp_packets, "empty UDP packet"), (sent.pings, "ping")];
    parts.extend(others.into_iter().filter(|&(count, _)| count > 0).map(|(count, noun)| counted(count, noun)));
    (!parts.is_empty()).then(|| parts.join(", "))
}
