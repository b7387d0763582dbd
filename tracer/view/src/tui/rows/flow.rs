//! What the table keeps of one flow.

use std::{hash::BuildHasher, net::IpAddr, sync::Arc, time::Duration};

use foldhash::quality::FixedState;
use podpath_analysis::{
    Cluster, FlowRef, Verdict,
    flow::{Flow, Health},
};
use podpath_model::Protocol;

use super::{GroupKey, Trend};
use crate::{clean, sheet::Tone};

/// From worst to best. A group shows the worst state among its flows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum State {
    Dropped,
    Lost,
    Refused,
    /// The flow is failing, and its finding is not ready yet.
    Failing,
    Degraded,
    Unknown,
    Recovered,
    Answered,
    Closed,
    Waiting,
    OneWay,
    Expected,
}

/// Rows are ordered by this first, whichever column they are sorted by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Severity {
    Failing,
    Unknown,
    Recovered,
    Healthy,
}

impl State {
    fn of(health: Health, verdict: Option<Verdict>) -> Self {
        match (health, verdict) {
            (Health::Failing, Some(Verdict::Dropped)) => Self::Dropped,
            (Health::Failing, Some(Verdict::Lost)) => Self::Lost,
            (Health::Failing, Some(Verdict::Refused)) => Self::Refused,
            (Health::Failing, Some(Verdict::Unknown)) => Self::Unknown,
            (Health::Failing, _) => Self::Failing,
            (Health::Expected, _) => Self::Expected,
            (_, Some(Verdict::Degraded)) => Self::Degraded,
            (Health::Recovered, _) => Self::Recovered,
            (Health::Waiting, _) => Self::Waiting,
            (Health::Answered, _) => Self::Answered,
            (Health::OneWay, _) => Self::OneWay,
            (Health::Closed, _) => Self::Closed,
        }
    }

    pub fn severity(self) -> Severity {
        match self {
            Self::Dropped | Self::Lost | Self::Refused | Self::Failing | Self::Degraded => Severity::Failing,
            Self::Unknown => Severity::Unknown,
            Self::Recovered => Severity::Recovered,
            Self::Answered | Self::Closed | Self::Waiting | Self::OneWay | Self::Expected => Severity::Healthy,
        }
    }

    pub fn is_failing(self) -> bool {
        self.severity() == Severity::Failing
    }

    /// Whether the flow is known to work in both directions.
    pub fn is_working(self) -> bool {
        matches!(self, Self::Answered | Self::Closed)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Dropped => "DROPPED",
            Self::Lost => "LOST",
            Self::Refused => "REFUSED",
            Self::Failing => "FAILING",
            Self::Unknown => "UNKNOWN",
            Self::Recovered => "recovered",
            Self::Answered => "answered",
            Self::Closed => "closed",
            Self::Waiting => "waiting",
            Self::OneWay => "one-way",
            Self::Expected => "expected",
            Self::Degraded => "DEGRADED",
        }
    }

    pub fn tone(self) -> Tone {
        match self.severity() {
            Severity::Failing => Tone::Bad,
            Severity::Unknown | Severity::Recovered => Tone::Doubtful,
            Severity::Healthy if self.is_working() => Tone::Good,
            Severity::Healthy if self == Self::Expected => Tone::Faint,
            Severity::Healthy => Tone::Plain,
        }
    }
}

/// The names that a flow is shown, grouped and searched by. Flows with the same names share one copy.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Labels {
    pub source: Arc<str>,
    pub destination: Arc<str>,
    pub backend: Option<Arc<str>>,
    /// The id of the finding's cause.
    pub cause: Option<&'static str>,
    /// A hash of the finding's cause, culprit and node, which the table groups by.
    pub fault: Option<u64>,
    pub protocol: Protocol,
    /// The source, the destination that was asked for, and the destination after NAT.
    pub addresses: [IpAddr; 3],
}

impl Labels {
    pub fn of(cluster: &Cluster, id: FlowRef, flow: &Flow) -> Self {
        let finding = cluster.failure_of(id);
        let suffix = match flow.tuple.protocol {
            Protocol::Tcp => "",
            Protocol::Udp => "/udp",
            Protocol::Icmp => " ping",
            Protocol::Esp => " esp",
            Protocol::Ipip | Protocol::Ipv6InIp => " ipip",
        };
        Self {
            source: clean(&flow.source_name(&cluster.members[id.node].analysis.state)).into(),
            destination: clean(&(flow.asked_for().to_string() + suffix)).into(),
            backend: cluster.backend(id, flow).map(|backend| clean(&backend).into()),
            cause: finding.map(|finding| finding.cause.id),
            fault: finding.map(|finding| FixedState::default().hash_one(finding.fault_key())),
            protocol: flow.tuple.protocol,
            addresses: [flow.tuple.src, flow.tuple.dst, flow.destination()].map(|end| end.address),
        }
    }
}

/// What adds up over the flows of a group. Both directions are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub packets: u64,
    pub bytes: u64,
    pub retransmits: u64,
    pub trend: Trend,
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::wrapping_add);
        self.trend.add(&other.trend);
    }

    /// Undoes [`Self::add`]. Both wrap around, so this is exact even after an overflow.
    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::wrapping_sub);
        self.trend.subtract(&other.trend);
    }

    fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        self.packets = operation(self.packets, other.packets);
        self.bytes = operation(self.bytes, other.bytes);
        self.retransmits = operation(self.retransmits, other.retransmits);
    }
}

pub struct FlowEntry {
    pub state: State,
    /// An idle, healthy flow loses its hops when there are many flows.
    pub has_paths: bool,
    pub totals: Totals,
    pub connect_time: Option<Duration>,
    pub labels: Arc<Labels>,
    /// `None` if the search hides the flow.
    pub group: Option<GroupKey>,
}

impl FlowEntry {
    pub fn new(cluster: &Cluster, id: FlowRef, flow: &Flow, labels: Arc<Labels>) -> Self {
        Self {
            state: State::of(cluster.health(id, flow), cluster.failure_of(id).map(|finding| finding.verdict)),
            has_paths: flow.has_paths,
            totals: Totals {
                packets: flow.packets(),
                bytes: flow.bytes(),
                retransmits: flow.retransmissions().into(),
                trend: Trend::of(&flow.activity, &cluster.members[id.node]),
            },
            connect_time: flow.handshake,
            labels,
            group: None,
        }
    }
}
