//! All flows, and which of them each packet belongs to.
//!
//! A busy node has a hundred thousand, so nothing here looks at them all: each waits in a queue for its next deadline.

mod retention;

use std::{collections::VecDeque, hash::BuildHasher, net::IpAddr, sync::Arc};

use foldhash::{HashMap, HashSet, quality::RandomState};
use podpath_model::{
    ApiChange, ConnectionSum, Content, Counts, Demand, DropCounter, IfIndex, NodeState, QueueWait, Record, SETTLE,
    Segment, Time, Tuple,
};
use smallvec::SmallVec;

use self::retention::expiry;
use super::{
    BackendCounts, Direction, DnsStats, End, Failure, Flow, FlowId, Path, arrival, backends::Backends,
    deadlines::Deadlines, dormant::Dormant, losses::Losses, serial::SerialMap, servers::Servers, siblings::Siblings,
    tracker::Tracker, traffic::Traffic,
};
use crate::prefetch::prefetch;

/// A bound on memory that is far above what one tick brings.
const MAX_COUNTERS: usize = 500_000;
/// How many connections on the same ports are searched for the one that a late record is about.
const MAX_REUSES: usize = 4096;
/// More flows would push the first ones out of the cache again.
const MAX_PREFETCHED: usize = 256;
const MAX_ECHOES: usize = 512;

/// A hash of a flow's two ends that is the same for both directions, and whether the sender's is the lower hash.
type Ends = (u64, bool);

#[derive(Default)]
pub struct Flows {
    tracker: Tracker,
    next_id: u64,
    flows: SerialMap<FlowId, Box<Flow>>,
    /// Finds a flow by a hash of its two ends, before or after any NAT. The flag says that the lower end is the client.
    by_ends: HashMap<u64, (FlowId, bool)>,
    hasher: RandomState,
    backends: Backends,
    pub losses: Losses,
    pub siblings: Siblings,
    pub traffic: Traffic,
    pub dns: DnsStats,
    servers: Servers,
    dormant: Dormant,
    /// When silence becomes a failure, and when a flow expires unless it has been seen since.
    reviews: Deadlines,
    expiries: Deadlines,
    with_paths: VecDeque<FlowId>,
    failed: HashSet<FlowId>,
    changed: Vec<FlowId>,
    departed: VecDeque<Box<Flow>>,
    /// Counters wait for the tick, since after a stall they arrive together with the packets that start their flows.
    counters: Vec<(Time, Ends, Counts)>,
    drop_counters: Vec<DropCounter>,
    queue_waits: Vec<QueueWait>,
    /// When a reply last came through a tunnel from each peer.
    tunnel_replies: HashMap<IpAddr, Time>,
    last_sweep: Time,
    /// The uplink and the server of the latest connection that lost data before the node could see it.
    pub missed_data: Option<(IfIndex, IpAddr)>,
    /// For the node to send, if it was asked to.
    pub echoes: Vec<Demand>,
    /// Whether a packet whose end was not seen has waited long enough for its next copy to be worth following.
    pub wants_following: bool,
}

impl Flows {
    /// `state` has had the record applied already.
    pub fn apply(&mut self, record: &Record, state: &NodeState) {
        match record {
            Record::Packet(event) => {
                self.tracker.add_event(event.clone());
                if let Some(arrival) = arrival::unseen_after(event, state) {
                    self.tracker.add_unseen_arrival(arrival);
                }
            }
            Record::HookVerdict(verdict) => self.tracker.add_verdict(*verdict),
            Record::RuleActed { buffer, handle } => self.tracker.add_rule(*buffer, *handle),
            Record::Route(step) => self.tracker.route(step),
            Record::FlowCounters(counter) if self.counters.len() < MAX_COUNTERS => {
                self.counters.push((counter.time, self.ends(&counter.tuple), counter.counts));
            }
            Record::DropCounter(counter) if self.drop_counters.len() < MAX_COUNTERS => {
                self.drop_counters.push(*counter)
            }
            Record::QueueWait(wait) if self.queue_waits.len() < MAX_COUNTERS => self.queue_waits.push(*wait),
            Record::Summed(sum) => self.add_sum(sum, state),
            // The API answers after the first packets.
            Record::Api(changes) if changes.contains(&ApiChange::Settled) => {
                self.flows.values_mut().for_each(|flow| flow.name_parties(state));
                self.changed.extend(self.flows.keys());
            }
            Record::Tick(_) => self.tick(state),
            _ => {}
        }
    }

    pub fn get(&self, id: FlowId) -> Option<&Flow> {
        self.flows.get(&id).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.flows.values().map(Box::as_ref)
    }

    /// The flows that have had a failure or a symptom, whether or not they have recovered.
    pub fn failed(&self) -> impl Iterator<Item = FlowId> {
        self.failed.iter().copied()
    }

    /// The flows that have changed since the last call, oldest first.
    pub fn take_changed(&mut self) -> Vec<FlowId> {
        std::mem::take(&mut self.changed)
    }

    /// The flows that have expired since the last call.
    pub fn take_departed(&mut self) -> impl Iterator<Item = Box<Flow>> {
        self.departed.drain(..)
    }

    /// For `why`, which knows from its socket what has failed, and waits only as long as it was asked to.
    pub fn set_failure(&mut self, id: FlowId, failure: Failure) {
        if let Some(flow) = self.flows.get_mut(&id) {
            flow.failure = Some(failure);
            flow.revision += 1;
        }
    }

    pub fn set_expected(&mut self, id: FlowId, is_expected: bool) {
        if let Some(flow) = self.flows.get_mut(&id) {
            flow.is_expected = is_expected;
        }
    }

    /// How each backend of the flow's Service has fared.
    pub fn backend_counts(&self, flow: &Flow) -> Vec<BackendCounts> {
        self.backends.counts(flow)
    }

    pub fn last_reply_through(&self, tunnel_peer: IpAddr) -> Option<Time> {
        self.tunnel_replies.get(&tunnel_peer).copied()
    }

    fn ends(&self, Tuple { protocol, src, dst }: &Tuple) -> Ends {
        let (from, to) = (self.hasher.hash_one((protocol, src)), self.hasher.hash_one((protocol, dst)));
        (from.wrapping_add(to), from <= to)
    }

    /// The flow that has had this tuple, before or after any NAT.
    pub fn find(&self, tuple: Tuple) -> Option<(FlowId, Direction)> {
        self.find_by(self.ends(&tuple))
    }

    /// The flow that had this tuple at that time. A later connection may have taken its ports since.
    pub fn find_at(&self, tuple: Tuple, time: Time) -> Option<&Flow> {
        let ends = self.ends(&tuple);
        self.earlier_on_ports(self.find_by(ends)?.0, time).filter(|flow| flow.keys.contains(&ends.0))
    }

    fn earlier_on_ports(&self, latest: FlowId, time: Time) -> Option<&Flow> {
        let on_these_ports = std::iter::successors(self.get(latest), |flow| self.get(flow.replaced?));
        on_these_ports.take(MAX_REUSES).find(|flow| flow.first_seen <= time)
    }

    fn find_by(&self, (hash, is_from_lower): Ends) -> Option<(FlowId, Direction)> {
        let &(id, lower_is_client) = self.by_ends.get(&hash)?;
        Some((id, if lower_is_client == is_from_lower { Direction::Request } else { Direction::Reply }))
    }

    fn tick(&mut self, state: &NodeState) {
        for path in self.tracker.settled(state) {
            self.add(Arc::new(path), state);
        }
        self.apply_counters(state.now);
        self.apply_queue_waits(state.now);
        self.review(state, false);
        self.shed_paths(state.now);
        self.expire(state.now);
    }

    /// There are no more records, so no flow's counts can change.
    pub fn finish(&mut self, state: &NodeState) {
        self.review(state, true);
    }

    /// A wait comes before its packet's path has settled, and is kept for a moment.
    fn apply_queue_waits(&mut self, now: Time) {
        for wait in std::mem::take(&mut self.queue_waits) {
            let owner = self.find(wait.tuple).and_then(|(id, direction)| Some((self.flows.get_mut(&id)?, direction)));
            let is_due = now.since(wait.dequeued) >= 2 * SETTLE;
            match owner {
                Some((flow, direction)) if is_due || flow.times(direction, &wait) => {
                    flow.add_queue_wait(direction, wait);
                    self.changed.push(flow.id);
                }
                _ if is_due => {}
                _ => self.queue_waits.push(wait),
            }
        }
    }

    fn apply_counters(&mut self, now: Time) {
        // Ports can be used again so soon that the first connection's totals come before its paths have settled.
        let is_due = |time| now.since(time) >= SETTLE;
        let mut counters = std::mem::take(&mut self.counters);
        // In passes, so that the CPU can wait for several of these cold entries at once.
        let owners: Vec<_> =
            counters.iter().map(|&(time, ends, _)| is_due(time).then(|| self.find_by(ends))?).collect();
        self.prefetch_flows(owners.iter().flatten().map(|&(id, _)| id));
        for (&(time, _, ref counts), owner) in counters.iter().zip(owners) {
            if let Some((latest, direction)) = owner
                && let Some(id) = self.earlier_on_ports(latest, time).map(|flow| flow.id)
                && let Some(flow) = self.flows.get_mut(&id)
            {
                flow.count(direction, Some(counts), time);
                self.mark_changed(id);
            }
        }
        counters.retain(|&(time, ..)| !is_due(time));
        self.counters = counters;
        for counter in std::mem::take(&mut self.drop_counters) {
            if let Some(flow) = self.find(counter.tuple).and_then(|(id, _)| self.flows.get_mut(&id)) {
                self.losses.complete(flow, counter);
            }
        }
    }

    fn prefetch_flows(&self, ids: impl Iterator<Item = FlowId>) {
        let mut last = None;
        ids.filter(|&id| last.replace(id) != Some(id))
            .take(MAX_PREFETCHED)
            .filter_map(|id| self.get(id))
            .for_each(prefetch);
    }

    /// A flow's records mostly come together, and repeats would have to be sorted out later.
    fn mark_changed(&mut self, id: FlowId) {
        if self.changed.last() != Some(&id) {
            self.changed.push(id);
        }
    }

    fn add(&mut self, path: Arc<Path>, state: &NodeState) {
        let mut tuple = &path.first_tuple();
        let mut keys: SmallVec<[_; 4]> = SmallVec::new();
        keys.push(self.ends(tuple));
        for event in path.events() {
            if *std::mem::replace(&mut tuple, &event.packet.tuple) != *tuple {
                keys.push(self.ends(tuple));
            }
        }
        let opening = path.first().packet.segment().filter(|segment| segment.opens());
        let owners = || keys.iter().filter_map(|&key| self.find_by(key));
        let is_same_connection = |&(id, direction): &(FlowId, Direction)| {
            opening.is_none_or(|syn| direction == Direction::Request && self.flows[&id].first_seq == Some(syn.seq))
        };
        let is_picked_anew = |&(id, _): &(FlowId, _)| opening.is_some() && self.flows[&id].has_other_backend(&path);
        let known = owners().next();
        let own = known.and_then(|_| owners().find(|owner| !is_picked_anew(owner))).filter(is_same_connection);
        // A SYN that died on the way to one backend must not take the Service's tuple from the flow of the other.
        let is_dead_end =
            path.end == End::Dropped && known.is_some_and(|owner| is_same_connection(&owner) && is_picked_anew(&owner));
        let (id, direction) = own.unwrap_or_else(|| self.open(&path, known.map(|(id, _)| id).filter(|_| !is_dead_end)));
        let Some(flow) = self.flows.get_mut(&id) else { return };
        if known.is_none() {
            self.dormant.wake(flow, keys.iter().map(|&(hash, _)| hash), (direction, &path), state);
        }
        for (hash, is_from_lower) in keys.into_iter().skip(is_dead_end.into()) {
            let known = self.by_ends.insert(hash, (id, is_from_lower == (direction == Direction::Request)));
            if known.is_none_or(|(owner, _)| owner != id) && !flow.keys.contains(&hash) {
                flow.keys.push(hash);
            }
        }
        let first = path.first();
        if let Some(tunnel) = first.packet.tunnel.filter(|tunnel| direction == Direction::Reply && !tunnel.is_quoted) {
            self.tunnel_replies.insert(tunnel.src.address, first.time);
        }
        if !std::mem::replace(&mut flow.has_paths, true) {
            self.with_paths.push_back(id);
        }
        if flow.is_size_probe(&first.packet) {
            let echo = flow.record_size_probe(direction, &path, state);
            self.echoes.extend(echo.filter(|_| self.echoes.len() < MAX_ECHOES));
        } else {
            flow.record(direction, &path, state);
        }
        if direction == Direction::Request && flow.has_missed_data(&first.packet) && state.is_at_uplink(first) {
            self.missed_data = first.device.map(|uplink| (uplink, flow.destination().address));
        }
        flow.name_parties(state);
        flow.name_sender(direction, &path, state);
        self.losses.note(flow, &path);
        self.mark_changed(id);
    }

    fn add_sum(&mut self, sum: &ConnectionSum, state: &NodeState) {
        let flow = self.insert(sum.tuple, sum.time);
        // A damaged file must not make the totals overflow.
        (flow.backend, flow.summed) = (sum.backend, Some(sum.connections.try_into().unwrap_or(u32::MAX)));
        flow.count(Direction::Request, Some(&sum.request), sum.time);
        flow.count(Direction::Reply, Some(&sum.reply), sum.time);
        flow.name_parties(state);
        let id = flow.id;
        self.changed.push(id);
    }

    fn insert(&mut self, tuple: Tuple, time: Time) -> &mut Flow {
        self.next_id += 1;
        let flow = Box::new(Flow::new(FlowId(self.next_id), tuple, time));
        self.expiries.append((expiry(&flow), flow.id));
        self.flows.entry(flow.id).or_insert(flow)
    }

    fn open(&mut self, path: &Path, replaced: Option<FlowId>) -> (FlowId, Direction) {
        let direction = direction_of(path);
        let tuple =
            if direction == Direction::Request { path.first_tuple() } else { path.last().packet.tuple.reversed() };
        let tuple = path.conntrack().filter(|entry| entry.is_reply).map_or(tuple, |entry| entry.original);
        let flow = self.insert(tuple, path.first().time);
        flow.replaced = replaced;
        (flow.id, direction)
    }

    fn review(&mut self, state: &NodeState, is_last: bool) {
        let now = state.now;
        while let Some((_, id)) = self.reviews.pop_until(if is_last { Time(u64::MAX) } else { now }) {
            if let Some(flow) = self.flows.get_mut(&id) {
                flow.next_review = None;
                self.changed.extend((flow.is_waiting() || flow.awaits_symptom()).then_some(id));
            }
        }
        self.changed.sort_unstable();
        self.changed.dedup();
        let flows = self.changed.iter().take(MAX_PREFETCHED).filter_map(|&id| self.get(id));
        let paths: Vec<_> = flows.flat_map(|flow| flow.request.path.iter().chain(&flow.reply.path)).collect();
        Path::prefetch_ends(&paths);
        for &id in &self.changed {
            let Some(flow) = self.flows.get_mut(&id) else { continue };
            let due = [flow.review(now), flow.review_symptoms(now, is_last), self.servers.review(flow, state)];
            let due = due.into_iter().flatten().min();
            if let Some(due) = due.filter(|&due| flow.next_review.is_none_or(|planned| due < planned)) {
                flow.next_review = Some(due);
                self.reviews.push((due, id));
            }
            self.dns.note(flow, state);
            self.wants_following |= flow.wants_following(now);
            self.backends.note(flow);
            self.siblings.note(flow);
            self.traffic.note(flow, now);
            if flow.has_had_trouble() {
                self.failed.insert(id);
            }
        }
        self.siblings.commit();
        self.traffic.commit(now);
    }
}

/// Guesses the direction of the first packet seen of a flow, which may have begun before the trace.
fn direction_of(path: &Path) -> Direction {
    let packet = &path.first().packet;
    let is_reply = match (packet.content, path.conntrack()) {
        (Content::Tcp(Segment { syn: true, ack, .. }), _) => ack.is_some(),
        (Content::EchoRequest { .. }, _) | (Content::Opaque, None) => false,
        (Content::EchoReply { .. }, _) => true,
        (_, Some(entry)) => entry.is_reply,
        (Content::IcmpError(_), None) => true,
        (Content::Tcp(_), None) => packet.tuple.src.port < packet.tuple.dst.port,
        // A datagram to a high port is as likely a request, unless it comes from a well-known one.
        (Content::Udp | Content::Fragment { .. }, None) => {
            packet.tuple.src.port < 1024 && packet.tuple.dst.port >= 1024
        }
    };
    if is_reply { Direction::Reply } else { Direction::Request }
}
