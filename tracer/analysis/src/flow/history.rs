//! One flow: what it has sent, what came back, and whether it is failing.

use std::{sync::Arc, time::Duration};

use podpath_model::{Content, Counts, Demand, Endpoint, IfIndex, NodeState, Packet, PacketEvent, Point, Time, Tuple};
use serde::Serialize;
use smallvec::SmallVec;

use super::{Activity, DropKind, End, Landmarks, Parties, Path, Tally, drops, landmarks, losses::DropCount};

/// A packet that needs a reply has failed if none comes for this long.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// The kernel gives up on a neighbour after just over three seconds, and its drop says more than silence.
pub const REPLY_TIMEOUT_IN_TRANSIT: Duration = Duration::from_secs(5);
/// Most answers have come by then, and a SYN has yet to be sent again.
const FOLLOW_AFTER: Duration = Duration::from_millis(300);
/// Data is often sent twice for no reason. An established connection has stalled only after this many repeats.
const STALL_REPEATS: u32 = 3;
/// A drop and the reset or ICMP error about it are one event if they are this close.
const ANSWER_WINDOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub(super) u64);

impl FlowId {
    /// Later flows have higher numbers.
    pub fn number(self) -> u64 {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Request,
    Reply,
}

impl Direction {
    pub fn opposite(self) -> Self {
        if self == Self::Request { Self::Reply } else { Self::Request }
    }
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Failing,
    /// It failed, and has got through since.
    Recovered,
    /// It failed because its pod was starting or had just gone.
    Expected,
    Waiting,
    Answered,
    /// No reply came, and the protocol needs none.
    OneWay,
    Closed,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    pub direction: Direction,
    /// The packet that failed.
    pub path: Arc<Path>,
    /// The reset or ICMP error that came back.
    pub answer: Option<Arc<Path>>,
    pub is_over: bool,
}

impl Failure {
    pub fn of_silence(direction: Direction, path: Arc<Path>) -> Self {
        Self { kind: FailureKind::of_silence(&path), direction, path, answer: None, is_over: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Dropped,
    Refused,
    Unanswered,
}

impl FailureKind {
    /// The failure of a packet that got no reply. If the kernel freed it for no known reason, that was a drop after all.
    pub fn of_silence(path: &Path) -> Self {
        if path.end == End::Dropped { Self::Dropped } else { Self::Unanswered }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Side {
    pub path: Option<Arc<Path>>,
    pub counts: Counts,
    pub last_packet: Option<Time>,
    pub wait: Option<Wait>,
    /// A segment that the kernel freed without saying why.
    doubtful: Option<Arc<Path>>,
}

/// A packet that is waiting for a reply.
#[derive(Clone, Debug)]
pub struct Wait {
    pub since: Time,
    /// When it was last sent.
    pub latest: Time,
    pub path: Arc<Path>,
    sent: u32,
}

#[derive(Clone, Debug)]
pub struct Flow {
    pub id: FlowId,
    /// The request's addresses and ports before any NAT.
    pub tuple: Tuple,
    /// Where DNAT sent the request.
    pub backend: Option<Endpoint>,
    pub parties: Parties,
    pub first_seen: Time,
    pub last_seen: Time,
    pub request: Side,
    pub reply: Side,
    pub activity: Activity,
    /// From the first SYN, DNS query or ping to its answer.
    pub handshake: Option<Duration>,
    /// The flow's latest failure.
    pub failure: Option<Failure>,
    /// Rises whenever `failure` becomes a different one.
    pub revision: u32,
    /// Its failure comes with its pod's start or end.
    pub is_expected: bool,
    /// The sequence number of the SYN, if that was seen.
    pub first_seq: Option<u32>,
    /// The uplink that the SYN left by.
    pub syn_exit: Option<IfIndex>,
    pub landmarks: Option<Box<Landmarks>>,
    /// The packets that the flow lost to its failure. The node's drop counts include them.
    pub dropped: DropCount,
    /// False while an idle flow has given its paths up to save memory.
    pub has_paths: bool,
    /// How many connections it stands for, if a recording has only their totals.
    pub summed: Option<u64>,
    /// The flow table's keys for this flow, one for each tuple that NAT has given it.
    pub(super) keys: SmallVec<[u64; 2]>,
    pub(super) next_review: Option<Time>,
    /// The connection that had these ports before.
    pub(super) replaced: Option<FlowId>,
    accepted: bool,
    is_reset_by_client: bool,
    /// Whether its backend has been credited with an answer, and charged with a failure.
    pub(super) counted_as: (bool, bool),
    /// Whether it has been counted among the connections that worked.
    pub(super) has_succeeded: bool,
    /// What the request and the reply have added to their pair's tallies.
    pub(super) tallied: [Tally; 2],
}

impl Flow {
    pub(super) fn new(id: FlowId, tuple: Tuple, time: Time) -> Self {
        Self {
            id,
            tuple,
            backend: None,
            parties: Parties::default(),
            first_seen: time,
            last_seen: time,
            request: Side::default(),
            reply: Side::default(),
            failure: None,
            revision: 0,
            is_expected: false,
            activity: Activity::default(),
            handshake: None,
            first_seq: None,
            syn_exit: None,
            landmarks: None,
            dropped: DropCount::default(),
            has_paths: false,
            summed: None,
            keys: SmallVec::new(),
            next_review: None,
            replaced: None,
            accepted: false,
            is_reset_by_client: false,
            counted_as: (false, false),
            has_succeeded: false,
            tallied: Default::default(),
        }
    }

    pub fn side(&self, direction: Direction) -> &Side {
        if direction == Direction::Request { &self.request } else { &self.reply }
    }

    fn side_mut(&mut self, direction: Direction) -> &mut Side {
        if direction == Direction::Request { &mut self.request } else { &mut self.reply }
    }

    /// Where the request goes in the end.
    pub fn destination(&self) -> Endpoint {
        self.backend.unwrap_or(self.tuple.dst)
    }

    /// From the first packet of a connection of `why` until its answer was back.
    pub fn connect_time(&self) -> Option<Duration> {
        let landmarks = self.landmarks.as_ref()?;
        Some(landmarks.reply.as_ref()?.last().time.since(landmarks.request.as_ref()?.first().time))
    }

    /// Whether this request's sequence number shows that the client has sent more than all that has come from it.
    pub(super) fn has_missed_data(&self, request: &Packet) -> bool {
        let Some((segment, first_seq)) = request.segment().zip(self.first_seq) else { return false };
        i64::from(segment.seq.wrapping_sub(first_seq) as i32) > self.request.counts.bytes.try_into().unwrap_or(i64::MAX)
    }

    pub fn is_size_probe(&self, packet: &Packet) -> bool {
        landmarks::is_size_probe(packet, self.first_seq)
            || self.landmarks.as_ref().is_some_and(|known| known.is_echo(packet))
    }

    /// This node's path of a size probe like that one.
    pub fn size_probe_like(&self, packet: &Packet) -> Option<&Arc<Path>> {
        self.landmarks.as_ref()?.size_probe(packet.length).filter(|_| self.is_size_probe(packet))
    }

    pub fn active_failure(&self) -> Option<&Failure> {
        self.failure.as_ref().filter(|failure| !failure.is_over)
    }

    pub fn health(&self) -> Health {
        match &self.failure {
            Some(_) if self.is_expected => Health::Expected,
            Some(failure) if !failure.is_over => Health::Failing,
            Some(_) => Health::Recovered,
            None if self.request.counts.closed || self.reply.counts.closed => Health::Closed,
            None if self.request.last_packet.is_some() && self.reply.last_packet.is_some() => Health::Answered,
            None if self.is_waiting() => Health::Waiting,
            None => Health::OneWay,
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.request.wait.is_some() || self.reply.wait.is_some()
    }

    /// When each packet that waits, and whose end was not seen, becomes worth following.
    fn following_due(&self) -> impl Iterator<Item = Time> {
        let waits = self.request.wait.iter().chain(&self.reply.wait);
        waits.filter(|wait| wait.path.has_unseen_end()).map(|wait| wait.since + FOLLOW_AFTER)
    }

    pub(super) fn wants_following(&self, now: Time) -> bool {
        self.following_due().any(|due| due <= now)
    }

    /// How often the packet that awaits an answer has been sent.
    pub fn tries(&self, direction: Direction) -> u32 {
        self.side(direction).wait.as_ref().map_or(1, |wait| wait.sent)
    }

    pub(super) fn count(&mut self, direction: Direction, counts: Option<Counts>, time: Time) {
        self.last_seen = self.last_seen.max(time);
        let side = self.side_mut(direction);
        let is_latest = Some(time) >= side.last_packet;
        side.last_packet = side.last_packet.max(Some(time));
        // Each point counts every packet that reaches it, so the flow's total is the largest.
        let Some(new) = counts else { return };
        let old = &mut side.counts;
        let added = new.packets.saturating_sub(old.packets);
        old.packets += added;
        old.bytes = old.bytes.max(new.bytes);
        old.retransmissions = old.retransmissions.max(new.retransmissions);
        old.closed |= new.closed;
        old.data = old.data.combine(new.data, u64::max);
        old.ack = if is_latest { new.ack.or(old.ack) } else { old.ack.or(new.ack) };
        self.activity.add(time, added);
    }

    /// Only `why` knows whether such a packet got its answer, or what that means for the connection. Returns how to
    /// echo it, if it has reached its server.
    pub(super) fn record_size_probe(
        &mut self,
        direction: Direction,
        path: &Arc<Path>,
        state: &NodeState,
    ) -> Option<Demand> {
        let last = path.last();
        if path.end == End::Dropped && !drops::starts_mtu_discovery(last, state) && !drops::is_doubtful(last) {
            self.lose(direction, path);
        }
        let landmarks = self.landmarks.get_or_insert_default();
        let has_arrived = landmarks.note_size_probe(direction, path);
        landmarks.echo_of(path).filter(|_| has_arrived && direction == Direction::Request)
    }

    pub(super) fn record(&mut self, direction: Direction, path: &Arc<Path>, state: &NodeState) {
        let packet = path.first().packet;
        if !matches!(packet.content, Content::IcmpError(_)) {
            path.events().for_each(|event| self.count(direction, event.counts, event.time));
        }
        self.note_backend(direction, path);
        let is_reply = direction == Direction::Reply;
        if let (Content::IcmpError(error), Some(landmarks)) = (packet.content, &mut self.landmarks)
            && !is_reply
            && path.end == End::Arrived
        {
            landmarks.server_mtu = error.mtu().or(landmarks.server_mtu);
        }
        if state.follows_all() {
            self.landmarks.get_or_insert_default().note(direction, path);
        }
        match packet.content {
            // Path MTU discovery at work.
            Content::IcmpError(error) if error.mtu().is_some() => return,
            Content::IcmpError(_) if is_reply => return self.refuse(path),
            Content::IcmpError(_) => return,
            Content::Tcp(segment) if segment.rst && is_reply && self.first_seq.is_some() && !self.accepted => {
                return self.refuse(path);
            }
            Content::Tcp(segment) if segment.opens() => {
                self.first_seq = Some(segment.seq);
                self.syn_exit = path.last().device.filter(|_| path.end == End::Left);
            }
            Content::Tcp(segment) if segment.rst => {
                (self.request.wait, self.reply.wait) = (None, None);
                self.is_reset_by_client |= !is_reply;
            }
            Content::Tcp(_) => self.accepted = true,
            _ => {}
        }
        let is_first_answer =
            is_reply && self.handshake.is_none() && self.reply.path.is_none() && self.request.wait.is_some();
        if is_first_answer && packet.segment().is_none_or(|segment| segment.syn) {
            self.handshake = self.request.wait.as_ref().map(|wait| path.first().time.since(wait.since));
        }
        if drops::starts_mtu_discovery(path.last(), state) && !path.is_repeat() {
            return;
        }
        let was_refused = self.active_failure().is_some_and(|failure| failure.kind == FailureKind::Refused);
        let side = self.side_mut(direction);
        // Only the first SYN passes the NAT chains, so a repeat lacks their mark and a rule may drop it for that. What
        // has failed is the SYN that got past that rule.
        let got_past = |first: &Arc<Path>| {
            let was_sent_on =
                |event: &PacketEvent| event.netns == path.last_netns() && matches!(event.point, Point::Transmit(_));
            first.journey != path.journey && (first.end == End::Arrived || first.events().any(was_sent_on))
        };
        if packet.segment().is_some_and(|segment| segment.opens())
            && DropKind::at(path.last()) == Some(DropKind::Netfilter)
        {
            if let Some(wait) = side.wait.as_mut().filter(|wait| got_past(&wait.path)) {
                wait.sent += u32::from(wait.latest < path.first().time);
                wait.latest = wait.latest.max(path.first().time);
                return;
            }
            if was_refused && side.path.as_ref().is_some_and(got_past) {
                return;
            }
        }
        let is_stray_free = path.steps.len() == 1 && DropKind::at(path.last()) == Some(DropKind::Unexplained);
        if side.path.as_ref().is_none_or(|shown| !is_stray_free && path.supersedes(shown)) {
            side.path = Some(path.clone());
        }
        let last = path.last();
        // A packet that missed its NAT matches no socket and is answered with a reset, which kills the connection.
        let is_alive = !(self.request.counts.closed || self.reply.counts.closed);
        let is_syn_ack = is_reply && packet.segment().is_some_and(|segment| segment.syn);
        let is_untranslated = matches!(last.point, Point::Drop(_))
            && (is_syn_ack || packet.payload > 0 && is_alive && drops::found_no_tcp_socket(last))
            && if is_reply {
                last.packet.tuple != self.tuple.reversed()
            } else {
                path.last_netns() == Some(state.node.id) && state.is_ipvs_address(last.packet.tuple.dst.address)
            };
        let is_resent = |freed: &mut Arc<Path>| {
            freed.journey != path.journey && path.is_repeat() && packet.resends(&freed.last().packet)
        };
        if let Some(freed) = self.side_mut(direction).doubtful.take_if(is_resent) {
            self.lose(direction, &freed);
        }
        if path.end != End::Dropped && !is_untranslated {
            self.pass(direction, path);
        } else if drops::is_doubtful(last) {
            // A sniffer's copy is freed in the same way, so this is no loss until something confirms it.
            self.side_mut(direction).doubtful = (!is_stray_free).then(|| path.clone());
            self.pass(direction, path);
        } else if !drops::is_dispensable(last, is_reply) {
            self.lose(direction, path);
        }
    }

    fn note_backend(&mut self, direction: Direction, path: &Path) {
        let seen = if direction == Direction::Request { path.last().packet.tuple.dst } else { path.first_tuple().src };
        let tracked = path.events().filter_map(|event| event.conntrack).map(|entry| entry.reply.src);
        self.backend = [seen].into_iter().chain(tracked).find(|&endpoint| endpoint != self.tuple.dst).or(self.backend);
    }

    pub fn connections(&self) -> u64 {
        self.summed.unwrap_or(1)
    }

    /// Whether it is a TCP connection that was seen from its handshake to its end.
    pub fn has_opened_and_closed(&self) -> bool {
        let has_opened = self.first_seq.is_some() && self.handshake.is_some() && self.request.counts.ack.is_some();
        let has_closed = self.is_reset_by_client || self.request.counts.closed && self.reply.counts.closed;
        has_opened && has_closed && !self.is_waiting()
    }

    /// Each form that NAT is known to have given its packets.
    pub fn tuples(&self) -> impl Iterator<Item = Tuple> {
        let failed = self.failure.iter().map(|failure| &failure.path);
        let events = self.request.path.iter().chain(&self.reply.path).chain(failed).flat_map(|path| path.events());
        let tuples = events.flat_map(|event| [Some(event.packet.tuple), event.conntrack.map(|entry| entry.reply)]);
        tuples.flatten().chain([self.tuple])
    }

    pub fn packets(&self) -> u64 {
        self.request.counts.packets.saturating_add(self.reply.counts.packets)
    }

    pub fn bytes(&self) -> u64 {
        self.request.counts.bytes.saturating_add(self.reply.counts.bytes)
    }

    pub fn retransmissions(&self) -> u32 {
        self.request.counts.retransmissions.saturating_add(self.reply.counts.retransmissions)
    }

    fn fail(&mut self, kind: FailureKind, direction: Direction, path: Arc<Path>, answer: Option<Arc<Path>>) {
        let place = |path: &Path| (path.last().netns, path.last().device, path.last().point.clone());
        let is_known = self.active_failure().is_some_and(|known| {
            (known.kind, known.direction) == (kind, direction)
                && place(&known.path) == place(&path)
                && (answer.is_none() || known.answer.is_some())
                && path.steps.len() <= known.path.steps.len()
        });
        if !is_known {
            self.failure = Some(Failure { kind, direction, path, answer, is_over: false });
            self.revision += 1;
        }
    }

    fn lose(&mut self, direction: Direction, path: &Arc<Path>) {
        self.side_mut(direction).wait = None;
        let answer = self.active_failure().and_then(|known| known.answer.clone());
        let is_about_it = |answer: &Arc<Path>| {
            direction == Direction::Request && path.last().time.since(answer.first().time) < ANSWER_WINDOW
        };
        self.fail(FailureKind::Dropped, direction, path.clone(), answer.filter(is_about_it));
    }

    fn refuse(&mut self, answer: &Arc<Path>) {
        self.request.wait = None;
        let is_about_drop =
            |known: &&Failure| (known.kind, known.direction) == (FailureKind::Dropped, Direction::Request);
        match (self.active_failure().filter(is_about_drop), &self.request.path) {
            (Some(dropped), _) => {
                self.fail(FailureKind::Dropped, Direction::Request, dropped.path.clone(), Some(answer.clone()))
            }
            (None, Some(request)) => {
                self.fail(FailureKind::Refused, Direction::Request, request.clone(), Some(answer.clone()))
            }
            // Its request was sent before the trace began.
            (None, None) => {}
        }
    }

    /// Handles a packet that is not known to be lost: it may end a failure, or start a wait for a reply.
    fn pass(&mut self, direction: Direction, path: &Arc<Path>) {
        let (first, packet) = (path.first(), path.first().packet);
        if let Some(failure) = &mut self.failure
            && matches!(path.end, End::Unfollowed | End::Left | End::Arrived)
            && first.time > failure.path.first().time
        {
            let lost = failure.path.last().packet;
            failure.is_over |= match failure.kind {
                FailureKind::Dropped => {
                    direction == failure.direction
                        && (lost.payload == 0 || lost.segment().is_none() || packet.resends(&lost))
                }
                FailureKind::Refused => direction == Direction::Reply,
                FailureKind::Unanswered => false,
            };
        }
        let needs_reply = match packet.content {
            Content::Tcp(segment) => segment.syn || packet.payload > 0 && path.is_repeat(),
            Content::Udp => direction == Direction::Request && self.tuple.is_dns(),
            content => matches!(content, Content::EchoRequest { .. }),
        };
        if !needs_reply {
            return;
        }
        self.end_answered_waits();
        let seq = |path: &Path| path.first().packet.segment().map(|segment| segment.seq);
        match &mut self.side_mut(direction).wait {
            Some(wait) if seq(&wait.path) == seq(path) => {
                wait.sent += u32::from(wait.latest < first.time);
                wait.latest = wait.latest.max(first.time);
                if path.supersedes(&wait.path) {
                    wait.path = path.clone();
                }
            }
            other => *other = Some(Wait { since: first.time, latest: first.time, path: path.clone(), sent: 1 }),
        }
    }

    /// Whether the other side has shown that it got this packet, or at least that this side's packets reach it.
    fn is_answered(&self, direction: Direction, path: &Path) -> bool {
        let (own, other, sent) = (self.side(direction), self.side(direction.opposite()), path.first());
        let other_has_sent = other.last_packet >= Some(sent.time);
        match sent.packet.segment().zip(sent.packet.seq_end()) {
            // Replies can bypass the node. Then the client's next packet is the proof.
            Some((segment, _)) if segment.opens() => other_has_sent || own.counts.ack.is_some(),
            // A window probe can have one byte, which the answer does not acknowledge.
            Some(_) if sent.packet.payload == 1 && other_has_sent => true,
            Some((_, end)) => other.counts.ack.is_some_and(|ack| ack.wrapping_sub(end) as i32 >= 0),
            None => other_has_sent,
        }
    }

    fn end_answered_waits(&mut self) {
        for direction in [Direction::Request, Direction::Reply] {
            if self.side(direction).wait.as_ref().is_some_and(|wait| self.is_answered(direction, &wait.path)) {
                self.side_mut(direction).wait = None;
            }
        }
    }

    /// Ends the waits that have been answered, and fails those that have timed out. Returns when the next one times out.
    pub(super) fn review(&mut self, now: Time) -> Option<Time> {
        self.end_answered_waits();
        let has_recovered = |failure: &Failure| {
            let lost = &failure.path.last().packet;
            let is_data = lost.segment().is_some() && lost.payload > 0;
            (failure.kind == FailureKind::Unanswered || is_data)
                && !self.is_size_probe(lost)
                && self.is_answered(failure.direction, &failure.path)
        };
        if self.active_failure().is_some_and(has_recovered)
            && let Some(failure) = &mut self.failure
        {
            failure.is_over = true;
        }
        let mut next = self.following_due().filter(|&due| now < due).min();
        // A lost reply explains a repeated request, so it is looked at first.
        for direction in [Direction::Reply, Direction::Request] {
            let Some(wait) = &self.side(direction).wait else { continue };
            let timeout = if wait.path.end == End::InTransit { REPLY_TIMEOUT_IN_TRANSIT } else { REPLY_TIMEOUT };
            let needed = wait.path.first().packet.segment().map_or(1, |segment| match segment {
                _ if segment.opens() => 1,
                // The last ACK of a handshake is only counted, and a new connection on those ports clears the count.
                _ if segment.syn => 2,
                _ => STALL_REPEATS,
            });
            let is_new = self
                .active_failure()
                .is_none_or(|known| known.kind == FailureKind::Unanswered && known.direction == direction);
            let due = wait.since + timeout;
            if wait.sent < needed {
                continue;
            }
            if now < due {
                next = next.into_iter().chain([due]).min();
            } else if is_new {
                self.fail(FailureKind::of_silence(&wait.path), direction, wait.path.clone(), None);
            }
        }
        next
    }
}
