//! Every sentence about a finding. The text returned here may hold outside text, which each format makes inert.

mod advice;
mod application;
mod author;
mod cilium;
mod command;
mod culprit;
mod details;
pub mod dns;
mod drop;
mod evidence;
mod firewall;
mod hop;
mod inbound;
mod loss;
mod manifest;
mod permanent_fix;
mod policy;
mod route;
pub(crate) mod rule;
mod symptom;
pub mod timing;
pub mod tried;
mod tunnel;

use std::fmt::Display;

use podpath_analysis::{
    AddressFamily, Confidence, Culprit, Datapath, ErrorReply, Finding, LegKind, Mode, Outcome, PacketKind, Program,
    TrafficSide, Verdict, flow::Direction,
};
use podpath_model::{IcmpError, Protocol};

pub use self::{
    advice::{AdviceLine, quick_fix},
    application::expiry,
    command::{command, shell_word, site},
    evidence::{
        backend_counts, basis, change, checked, coverage_notes, evidence, facts, failed_read, recent_change, ruled_out,
    },
    hop::{applied_by, applied_by_name, describe_hop, device_kind, hook_verdict},
    loss::{pattern as loss_pattern, percent},
    manifest::network_policy,
    permanent_fix::permanent_fix,
    policy::{policy_checks, policy_verdict},
    route::{prefix, route, route_result, table, table_tried},
    tunnel::vni,
};

/// A list in a sentence names this many, and counts the rest.
const MAX_LISTED: usize = 3;

pub fn verdict(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Delivered => "DELIVERED",
        Verdict::Degraded => "DEGRADED",
        Verdict::Dropped => "DROPPED",
        Verdict::Refused => "REFUSED",
        Verdict::Lost => "LOST",
        Verdict::NoPath => "NO PATH",
        Verdict::Unknown => "UNKNOWN",
    }
}

/// "empty-route-table, proven". Only a failure blames anything, so only a failure shows its confidence.
pub fn cause(finding: &Finding) -> String {
    let confidence = match finding.confidence {
        _ if !finding.verdict.is_failure() => "",
        Confidence::Proven => ", proven",
        Confidence::Inferred => ", inferred",
        Confidence::Suspected => ", suspected",
    };
    format!("{}{confidence}", finding.cause.id)
}

/// The outcome in a few words.
pub fn headline(finding: &Finding) -> String {
    let noun = finding.packet.map_or("packet", |packet| noun(packet.kind));
    let outcome = match &finding.outcome {
        Outcome::NameNotResolved if matches!(finding.culprit, Culprit::SearchDomain { .. }) => {
            return format!("{} resolves to the wrong address", finding.lookup.as_deref().unwrap_or("it"));
        }
        Outcome::NameNotResolved => return format!("{} does not resolve", finding.lookup.as_deref().unwrap_or("it")),
        Outcome::Answered { after: Some(time) } => format!("answered in {}", tried::milliseconds(*time)),
        Outcome::Answered { after: None } => "answered".to_owned(),
        Outcome::AnsweredByProxy => "answered by a proxy in the pod".to_owned(),
        Outcome::AckAstray => "SYN answered, but the ACK took another way".to_owned(),
        Outcome::NoReplyYet => "no reply so far".to_owned(),
        Outcome::NoReply { tries: Some(tries) } => format!("{}, no reply", counted(*tries, noun)),
        Outcome::NoReply { tries: None } => "no reply".to_owned(),
        Outcome::Refused if finding.packet.is_some() => format!("{noun} answered by {}", error_reply(finding)),
        Outcome::Refused => "refused".to_owned(),
        Outcome::Dropped { place } => format!("{noun} dropped in {place}"),
        Outcome::NeverReached { node } => format!("{noun} never reached {node}"),
        Outcome::LargePacketLost { size } => format!("connected, but packets of {size} bytes get lost"),
        Outcome::LargeRepliesDoNotFit => "connected, but full-size replies do not fit".to_owned(),
        Outcome::FailedAfterHandshake => application::failed_stage(finding),
        Outcome::DnsCode(code) => format!("answered with {code}"),
        Outcome::HttpStatus(status) => format!("HTTP {status}"),
        Outcome::Sometimes { affected, of } => format!("{affected} of {} met loss", counted(*of, "attempt")),
        Outcome::Loss(loss) => loss::headline(loss),
        Outcome::Queued { wait, .. } => format!("queued for {}", timing::duration(*wait)),
        Outcome::Reset { idle: Some(time) } => format!("reset after {} idle", symptom::idle(*time)),
        Outcome::Reset { idle: None } => "connected, then reset".to_owned(),
        Outcome::ZeroWindow => "stalled by a zero window".to_owned(),
        Outcome::NoResponse => "request acknowledged, no response".to_owned(),
        Outcome::SlowResponse(time) => format!("the response took {}", timing::duration(*time)),
        Outcome::NothingArrived => "nothing arrived".to_owned(),
        Outcome::NotTrusted => "connected, but TLS would fail".to_owned(),
        Outcome::NothingSent => "nothing could be sent".to_owned(),
        Outcome::DryRun => "in a dry run, with no packet sent".to_owned(),
        Outcome::FromState => "from the node's state".to_owned(),
    };
    let leg = finding.leg.and_then(|leg| match leg {
        LegKind::ToProxy => None,
        LegKind::ProxysOwn => Some("the sidecar's own connection".to_owned()),
        LegKind::PastProxy => Some("past the sidecar".to_owned()),
        LegKind::Upstream => Some("the DNS server's own query".to_owned()),
    });
    let share = finding.tried.as_deref().and_then(tried::share);
    let lookup = finding.lookup.as_ref().map(|name| format!("looking up {name}")).or_else(|| query(finding));
    joined([lookup, share, leg, Some(outcome)].into_iter().flatten(), ": ")
}

/// The DNS query of live traffic that the finding is about.
pub fn query(finding: &Finding) -> Option<String> {
    finding.query.as_ref().map(symptom::query)
}

/// The culprit alone, as a sentence without its full stop.
pub(crate) fn culprit_clause(finding: &Finding) -> Option<String> {
    culprit::clause(finding, &finding.culprit)
}

/// The culprit and what it does, and then the notes.
pub fn summary(finding: &Finding) -> String {
    let mut sentences = Vec::new();
    if let Some(culprit) = culprit::clause(finding, &finding.culprit) {
        sentences.push(match &finding.effect {
            Some(effect) => format!("{culprit}, so {}.", details::effect(finding, effect)),
            None => format!("{culprit}."),
        });
    }
    sentences.extend(finding.notes.iter().map(|note| details::note(finding, note)));
    sentences.join(" ")
}

/// "3 SYNs".
pub fn counted(count: u32, noun: &str) -> String {
    match (count, noun.strip_suffix('y').filter(|stem| !stem.ends_with('a'))) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{count} {stem}ies"),
        (_, None) => format!("{count} {noun}s"),
    }
}

fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// "a, b, c and 4 more".
fn listed(items: impl ExactSizeIterator<Item = impl Display>) -> String {
    let more = items.len().saturating_sub(MAX_LISTED);
    let named = joined(items.take(MAX_LISTED), ", ");
    if more == 0 { named } else { format!("{named} and {more} more") }
}

fn noun(kind: PacketKind) -> &'static str {
    match kind {
        PacketKind::Syn => "SYN",
        PacketKind::SynAck => "SYN-ACK",
        PacketKind::Reset => "reset",
        PacketKind::Tcp | PacketKind::Other => "packet",
        PacketKind::DnsQuery => "DNS query",
        PacketKind::DnsReply => "DNS reply",
        PacketKind::Udp => "UDP packet",
        PacketKind::Ping => "ping",
        PacketKind::PingReply => "ping reply",
        PacketKind::IcmpError => "ICMP error",
        PacketKind::Encrypted => "encrypted packet",
        PacketKind::Fragment => "later IP fragment",
    }
}

/// "SYN", "SYN to 10.0.2.20:8080" if NAT chose that, or "reply (SYN-ACK)".
fn packet(finding: &Finding) -> String {
    let Some(packet) = finding.packet else { return "packet".to_owned() };
    let noun = noun(packet.kind);
    match (packet.direction, &finding.backend) {
        _ if packet.kind == PacketKind::Encrypted => noun.to_owned(),
        (Direction::Request, Some(backend)) => format!("{noun} to {backend}"),
        (Direction::Request, None) => noun.to_owned(),
        (Direction::Reply, _) if matches!(packet.kind, PacketKind::DnsReply | PacketKind::PingReply) => noun.to_owned(),
        (Direction::Reply, _) if packet.kind == PacketKind::Tcp => "reply".to_owned(),
        (Direction::Reply, _) => format!("reply ({noun})"),
    }
}

/// Where the request went in the end.
fn server(finding: &Finding) -> String {
    finding.backend.as_ref().map_or_else(|| finding.destination.to_string(), ToString::to_string)
}

fn error_reply(finding: &Finding) -> String {
    match finding.packet.and_then(|packet| packet.answer) {
        Some(ErrorReply::Reset) => "a reset".to_owned(),
        Some(ErrorReply::Icmp(error)) => icmp_error(error),
        None => "an error".to_owned(),
    }
}

fn icmp_error(error: IcmpError) -> String {
    if let Some(mtu) = error.mtu() {
        return format!("ICMP packet too big (MTU {mtu})");
    }
    let meaning = match (error.reporter.is_ipv4(), error.kind, error.code) {
        (true, 3, 0) | (false, 1, 0) => "network unreachable",
        (true, 3, 1) | (false, 1, 3) => "host unreachable",
        (true, 3, 2) => "protocol unreachable",
        _ if error.is_port_unreachable() => "port unreachable",
        (true, 3, 9 | 10 | 13) | (false, 1, 1 | 5 | 6) => "administratively prohibited",
        (true, 11, _) | (false, 3, _) => "time exceeded",
        (_, kind, code) => return format!("ICMP type {kind} code {code}"),
    };
    format!("ICMP {meaning}")
}

fn cni_agent(cni: Option<Program>) -> &'static str {
    match cni {
        Some(Program::AwsCni) => "the aws-node pod",
        Some(Program::Flannel) => "flannel (the kube-flannel pod, or k3s itself)",
        Some(Program::Calico) => "the calico-node pod",
        Some(Program::Cilium) => "the cilium pod",
        Some(Program::KubeRouter) => "the kube-router pod",
        Some(Program::Ovn) => "ovn-controller",
        Some(Program::KubeProxy | Program::NodeLocalDns) | None => "the CNI's agent",
    }
}

/// "Calico (IPIP), kube-proxy (nftables)".
pub fn datapaths(found: &[Datapath]) -> String {
    let name = |datapath: &Datapath| {
        let program = match datapath.program {
            Program::AwsCni => "the AWS VPC CNI",
            Program::Flannel => "flannel",
            Program::Calico => "Calico",
            Program::Cilium => "Cilium",
            Program::KubeRouter => "kube-router",
            Program::Ovn => "OVN",
            Program::KubeProxy => "kube-proxy",
            Program::NodeLocalDns => "NodeLocal DNSCache",
        };
        let mode = datapath.mode.map(|mode| match mode {
            Mode::Routed => "no tunnel",
            Mode::Vxlan => "VXLAN",
            Mode::Geneve => "Geneve",
            Mode::Ipip => "IPIP",
            Mode::Wireguard => "WireGuard",
            Mode::PolicyOnly => "policy only",
            Mode::Iptables => "iptables",
            Mode::Nftables => "nftables",
            Mode::Ipvs => "IPVS",
        });
        mode.map_or(program.to_owned(), |mode| format!("{program} ({mode})"))
    };
    if found.is_empty() {
        "none that podpath knows".to_owned()
    } else {
        found.iter().map(name).collect::<Vec<_>>().join(", ")
    }
}

fn side(side: TrafficSide) -> &'static str {
    match side {
        TrafficSide::Ingress => "ingress",
        TrafficSide::Egress => "egress",
    }
}

fn family(family: AddressFamily) -> &'static str {
    match family {
        AddressFamily::Ipv4 => "IPv4",
        AddressFamily::Ipv6 => "IPv6",
    }
}

/// "TCP port 8080", "ICMP" or "IP protocol 4 (IPIP)".
fn traffic(protocol: Protocol, port: Option<u16>) -> String {
    match (protocol, port) {
        (_, Some(port)) => format!("{protocol} port {port}"),
        (Protocol::Tcp | Protocol::Udp | Protocol::Icmp, None) => protocol.to_string(),
        (_, None) => format!("IP protocol {} ({protocol})", protocol.numbers()[0]),
    }
}
