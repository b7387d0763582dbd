//! All flows, and which of them each packet belongs to.

use std::{cmp::Reverse, net::IpAddr, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};

use super::{Direction, Flow, FlowId, Path, Score, backends::Backends, losses::Losses, tracker::Tracker};
use crate::trace::{Content, NodeState, Record, Segment, Tally, Time, Tuple};

/// How long an idle flow is kept. A failing one outlasts a crashing pod's five-minute back-off.
const KEEP_HEALTHY: Duration = Duration::from_secs(60);
const KEEP_FAILED: Duration = Duration::from_secs(6 * 60);
const MAX_FLOWS: usize = 100_000;
/// Failures take more memory. Beyond this many, the sources that have the most lose their oldest.
const MAX_FAILED_FLOWS: usize = 10_000;
/// A flood is swept after this many new flows, however little time has passed.
const SWEEP_FLOWS: u64 = 5_000;
/// More than one tick can bring.
const MAX_TALLIES: usize = 500_000;
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Flows {
    tracker: Tracker,
    next_id: u64,
    flows: HashMap<FlowId, Box<Flow>>,
    /// Each form that NAT has given a request.
    requests: HashMap<Tuple, FlowId>,
    backends: Backends,
    pub losses: Losses,
    waiting: HashSet<FlowId>,
    changed: Vec<FlowId>,
    /// They wait for the tick, since after a stall they come together with the packets that start their flows.
    tallies: Vec<Tally>,
    /// When a reply last came through a tunnel from each peer.
    tunnel_replies: HashMap<IpAddr, Time>,
    last_review: Time,
    /// When, and `next_id` then.
    last_sweep: (Time, u64),
    departed: Vec<Box<Flow>>,
}

impl Flows {
    /// `state` has had the record applied already.
    pub fn apply(&mut self, record: Record, state: &NodeState) {
        match record {
            Record::Sighting(sighting) => self.tracker.sight(sighting),
            Record::Verdict(verdict) => self.tracker.judge(verdict),
            Record::RuleActed { buffer, handle } => self.tracker.note_rule(buffer, handle),
            Record::Route(step) => self.tracker.route(&step),
            Record::Tally(tally) if self.tallies.len() < MAX_TALLIES => self.tallies.push(tally),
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

    /// The flows that have changed since the last call, oldest first.
    pub fn take_changed(&mut self) -> Vec<FlowId> {
        self.changed.sort_unstable();
        self.changed.dedup();
        std::mem::take(&mut self.changed)
    }

    /// The flows that have expired since the last call.
    pub fn take_departed(&mut self) -> impl Iterator<Item = Box<Flow>> {
        self.departed.drain(..)
    }

    pub fn give_up(&mut self, id: FlowId, direction: Direction, path: Arc<Path>) {
        if let Some(flow) = self.flows.get_mut(&id) {
            flow.give_up(direction, path);
        }
    }

    /// How each backend of the flow's Service has fared.
    pub fn scores(&self, flow: &Flow) -> Vec<Score> {
        self.backends.scores(flow)
    }

    pub fn last_reply_through(&self, tunnel_peer: IpAddr) -> Option<Time> {
        self.tunnel_replies.get(&tunnel_peer).copied()
    }

    /// The flow that has had this tuple in any of its forms.
    pub fn find(&self, tuple: Tuple) -> Option<(FlowId, Direction)> {
        let request = self.requests.get(&tuple).map(|&id| (id, Direction::Request));
        // Of two flows that mirror each other, the newer has replaced the older.
        request
            .into_iter()
            .chain(self.requests.get(&tuple.reversed()).map(|&id| (id, Direction::Reply)))
            .max_by_key(|(id, _)| *id)
    }

    fn tally(&mut self, tally: Tally) {
        if let Some((id, direction)) = self.find(tally.tuple)
            && let Some(flow) = self.flows.get_mut(&id).filter(|flow| tally.time >= flow.first_seen)
        {
            flow.count(direction, Some(tally.counts), tally.time);
            self.changed.push(id);
        }
    }

    fn tick(&mut self, state: &NodeState) {
        for path in self.tracker.settled(state) {
            self.add(Arc::new(path), state);
        }
        std::mem::take(&mut self.tallies).into_iter().for_each(|tally| self.tally(tally));
        if state.now.since(self.last_review) >= REVIEW_INTERVAL {
            self.last_review = state.now;
            self.changed.extend(self.waiting.drain());
        }
        for id in &self.changed {
            let Some(flow) = self.flows.get_mut(id) else { continue };
            flow.review(state.now);
            self.backends.note(flow);
            if flow.is_waiting() && flow.active_failure().is_none() {
                self.waiting.insert(*id);
            }
        }
        if state.now.since(self.last_sweep.0) >= SWEEP_INTERVAL || self.next_id - self.last_sweep.1 >= SWEEP_FLOWS {
            self.sweep(state.now);
        }
    }

    fn add(&mut self, path: Arc<Path>, state: &NodeState) {
        let mut tuples: Vec<_> =
            [path.first_tuple()].into_iter().chain(path.sightings().map(|sighting| sighting.packet.tuple)).collect();
        tuples.dedup();
        let opening = path.first().packet.segment().filter(|segment| segment.opens());
        let is_same_connection = |&(id, direction): &(FlowId, Direction)| {
            opening.is_none_or(|syn| direction == Direction::Request && self.flows[&id].first_seq == Some(syn.seq))
        };
        let (id, direction) =
            tuples.iter().find_map(|&tuple| self.find(tuple)).filter(is_same_connection).unwrap_or_else(|| {
                self.next_id += 1;
                let (id, direction) = (FlowId(self.next_id), direction_of(&path));
                let tuple = if direction == Direction::Request {
                    path.first_tuple()
                } else {
                    path.last().packet.tuple.reversed()
                };
                let tuple = path.conntrack().filter(|entry| entry.is_reply).map_or(tuple, |entry| entry.original);
                self.flows.insert(id, Flow::new(id, tuple, path.first().time).into());
                (id, direction)
            });
        let as_request = |tuple: Tuple| if direction == Direction::Request { tuple } else { tuple.reversed() };
        self.requests.extend(tuples.into_iter().map(|tuple| (as_request(tuple), id)));
        if let Some(tunnel) = path
            .first()
            .packet
            .tunnel
            .filter(|_| direction == Direction::Reply && !path.first().packet.rejects_tunnel())
        {
            self.tunnel_replies.insert(tunnel.src.address, path.first().time);
        }
        if let Some(flow) = self.flows.get_mut(&id) {
            flow.record(direction, &path, state);
            flow.name_parties(state);
            self.losses.note(flow, &path);
        }
        self.changed.push(id);
    }

    fn sweep(&mut self, now: Time) {
        self.last_sweep = (now, self.next_id);
        let before = self.flows.len();
        let expiry = |flow: &Flow| flow.last_seen + if flow.failure.is_some() { KEEP_FAILED } else { KEEP_HEALTHY };
        let mut cutoff = now;
        if before > MAX_FLOWS {
            let mut expiries: Vec<_> = self.iter().map(expiry).collect();
            cutoff = cutoff.max(*expiries.select_nth_unstable(before - MAX_FLOWS - 1).1);
        }
        self.departed.extend(self.flows.extract_if(|_, flow| expiry(flow) <= cutoff).map(|(_, flow)| flow));
        self.thin_out_failures();
        if self.flows.len() < before {
            self.departed.sort_unstable_by_key(|flow| flow.id);
            self.requests.retain(|_, id| self.flows.contains_key(id));
        }
        self.backends.forget_idle(now, KEEP_FAILED);
        self.losses.forget_old(now);
        self.tunnel_replies.retain(|_, time| now.since(*time) < KEEP_HEALTHY);
    }

    /// So that a port scan does not push out the one failure that matters.
    fn thin_out_failures(&mut self) {
        let mut failed: Vec<_> = self
            .flows
            .values()
            .filter(|flow| flow.failure.is_some())
            .map(|flow| (flow.tuple.src.address, Reverse(flow.last_seen), flow.id))
            .collect();
        if failed.len() <= MAX_FAILED_FLOWS {
            return;
        }
        failed.sort_unstable();
        let by_source = failed.chunk_by(|a, b| a.0 == b.0);
        let mut ranked: Vec<_> =
            by_source.flat_map(|flows| flows.iter().enumerate().map(|(rank, &(_, age, id))| (rank, age, id))).collect();
        for (.., id) in ranked.select_nth_unstable(MAX_FAILED_FLOWS - 1).2 {
            self.departed.extend(self.flows.remove(id));
        }
    }
}

/// For the first packet seen of a flow, which may be any of its packets.
fn direction_of(path: &Path) -> Direction {
    let packet = &path.first().packet;
    let is_reply = match (packet.content, path.conntrack()) {
        (Content::Tcp(Segment { syn: true, ack, .. }), _) => ack.is_some(),
        (Content::EchoRequest { .. }, _) => false,
        (Content::EchoReply { .. }, _) => true,
        (_, Some(entry)) => entry.is_reply,
        (Content::IcmpError(_), None) => true,
        (Content::Tcp(_), None) => packet.tuple.src.port < packet.tuple.dst.port,
        // A datagram to a high port is as likely a request, unless it comes from a well-known one.
        (Content::Udp, None) => packet.tuple.src.port < 1024 && packet.tuple.dst.port >= 1024,
    };
    if is_reply { Direction::Reply } else { Direction::Request }
}
