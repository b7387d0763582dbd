//! The fields that `why` adds to a finding's JSON (docs/output.md).

use std::{net::IpAddr, time::Duration};

use podpath_analysis::{Cause, Device, Finding, LegKind, NamedAddress, Sent, Tried, Verdict, flow::Direction};
use podpath_model::{SizeCheck, SizeResult, WayBack};
use serde::Serialize;

use super::finding::HopJson;
use crate::words;

#[derive(Serialize)]
pub struct BackendJson<'a> {
    address: String,
    answered: u64,
    failed: u64,
    #[serde(flatten)]
    tried: Option<TriedBackendJson<'a>>,
}

#[derive(Serialize)]
struct TriedBackendJson<'a> {
    pod: Option<String>,
    node: Option<&'a str>,
    zone: Option<&'a str>,
    verdict: Option<Verdict>,
    cause: Option<&'static Cause>,
    answer: Option<&'a str>,
    microseconds: Option<u64>,
}

pub fn backends(finding: &Finding) -> Vec<BackendJson<'_>> {
    let seen = finding.backends.iter().map(|counts| BackendJson {
        address: counts.address.to_string(),
        answered: counts.answered,
        failed: counts.failed,
        tried: None,
    });
    let tried = finding.tried.iter().flat_map(|tried| &tried.backends).map(|backend| BackendJson {
        address: backend.address.to_string(),
        answered: backend.answered,
        failed: backend.failed,
        tried: Some(TriedBackendJson {
            pod: backend.pod.as_ref().map(ToString::to_string),
            node: backend.node.as_deref(),
            zone: backend.zone.as_deref(),
            verdict: backend.result.map(|(verdict, _)| verdict),
            cause: backend.result.map(|(_, cause)| cause),
            answer: backend.answer.as_deref(),
            microseconds: backend.time.map(microseconds),
        }),
    });
    seen.chain(tried).collect()
}

#[derive(Serialize)]
pub struct TriedJson<'a> {
    backends_listed: usize,
    dns: Vec<NameJson<'a>>,
    timing: TimingJson,
    full_size: Option<SizeJson>,
    http_status: Option<u16>,
    certificate: Option<CertificateJson<'a>>,
    legs: Vec<LegJson<'a>>,
    hop_stats: Vec<HopStatsJson<'a>>,
    other_hops: Vec<HopJson<'a>>,
    sent: Sent,
}

#[derive(Serialize)]
struct NameJson<'a> {
    name: &'a str,
    r#type: &'static str,
    code: &'a str,
    address: Option<IpAddr>,
    microseconds: u64,
}

/// In microseconds.
#[derive(Serialize)]
struct TimingJson {
    dns: Option<u64>,
    connect: Option<u64>,
    tls: Option<u64>,
    first_byte: Option<u64>,
}

#[derive(Serialize)]
struct SizeJson {
    bytes: u32,
    result: &'static str,
    path_mtu: Option<u32>,
    way_back: Option<&'static str>,
}

#[derive(Serialize)]
struct CertificateJson<'a> {
    names: &'a [String],
    expires: Option<String>,
}

#[derive(Serialize)]
struct LegJson<'a> {
    leg: LegKind,
    to: &'a NamedAddress,
    connected: bool,
    verdict: Verdict,
}

#[derive(Serialize)]
struct HopStatsJson<'a> {
    direction: Direction,
    name: &'a str,
    step: &'static str,
    device: &'a Device,
    loss: f64,
    /// The best, the median and the worst.
    microseconds: Option<[u64; 3]>,
}

fn microseconds(time: Duration) -> u64 {
    time.as_micros().try_into().unwrap_or(u64::MAX)
}

impl From<SizeCheck> for SizeJson {
    fn from(check: SizeCheck) -> Self {
        let (result, path_mtu) = match check.result {
            SizeResult::Passed => ("passed", None),
            SizeResult::Discovered { mtu } => ("discovered", Some(mtu)),
            SizeResult::Lost { largest_passed, .. } => ("lost", Some(largest_passed)),
            SizeResult::Untested | SizeResult::Stalled => ("untested", None),
        };
        let way_back = check.way_back.map(|(_, way_back)| match way_back {
            WayBack::Passed => "passed",
            WayBack::Lost | WayBack::EchoLost => "lost",
            WayBack::Untested => "untested",
        });
        Self { bytes: check.full, result, path_mtu, way_back }
    }
}

impl<'a> From<&'a Tried> for TriedJson<'a> {
    fn from(tried: &'a Tried) -> Self {
        let [dns, connect, tls, first_byte] = words::tried::stages(tried).map(|(_, time)| time.map(microseconds));
        let names = tried.names.iter().map(|answer| NameJson {
            name: &answer.name,
            r#type: if answer.is_ipv6 { "AAAA" } else { "A" },
            code: &answer.code,
            address: answer.address,
            microseconds: microseconds(answer.time),
        });
        let certificate =
            tried.web.as_ref().and_then(|web| web.certificate.as_ref()).map(|certificate| CertificateJson {
                names: &certificate.names,
                expires: words::expiry(certificate).map(|time| humantime::format_rfc3339_seconds(time).to_string()),
            });
        let legs = tried.legs.iter().map(|leg| LegJson {
            leg: leg.kind,
            to: &leg.to,
            connected: leg.was_answered,
            verdict: leg.verdict,
        });
        let hop_stats = tried.hop_stats.iter().map(|hop| HopStatsJson {
            direction: hop.direction,
            name: &hop.place,
            step: if hop.is_out { "out" } else { "in" },
            device: &hop.device,
            loss: hop.loss,
            microseconds: hop.times.map(|times| times.map(microseconds)),
        });
        Self {
            backends_listed: tried.listed_backends.map_or(tried.backends.len(), |listed| listed as usize),
            dns: names.collect(),
            timing: TimingJson { dns, connect, tls, first_byte },
            full_size: tried.size.map(Into::into),
            http_status: tried.web.as_ref().and_then(|web| web.status),
            certificate,
            legs: legs.collect(),
            hop_stats: hop_stats.collect(),
            other_hops: tried.other_path.iter().flat_map(|(_, hops)| hops).map(Into::into).collect(),
            sent: tried.sent,
        }
    }
}
