//! What the table keeps of one flow.

use std::{hash::BuildHasher, net::IpAddr, sync::Arc, time::Duration};

use foldhash::quality::FixedState;
use podpath_analysis::{Cluster, FlowRef, Outcome, flow::Flow};
use podpath_model::{Protocol, Time};

use super::{GroupKey, State, Trend, state::Severity};
use crate::clean;

/// Trouble that has not shown for this long is no longer failing now. A SYN is sent again sooner.
pub const FADE_AFTER: Duration = Duration::from_secs(15);

/// The names that a flow is shown, grouped and searched by. Flows with the same names share one copy.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Labels {
    pub source: Arc<str>,
    pub destination: Arc<str>,
    /// The same two, with each pod named by its workload.
    pub workloads: [Arc<str>; 2],
    /// A hash of those. Clients without a name count as one.
    pub pair: u64,
    /// A hash of the cause and the workloads. Addresses without a name count as one, so that a scan takes one row.
    pub problem: u64,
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
        let state = &cluster.members[id.node].analysis.state;
        let (asked, cause) = (flow.asked_for(), finding.map(|finding| finding.cause.id));
        let pod = flow.parties.backend.as_ref().filter(|_| flow.backend.is_none() && flow.parties.service.is_none());
        let server = match pod {
            Some(pod) if flow.tuple.protocol.has_ports() => format!("{}:{}", pod.workload(), flow.tuple.dst.port),
            Some(pod) => pod.workload(),
            None => asked.to_string(),
        };
        let workloads: [Arc<str>; 2] = [clean(&flow.source_workload(state)).into(), clean(&(server + suffix)).into()];
        let client = (flow.parties.source.is_some() || state.hosts(flow.tuple.src.address)).then_some(&workloads[0]);
        let server = (pod.is_some() || flow.parties.service.is_some() || client.is_none()).then_some(&workloads[1]);
        Self {
            source: clean(&flow.source_name(state)).into(),
            destination: clean(&(asked.to_string() + suffix)).into(),
            pair: FixedState::default().hash_one((client, &workloads[1])),
            problem: FixedState::default().hash_one((cause, client, server)),
            workloads,
            backend: cluster.backend(id, flow).map(|backend| clean(&backend.to_string()).into()),
            cause,
            fault: finding.map(|finding| FixedState::default().hash_one(finding.fault_key())),
            protocol: flow.tuple.protocol,
            addresses: [flow.tuple.src, flow.tuple.dst, flow.destination()].map(|end| end.address),
        }
    }
}

/// What adds up over the flows of a group. Both directions are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub connections: u64,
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
        self.connections = operation(self.connections, other.connections);
        self.packets = operation(self.packets, other.packets);
        self.bytes = operation(self.bytes, other.bytes);
        self.retransmits = operation(self.retransmits, other.retransmits);
    }
}

pub struct FlowEntry {
    pub state: State,
    /// What `state` is unless the user has dismissed it.
    pub own_state: State,
    /// An idle, healthy flow loses its hops when there are many flows.
    pub has_paths: bool,
    pub totals: Totals,
    pub connect_time: Option<Duration>,
    pub first_byte: Option<Duration>,
    /// When its trouble first and last showed, or else its packets. They are on the clock that all nodes share.
    pub first_seen: Time,
    pub last_seen: Time,
    /// When the traffic between its two workloads began. A healthy row keeps its place by this while flows come and go.
    pub pair_since: Time,
    pub labels: Arc<Labels>,
    /// `None` if the search hides the flow.
    pub group: Option<GroupKey>,
}

impl FlowEntry {
    pub fn new(cluster: &Cluster, id: FlowRef, flow: &Flow, labels: Arc<Labels>) -> Self {
        let (member, finding) = (&cluster.members[id.node], cluster.failure_of(id));
        let loss =
            finding.filter(|finding| matches!(finding.outcome, Outcome::Loss(_))).map(|loss| (loss.time, loss.time));
        let (first_seen, last_seen) = flow.trouble_span().or(loss).unwrap_or((flow.first_seen, flow.last_seen));
        let mut state = State::of(cluster.health(id, flow), finding.map(|finding| finding.verdict));
        let is_old = cluster.now.since(member.offset.common(last_seen)) >= FADE_AFTER && !flow.is_stuck();
        if is_old && state.severity() < Severity::Past {
            let has_worked_since = member.analysis.flows.siblings.successes_since(flow, last_seen).is_some();
            state = if has_worked_since || state == State::Degraded { State::Recovered } else { State::Failed };
        }
        let [first_seen, last_seen] = [first_seen, last_seen].map(|time| member.offset.common(time));
        Self {
            state,
            own_state: state,
            has_paths: flow.has_paths,
            totals: Totals {
                connections: flow.connections(),
                packets: flow.packets(),
                bytes: flow.bytes(),
                retransmits: flow.retransmissions().into(),
                trend: Trend::of(&flow.activity, member),
            },
            connect_time: flow.round_trip().or(flow.handshake),
            first_byte: flow.first_byte(),
            first_seen,
            last_seen,
            pair_since: first_seen,
            labels,
            group: None,
        }
    }
}
