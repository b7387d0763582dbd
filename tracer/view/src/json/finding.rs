//! A finding's JSON form, which is a stable interface (docs/output.md).

use std::net::IpAddr;

use podpath_analysis::{
    Address, Basis, Cause, Confidence, Culprit, Destination, Device, DnsQuery, FailedRead, Finding, Hop, HopStep,
    LegKind, Loss, LossPattern, NamedAddress, Outcome, PlaceKind, RouteDecision, Verdict, flow::Direction,
    playback::Reported,
};
use podpath_model::{Encapsulation, Frame, HookResult, Mac, MissingProbe, Observer, Protocol, Tunnel};
use serde::Serialize;

use super::{
    policy::PolicyCheckJson,
    statistics::DelayJson,
    tried::{self, BackendJson, TriedJson},
};
use crate::words;

#[derive(Serialize)]
pub struct FindingJson<'a> {
    verdict: Verdict,
    cause: &'static Cause,
    confidence: Confidence,
    culprit: &'a Culprit,
    source: &'a str,
    destination: &'a Destination,
    backend: Option<&'a NamedAddress>,
    backends: Vec<BackendJson<'a>>,
    leg: Option<LegKind>,
    protocol: Protocol,
    node: &'a str,
    time: String,
    headline: String,
    summary: String,
    fix: String,
    commands: Vec<CommandJson>,
    evidence: Vec<EvidenceJson>,
    ruled_out: Vec<String>,
    network_policies: Vec<PolicyCheckJson<'a>>,
    hops: Vec<HopJson<'a>>,
    changes: Vec<String>,
    missing_probes: &'a [MissingProbe],
    failed_reads: &'a [FailedRead],
    lost_events: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    loss: Option<Loss>,
    #[serde(skip_serializing_if = "Option::is_none")]
    loss_pattern: Option<&'a LossPattern>,
    #[serde(skip_serializing_if = "Option::is_none")]
    query: Option<&'a DnsQuery>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delay_microseconds: Option<DelayJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queued_microseconds: Option<u128>,
    /// Only from `why`.
    #[serde(flatten)]
    tried: Option<TriedJson<'a>>,
    /// Only in a report.
    #[serde(skip_serializing_if = "Option::is_none")]
    connections: Option<u64>,
}

#[derive(Serialize)]
struct CommandJson {
    r#where: String,
    run: String,
}

#[derive(Serialize)]
struct EvidenceJson {
    basis: Basis,
    text: String,
}

impl<'a> From<&'a Finding> for FindingJson<'a> {
    fn from(finding: &'a Finding) -> Self {
        let commands = finding.advice.commands();
        Self {
            verdict: finding.verdict,
            cause: finding.cause,
            confidence: finding.confidence,
            culprit: &finding.culprit,
            source: &finding.source,
            destination: &finding.destination,
            backend: finding.backend.as_ref(),
            backends: tried::backends(finding),
            leg: finding.leg,
            protocol: finding.protocol,
            node: &finding.node,
            time: humantime::format_rfc3339_millis(finding.wall_time).to_string(),
            headline: words::headline(finding),
            summary: words::summary(finding),
            fix: fix(finding),
            commands: commands
                .map(|command| CommandJson { r#where: words::site(&command.site), run: words::command(&command.edit) })
                .collect(),
            evidence: words::evidence(finding).into_iter().map(|(basis, text)| EvidenceJson { basis, text }).collect(),
            ruled_out: finding.ruled_out.iter().map(words::ruled_out).collect(),
            network_policies: finding.policy_checks.iter().map(Into::into).collect(),
            hops: finding.hops.iter().map(HopJson::from).collect(),
            changes: finding.changes.iter().map(words::recent_change).collect(),
            missing_probes: &finding.missing_probes,
            failed_reads: &finding.failed_reads,
            lost_events: finding.lost_events,
            loss: if let Outcome::Loss(loss) = finding.outcome { Some(loss) } else { None },
            loss_pattern: finding.loss_pattern.as_deref(),
            query: finding.query.as_ref(),
            delay_microseconds: finding.timing.as_deref().map(Into::into),
            queued_microseconds: if let Outcome::Queued { wait, .. } = finding.outcome {
                Some(wait.as_micros())
            } else {
                None
            },
            tried: finding.tried.as_deref().map(Into::into),
            connections: None,
        }
    }
}

impl<'a> From<&'a Reported> for FindingJson<'a> {
    fn from(reported: &'a Reported) -> Self {
        Self { connections: Some(reported.connections), ..Self::from(&*reported.finding) }
    }
}

fn fix(finding: &Finding) -> String {
    let mut lines: Vec<_> = words::quick_fix(finding).iter().map(|line| line.text().to_owned()).collect();
    if let Some(first) = lines.first_mut() {
        first.insert_str(0, "Quick fix: ");
    }
    lines.extend(words::permanent_fix(finding).map(|text| format!("Permanent fix: {text}")));
    lines.join("\n")
}

#[derive(Serialize)]
pub struct HopJson<'a> {
    direction: Direction,
    place: PlaceKind,
    name: &'a str,
    #[serde(flatten)]
    step: StepJson<'a>,
    basis: Basis,
    #[serde(skip_serializing_if = "Option::is_none")]
    seen_by: Option<Observer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    microseconds: Option<u64>,
    #[serde(flatten)]
    link: Option<LinkJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    by: Option<AppliedByJson>,
}

#[derive(Serialize)]
struct LinkJson {
    device_kind: Option<&'static str>,
    src_mac: Option<String>,
    dst_mac: Option<String>,
    device_mac: Option<String>,
    length: u32,
    ttl: u8,
}

#[derive(Serialize)]
struct AppliedByJson {
    name: String,
    text: String,
    basis: Basis,
}

impl<'a> From<&'a Hop> for HopJson<'a> {
    fn from(hop: &'a Hop) -> Self {
        let link = hop.link.map(|link| {
            let mac = |pick: fn(Frame) -> Mac| link.frame.map(|frame| pick(frame).to_string());
            LinkJson {
                device_kind: link.device_kind.map(words::device_kind),
                src_mac: mac(|frame| frame.src),
                dst_mac: mac(|frame| frame.dst),
                device_mac: mac(|frame| frame.device),
                length: link.length,
                ttl: link.ttl,
            }
        });
        let by = hop.by.as_ref().map(|by| AppliedByJson {
            name: words::applied_by_name(by),
            text: words::applied_by(by),
            basis: by.basis(),
        });
        Self {
            direction: hop.direction,
            place: hop.place,
            name: &hop.name,
            step: (&hop.step).into(),
            basis: hop.basis,
            seen_by: hop.seen_by,
            microseconds: hop.microseconds,
            link,
            by,
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "step", rename_all = "lowercase")]
enum StepJson<'a> {
    In { device: &'a Device, packet: String },
    Out { device: &'a Device, packet: String },
    Dnat { from: Address, to: String },
    Snat { from: Address, to: Address },
    Route(RouteJson<'a>),
    Bridge { device: &'a Device },
    Redirect { device: &'a Device },
    Netfilter { hook: String, verdict: Option<HookResult> },
    Wrap { device: &'a Device, tunnel: Option<TunnelJson> },
    Unwrap { tunnel: Option<TunnelJson> },
    Network { from: &'a str, to: &'a str, arrived: bool },
    Drop { reason: Option<&'a str>, reason_basis: Basis, function: Option<&'a str>, device: Option<&'a Device> },
}

impl<'a> From<&'a HopStep> for StepJson<'a> {
    fn from(step: &'a HopStep) -> Self {
        match step {
            HopStep::In { device, packet } => Self::In { device, packet: packet.to_string() },
            HopStep::Out { device, packet } => Self::Out { device, packet: packet.to_string() },
            HopStep::Dnat { from, to, at_socket: true } => {
                Self::Dnat { from: *from, to: format!("{to}, at the socket") }
            }
            HopStep::Dnat { from, to, .. } => Self::Dnat { from: *from, to: to.to_string() },
            &HopStep::Snat { from, to } => Self::Snat { from, to },
            HopStep::Route(route) => Self::Route(route.into()),
            HopStep::Bridge { device } => Self::Bridge { device },
            HopStep::Redirect { device } => Self::Redirect { device },
            HopStep::Netfilter { hook, verdict } => Self::Netfilter { hook: hook.to_string(), verdict: *verdict },
            HopStep::Encapsulate { device, tunnel } => Self::Wrap { device, tunnel: tunnel.map(Into::into) },
            HopStep::Decapsulate { tunnel } => Self::Unwrap { tunnel: tunnel.map(Into::into) },
            HopStep::Network { from, to, arrived } => Self::Network { from, to, arrived: *arrived },
            HopStep::Drop { details, device } => Self::Drop {
                reason: details.reason.as_deref(),
                reason_basis: details.reason_basis,
                function: details.function.as_deref(),
                device: device.as_ref(),
            },
        }
    }
}

#[derive(Serialize)]
struct TunnelJson {
    src: IpAddr,
    dst: String,
    vni: Option<u32>,
    encapsulation: Encapsulation,
    protocol: Protocol,
}

impl From<Tunnel> for TunnelJson {
    fn from(tunnel: Tunnel) -> Self {
        Self {
            src: tunnel.src.address,
            dst: tunnel.dst_label(),
            vni: tunnel.vni,
            encapsulation: tunnel.encapsulation,
            protocol: tunnel.protocol(),
        }
    }
}

#[derive(Serialize)]
struct RouteJson<'a> {
    mark: u32,
    rule: Option<u32>,
    tables: Vec<TableJson>,
    route: Option<String>,
    next_hop: Option<IpAddr>,
    device: Option<&'a Device>,
}

#[derive(Serialize)]
struct TableJson {
    rule: Option<u32>,
    rule_basis: Basis,
    table: Option<String>,
    result: String,
}

impl<'a> From<&'a RouteDecision> for RouteJson<'a> {
    fn from(decision: &'a RouteDecision) -> Self {
        let tables = decision.tables.iter().map(|tried| TableJson {
            rule: tried.rule,
            rule_basis: tried.rule_basis,
            table: tried.table.map(|table| table.to_string()),
            result: words::route_result(&tried.result),
        });
        Self {
            mark: decision.mark,
            rule: decision.winner().and_then(|winner| winner.rule),
            tables: tables.collect(),
            route: decision.prefix().map(words::prefix),
            next_hop: decision.next_hop(),
            device: decision.device.as_ref(),
        }
    }
}
