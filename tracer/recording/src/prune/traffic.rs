//! The addresses and ports of a node's recent traffic.

use std::{net::IpAddr, time::Duration};

use foldhash::HashSet;
use podpath_model::{
    Conntrack, Endpoint, Netns, PacketEvent, Point, ProbeStep, Protocol, Record, Service, Time, Tuple,
};

/// Traffic is remembered for one to two of these, which covers the time from a packet to its finding.
const PERIOD: Duration = Duration::from_secs(10);
/// A period ends early when it has this many entries, as under a port scan.
const MAX_PER_PERIOD: usize = 100_000;

/// Something in a packet that can belong to an API object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Seen {
    Address(IpAddr),
    Endpoint(Protocol, Endpoint),
    /// A server's port on one of the node's own addresses.
    NodePort(Protocol, u16),
    /// The destination of a dropped packet. If it is a Service, its backends decide what policies say of the drop.
    Dropped(Protocol, Endpoint),
}

impl From<&Service> for Seen {
    fn from(service: &Service) -> Self {
        match service.entry.address() {
            Some(address) => Self::Endpoint(service.protocol, Endpoint { address, port: service.port }),
            None => Self::NodePort(service.protocol, service.port),
        }
    }
}

#[derive(Default)]
pub struct RecentTraffic {
    this_period: HashSet<Seen>,
    last_period: HashSet<Seen>,
    period_start: Time,
    /// First seen in this period, and not yet taken.
    new: Vec<Seen>,
    own_addresses: HashSet<IpAddr>,
    /// One packet makes a run of events with the same tuples, and only the first needs looking at.
    last_tuples: Option<(Tuple, Option<Conntrack>)>,
}

impl RecentTraffic {
    pub fn set_own_addresses(&mut self, node: &Netns) {
        self.own_addresses = node.addresses.iter().map(|held| held.address.addr()).collect();
    }

    pub fn note(&mut self, record: &Record) {
        match record {
            Record::Packet(event) => self.note_event(event),
            Record::FlowCounters(counters) => self.note_ends(counters.tuple),
            Record::DropCounter(counter) => self.note_ends(counter.tuple),
            Record::Summed(sum) => {
                self.note_ends(sum.tuple);
                self.note_server(sum.tuple.protocol, sum.tuple.dst);
                sum.backend.into_iter().for_each(|backend| self.note_endpoint(sum.tuple.protocol, backend));
            }
            // No packet has this target if the socket fails at once, or is balanced by a cgroup program.
            Record::Probe(ProbeStep::Attempt(attempt)) => {
                self.note_endpoint(attempt.protocol, attempt.target);
                self.note_server(attempt.protocol, attempt.target);
                self.note_endpoint(attempt.protocol, attempt.asked());
            }
            _ => {}
        }
    }

    /// Gives each address and port once in every period in which it has traffic.
    pub fn next_new(&mut self) -> Option<Seen> {
        self.new.pop()
    }

    pub fn contains(&self, seen: Seen) -> bool {
        self.this_period.contains(&seen) || self.last_period.contains(&seen)
    }

    /// The analysis names all its flows again when the API's first lists have come, so the first period lasts until then.
    pub fn forget_old(&mut self, now: Time, api_has_answered: bool) {
        let is_over = api_has_answered && now.since(self.period_start) >= PERIOD;
        if is_over || self.this_period.len() >= MAX_PER_PERIOD {
            self.last_period = std::mem::take(&mut self.this_period);
            self.period_start = now;
            self.last_tuples = None;
        }
    }

    fn note_event(&mut self, event: &PacketEvent) {
        let packet = &event.packet;
        let tuple = packet.tuple;
        if let Some(tunnel) = packet.tunnel {
            self.insert(Seen::Address(tunnel.src.address));
            self.insert(Seen::Address(tunnel.dst.address));
        }
        // An ICMP error can come from a third party.
        if packet.sender() != tuple.src.address {
            self.insert(Seen::Address(packet.sender()));
        }
        if packet.segment().is_some_and(|segment| segment.opens()) {
            self.note_server(tuple.protocol, tuple.dst);
        }
        if matches!(event.point, Point::Drop(_)) {
            self.insert(Seen::Dropped(tuple.protocol, tuple.dst));
        }
        if self.last_tuples == Some((tuple, event.conntrack)) {
            return;
        }
        self.last_tuples = Some((tuple, event.conntrack));
        self.note_ends(tuple);
        match event.conntrack {
            Some(entry) => {
                self.note_ends(entry.original);
                self.note_ends(entry.reply);
                self.note_server(tuple.protocol, entry.original.dst);
            }
            None if tuple.src.port < tuple.dst.port => self.note_server(tuple.protocol, tuple.src),
            None => self.note_server(tuple.protocol, tuple.dst),
        }
    }

    fn note_ends(&mut self, tuple: Tuple) {
        self.note_endpoint(tuple.protocol, tuple.src);
        self.note_endpoint(tuple.protocol, tuple.dst);
    }

    fn note_endpoint(&mut self, protocol: Protocol, endpoint: Endpoint) {
        if self.insert(Seen::Endpoint(protocol, endpoint)) {
            self.insert(Seen::Address(endpoint.address));
        }
    }

    /// Only a server's end counts as a NodePort, since masquerading gives clients ports in the same range.
    fn note_server(&mut self, protocol: Protocol, endpoint: Endpoint) {
        if endpoint.address.is_loopback() || self.own_addresses.contains(&endpoint.address) {
            self.insert(Seen::NodePort(protocol, endpoint.port));
        }
    }

    /// Returns whether it is new in this period.
    pub fn insert(&mut self, seen: Seen) -> bool {
        let is_new = self.this_period.insert(seen);
        if is_new {
            self.new.push(seen);
        }
        is_new
    }
}
