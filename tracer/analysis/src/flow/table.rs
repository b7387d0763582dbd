//! All flows, and which of them each packet belongs to.
//!
//! A busy node has a hundred thousand, so nothing here looks at them all: each waits in a queue for its next deadline.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque, hash_map::Entry},
    hash::BuildHasher,
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashSet, quality::RandomState};
use podpath_model::{
    ApiChange, ConnectionSum, Content, Demand, DropCounter, FlowCounters, IfIndex, NodeState, QueueWait, Record,
    SETTLE, Segment, Time, Tuple,
};
use smallvec::SmallVec;

use super::{
    BackendCounts, Direction, DnsStats, End, Failure, Flow, FlowId, Path, arrival, backends::Backends,
    dormant::Dormant, losses::Losses, serial::SerialMap, servers::Servers, siblings::Siblings, tracker::Tracker,
    traffic::Traffic,
};

/// How long an idle flow is kept. A failing one outlasts a crashing pod's five-minute back-off.
const KEEP_HEALTHY: Duration = Duration::from_secs(60);
const KEEP_FAILED: Duration = Duration::from_secs(6 * 60);
const MAX_FLOWS: usize = 100_000;
/// Failed flows take more memory. Past this many, a tenth go: the oldest of the sources that have the most.
const MAX_FAILED_FLOWS: usize = 10_000;
/// Paths are most of a flow's memory. Beyond this many, healthy flows that have been idle this long give theirs up.
const MAX_WITH_PATHS: usize = 5_000;
const KEEP_PATHS: Duration = Duration::from_secs(2);
/// In a flood of new flows, two seconds would be all of them.
const FLOOD_WITH_PATHS: usize = 20_000;
const KEEP_PATHS_IN_FLOOD: Duration = Duration::from_millis(250);
/// A bound on memory that is far above what one tick brings.
const MAX_COUNTERS: usize = 500_000;
/// How many connections on the same ports are searched for the one that a late record is about.
const MAX_REUSES: usize = 4096;
const MAX_ECHOES: usize = 512;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

type Deadlines = BinaryHeap<Reverse<(Time, FlowId)>>;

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
    counters: Vec<FlowCounters>,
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

fn expiry(flow: &Flow) -> Time {
    flow.last_seen + if flow.has_had_trouble() { KEEP_FAILED } else { KEEP_HEALTHY }
}

impl Flows {
    /// `state` has had the record applied already.
    pub fn apply(&mut self, record: Record, state: &NodeState) {
        match record {
            Record::Packet(event) => {
                let arrival = arrival::unseen_after(&event, state);
                self.tracker.add_event(event);
                arrival.into_iter().for_each(|arrival| self.tracker.add_unseen_arrival(arrival.into()));
            }
            Record::HookVerdict(verdict) => self.tracker.add_verdict(verdict),
            Record::RuleActed { buffer, handle } => self.tracker.add_rule(buffer, handle),
            Record::Route(step) => self.tracker.route(&step),
            Record::FlowCounters(counter) if self.counters.len() < MAX_COUNTERS => self.counters.push(counter),
            Record::DropCounter(counter) if self.drop_counters.len() < MAX_COUNTERS => self.drop_counters.push(counter),
            Record::QueueWait(wait) if self.queue_waits.len() < MAX_COUNTERS => self.queue_waits.push(wait),
            Record::Summed(sum) => self.add_sum(&sum, state),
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

    /// A hash that is the same for both directions, and whether the sender is the end with the lower hash.
    fn ends(&self, Tuple { protocol, src, dst }: Tuple) -> (u64, bool) {
        let [from, to] = [src, dst].map(|end| self.hasher.hash_one((protocol, end)));
        (from.wrapping_add(to), from <= to)
    }

    /// The flow that has had this tuple, before or after any NAT.
    pub fn find(&self, tuple: Tuple) -> Option<(FlowId, Direction)> {
        self.find_by(self.ends(tuple))
    }

    /// The flow that had this tuple at that time. A later connection may have taken its ports since.
    pub fn find_at(&self, tuple: Tuple, time: Time) -> Option<&Flow> {
        let ends = self.ends(tuple);
        self.earlier_on_ports(self.find_by(ends)?.0, time).filter(|flow| flow.keys.contains(&ends.0))
    }

    fn earlier_on_ports(&self, latest: FlowId, time: Time) -> Option<&Flow> {
        let on_these_ports = std::iter::successors(self.get(latest), |flow| self.get(flow.replaced?));
        on_these_ports.take(MAX_REUSES).find(|flow| flow.first_seen <= time)
    }

    fn find_by(&self, (hash, is_from_lower): (u64, bool)) -> Option<(FlowId, Direction)> {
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
        let due: Vec<_> = self.counters.extract_if(.., |counter| now.since(counter.time) >= SETTLE).collect();
        // In passes, so that the CPU can wait for several of these cold entries at once.
        let ends: Vec<_> = due.iter().map(|counter| self.ends(counter.tuple)).collect();
        let owners: Vec<_> = ends.into_iter().map(|ends| self.find_by(ends)).collect();
        for (counter, owner) in due.into_iter().zip(owners) {
            let Some((latest, direction)) = owner else { continue };
            if let Some(id) = self.earlier_on_ports(latest, counter.time).map(|flow| flow.id)
                && let Some(flow) = self.flows.get_mut(&id)
            {
                flow.count(direction, Some(counter.counts), counter.time);
                self.changed.push(id);
            }
        }
        for counter in std::mem::take(&mut self.drop_counters) {
            if let Some(flow) = self.find(counter.tuple).and_then(|(id, _)| self.flows.get_mut(&id)) {
                self.losses.complete(flow, counter);
            }
        }
    }

    fn add(&mut self, path: Arc<Path>, state: &NodeState) {
        let mut tuples: SmallVec<[_; 4]> = SmallVec::from_elem(path.first_tuple(), 1);
        for event in path.events() {
            if tuples.last() != Some(&event.packet.tuple) {
                tuples.push(event.packet.tuple);
            }
        }
        let keys: SmallVec<[_; 4]> = tuples.into_iter().map(|tuple| self.ends(tuple)).collect();
        let opening = path.first().packet.segment().filter(|segment| segment.opens());
        let owners = || keys.iter().filter_map(|&key| self.find_by(key));
        let is_same_connection = |&(id, direction): &(FlowId, Direction)| {
            opening.is_none_or(|syn| direction == Direction::Request && self.flows[&id].first_seq == Some(syn.seq))
        };
        let is_picked_anew = |&(id, _): &(FlowId, _)| opening.is_some() && self.flows[&id].has_other_backend(&path);
        let known = owners().next();
        let own = owners().find(|owner| !is_picked_anew(owner)).filter(is_same_connection);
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
        if direction == Direction::Request && state.is_at_uplink(first) && flow.has_missed_data(&first.packet) {
            self.missed_data = first.device.map(|uplink| (uplink, flow.destination().address));
        }
        flow.name_parties(state);
        flow.name_sender(direction, &path, state);
        self.losses.note(flow, &path);
        self.changed.push(id);
    }

    fn add_sum(&mut self, sum: &ConnectionSum, state: &NodeState) {
        let flow = self.insert(sum.tuple, sum.time);
        // A damaged file must not make the totals overflow.
        (flow.backend, flow.summed) = (sum.backend, Some(sum.connections.try_into().unwrap_or(u32::MAX)));
        flow.count(Direction::Request, Some(sum.request), sum.time);
        flow.count(Direction::Reply, Some(sum.reply), sum.time);
        flow.name_parties(state);
        let id = flow.id;
        self.changed.push(id);
    }

    fn insert(&mut self, tuple: Tuple, time: Time) -> &mut Flow {
        self.next_id += 1;
        let flow = Box::new(Flow::new(FlowId(self.next_id), tuple, time));
        self.expiries.push(Reverse((expiry(&flow), flow.id)));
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
        while let Some(&Reverse((due, id))) = self.reviews.peek()
            && (due <= now || is_last)
        {
            self.reviews.pop();
            if let Some(flow) = self.flows.get_mut(&id) {
                flow.next_review = None;
                self.changed.extend((flow.is_waiting() || flow.awaits_symptom()).then_some(id));
            }
        }
        self.changed.sort_unstable();
        self.changed.dedup();
        for &id in &self.changed {
            let Some(flow) = self.flows.get_mut(&id) else { continue };
            let due = [flow.review(now), flow.review_symptoms(now, is_last), self.servers.review(flow, state)];
            let due = due.into_iter().flatten().min();
            if let Some(due) = due.filter(|&due| flow.next_review.is_none_or(|planned| due < planned)) {
                flow.next_review = Some(due);
                self.reviews.push(Reverse((due, id)));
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
    }

    fn shed_paths(&mut self, now: Time) {
        /// Busy flows go to the back of the queue, and a few of them end the round.
        const MAX_PASSED_OVER: usize = 16;
        let mut passed_over = 0;
        while self.with_paths.len() > MAX_WITH_PATHS
            && passed_over < MAX_PASSED_OVER
            && let Some(id) = self.with_paths.pop_front()
        {
            let keep = if self.with_paths.len() > FLOOD_WITH_PATHS { KEEP_PATHS_IN_FLOOD } else { KEEP_PATHS };
            match self.flows.get_mut(&id).filter(|flow| !flow.has_had_trouble()) {
                Some(flow) if flow.is_waiting() || now.since(flow.last_seen) < keep => {
                    passed_over += 1;
                    self.with_paths.push_back(id);
                }
                Some(flow) => {
                    (flow.request.path, flow.reply.path, flow.has_paths) = (None, None, false);
                    self.changed.push(id);
                }
                None => {}
            }
        }
    }

    fn expire(&mut self, now: Time) {
        while let Some(&Reverse((due, id))) = self.expiries.peek()
            && (due <= now || self.flows.len() > MAX_FLOWS)
        {
            self.expiries.pop();
            match self.get(id).map(expiry) {
                Some(later) if later > due.max(now) => self.expiries.push(Reverse((later, id))),
                _ => self.remove(id),
            }
        }
        if self.failed.len() > MAX_FAILED_FLOWS {
            self.thin_out_failures();
        }
        if now.since(self.last_sweep) >= SWEEP_INTERVAL {
            self.last_sweep = now;
            self.backends.forget_idle(now, KEEP_FAILED);
            self.losses.forget_old(now);
            self.servers.forget_idle(now, KEEP_FAILED);
            self.dormant.forget_old(now);
            self.dns.forget_old(now);
            self.siblings.forget_idle(now, KEEP_HEALTHY);
            self.tunnel_replies.retain(|_, time| now.since(*time) < KEEP_HEALTHY);
        }
    }

    fn remove(&mut self, id: FlowId) {
        let Some(flow) = self.flows.remove(&id) else { return };
        for &hash in &flow.keys {
            // A newer flow may have taken the ports over.
            if let Entry::Occupied(entry) = self.by_ends.entry(hash)
                && entry.get().0 == id
            {
                entry.remove();
            }
        }
        if flow.has_had_trouble() {
            self.failed.remove(&id);
        }
        self.dormant.keep(&flow);
        self.departed.push_back(flow);
    }

    /// Evicts from the sources with the most failures, so that a port scan does not push out the one that matters.
    fn thin_out_failures(&mut self) {
        let age = |flow: &Flow| (flow.tuple.src.address, Reverse(flow.last_seen), flow.id);
        let mut failed: Vec<_> = self.failed.iter().filter_map(|&id| self.get(id)).map(age).collect();
        failed.sort_unstable();
        let by_source = failed.chunk_by(|a, b| a.0 == b.0);
        let mut ranked: Vec<_> =
            by_source.flat_map(|flows| flows.iter().enumerate().map(|(rank, &(_, age, id))| (rank, age, id))).collect();
        ranked.sort_unstable();
        ranked.into_iter().skip(MAX_FAILED_FLOWS * 9 / 10).for_each(|(.., id)| self.remove(id));
        // A port scan would otherwise leave six minutes of stale deadlines behind.
        self.expiries.retain(|Reverse((_, id))| self.flows.contains_key(id));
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
