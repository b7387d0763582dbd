//! Lists what was tried at one target: its backends, the legs through a proxy, and all that was sent.

use std::{collections::BTreeMap, time::Duration};

use podpath_model::{Endpoint, Kind, NodeState, Protocol, SocketOutcome, WebStage};

use super::{
    attempt::Attempt,
    checks, hop_stats, proxy,
    target::{self, Judged},
};
use crate::{
    Analysis, Culprit, Hop, Leg, LegKind, PacketKind, Sent, Tried, TriedBackend, Verdict, flow::Direction,
    hops::hops_with_rules,
};

/// `alike` are the attempts that went to the same server as `chosen`, by the same way.
pub fn of_target(attempts: &[&Attempt], chosen: Judged, alike: &[Judged], analysis: &Analysis) -> Tried {
    // The request goes through the proxy, and the full-size packets past it.
    let with_proxy = || {
        attempts.iter().filter(|other| {
            other.start.asked() == other.start.target && attempts.iter().any(|one| proxy::is_redirected(one))
        })
    };
    let checks = || [&chosen.attempt].into_iter().chain(with_proxy()).map(|attempt| &attempt.checks);
    let is_repeated = attempts.iter().any(|attempt| attempt.start.round > 0);
    Tried {
        backends: backends(attempts, analysis),
        connect_time: connect_time(chosen.attempt, analysis),
        size: checks().find_map(|checks| checks.size),
        web: checks().find_map(|checks| checks.web.clone()),
        legs: legs(attempts),
        hop_stats: if is_repeated { hop_stats::of(alike, analysis) } else { Vec::new() },
        other_path: other_path(chosen, analysis),
        sent: sent(attempts.iter().copied()),
        ..Tried::default()
    }
}

fn connect_time(attempt: &Attempt, analysis: &Analysis) -> Option<Duration> {
    analysis.flows.get(attempt.flow?)?.connect_time().filter(|_| attempt.outcome == SocketOutcome::Answered)
}

fn server(attempt: &Attempt) -> Endpoint {
    let address = checks::server(attempt).address;
    Endpoint { address: address.ip, port: address.port.unwrap_or_default() }
}

pub fn backends(attempts: &[&Attempt], analysis: &Analysis) -> Vec<TriedBackend> {
    let mut by_address: BTreeMap<Endpoint, Vec<&Attempt>> = BTreeMap::new();
    for &attempt in
        attempts.iter().filter(|attempt| attempt.proxied.is_none() && server(attempt) != attempt.start.asked())
    {
        by_address.entry(server(attempt)).or_default().push(attempt);
    }
    let mut backends: Vec<_> =
        by_address.iter().map(|(&address, attempts)| backend(address, attempts, analysis)).collect();
    backends.sort_by_key(|backend| target::severity(backend.result.map_or(Verdict::Unknown, |(verdict, _)| verdict)));
    backends
}

fn backend(address: Endpoint, attempts: &[&Attempt], analysis: &Analysis) -> TriedBackend {
    let judged = target::judged(attempts);
    let worst = judged.iter().min_by_key(|one| target::severity(one.finding.verdict));
    let answer = worst.and_then(|Judged { attempt, .. }| {
        let status = attempt.checks.web.as_ref().and_then(|web| web.status).map(|status| format!("HTTP {status}"));
        status.or_else(|| Some(attempt.checks.dns.as_ref()?.code.clone()))
    });
    let mut times: Vec<_> = attempts.iter().filter_map(|attempt| connect_time(attempt, analysis)).collect();
    times.sort();
    let failed = judged.iter().filter(|one| one.has_failed()).count();
    let answered =
        judged.iter().filter(|one| !one.has_failed() && one.attempt.outcome == SocketOutcome::Answered).count();
    let (node, zone) = place(&analysis.state, address, attempts[0]);
    TriedBackend {
        address,
        pod: analysis.state.pod_name(address.address).cloned(),
        node,
        zone,
        result: worst.map(|worst| (worst.finding.verdict, worst.finding.cause)),
        answer,
        time: times.get(times.len() / 2).copied(),
        answered: answered as u64,
        failed: failed as u64,
    }
}

/// The backend's node and zone.
fn place(state: &NodeState, backend: Endpoint, attempt: &Attempt) -> (Option<String>, Option<String>) {
    let api = &state.api_cache;
    let service = state.service_at(attempt.start.protocol, attempt.start.asked());
    let endpoints = service.and_then(|service| api.endpoints(&service.name)).unwrap_or_default();
    let listed = endpoints.into_iter().find(|listed| listed.address == backend.address);
    let here = state.hosts(backend.address).then(|| state.name.clone());
    let of_pod = || api.pod(api.holder(Kind::Pod, backend.address)?)?.node.clone();
    (here.or_else(|| listed?.node.clone()).or_else(of_pod), listed.and_then(|listed| listed.zone.clone()))
}

fn legs(attempts: &[&Attempt]) -> Vec<Leg> {
    let Some(Culprit::Proxy { mesh, .. }) = attempts
        .iter()
        .find(|attempt| proxy::is_redirected(attempt))
        .and_then(|attempt| Some(&attempt.opening.as_ref()?.culprit))
    else {
        return Vec::new();
    };
    let judged = target::judged(attempts);
    let leg = |kind| {
        let of_kind = judged.iter().filter(|one| one.finding.leg.unwrap_or(LegKind::ToProxy) == kind);
        let Judged { attempt, finding } = of_kind
            .min_by_key(|one| (target::severity(one.finding.verdict), one.attempt.start.backend_of.is_some()))?;
        let to =
            finding.backend.clone().filter(|_| kind != LegKind::ToProxy).unwrap_or_else(|| checks::server(attempt));
        Some(Leg {
            kind,
            mesh: *mesh,
            to,
            was_answered: attempt.outcome == SocketOutcome::Answered,
            verdict: finding.verdict,
        })
    };
    [LegKind::ToProxy, LegKind::ProxysOwn, LegKind::PastProxy].into_iter().filter_map(leg).collect()
}

fn other_path(Judged { attempt, finding }: Judged, analysis: &Analysis) -> Option<(PacketKind, Vec<Hop>)> {
    let flow = analysis.flows.get(attempt.flow?)?;
    let [first, later] = checks::parted_ways(&analysis.state, flow)?;
    let shown = flow
        .failure
        .as_ref()
        .map(|failure| &failure.path)
        .filter(|_| finding.packet.is_some())
        .or(flow.request.path.as_ref())?;
    let other = if shown.first().time == first.first().time { later } else { first };
    Some((PacketKind::of(&other.first().packet), hops_with_rules(&analysis.state, flow, Direction::Request, other)))
}

pub fn sent<'a>(attempts: impl Iterator<Item = &'a Attempt>) -> Sent {
    let mut sent = Sent::default();
    let mut to_each = BTreeMap::new();
    for attempt in
        attempts.filter(|attempt| attempt.proxied.is_none() && !matches!(attempt.outcome, SocketOutcome::NotSent(_)))
    {
        match attempt.start.protocol {
            Protocol::Tcp => {
                sent.connections += 1;
                *to_each.entry(server(attempt)).or_default() += 1;
            }
            Protocol::Udp if attempt.start.asked().port == 53 => sent.dns_queries += 1,
            Protocol::Udp => sent.udp_packets += 1,
            _ => sent.pings += 1,
        }
        let web = attempt.checks.web.as_ref();
        sent.requests +=
            u32::from(web.is_some_and(|web| web.failure.as_ref().is_none_or(|(stage, _)| *stage != WebStage::Tls)));
        sent.size_tests += u32::from(attempt.checks.size.is_some());
    }
    Sent { most_to_one: to_each.into_values().max().unwrap_or_default(), ..sent }
}
