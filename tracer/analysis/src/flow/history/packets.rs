//! What a packet's path tells about its flow.

use std::{sync::Arc, time::Duration};

use podpath_model::{Content, Demand, DnsMessage, NEARLY_ALWAYS_FITS, NodeState, PacketEvent, Point};

use super::{Direction, Failure, FailureKind, Flow};
use crate::flow::{DropKind, End, Path, drops};

/// A drop and the reset or ICMP error about it are one event if they are this close.
const ANSWER_WINDOW: Duration = Duration::from_secs(1);

impl Flow {
    /// Only `why` knows whether such a packet got its answer, or what that means for the connection. Returns how to
    /// echo it, if it has reached its server.
    pub(in crate::flow) fn record_size_probe(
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

    pub(in crate::flow) fn record(&mut self, direction: Direction, path: &Arc<Path>, state: &NodeState) {
        let packet = &path.first().packet;
        self.is_podpaths |= path.first().is_podpaths;
        self.note_pause(direction, path);
        if direction == Direction::Reply {
            self.note_server_packet(path);
        }
        if !matches!(packet.content, Content::IcmpError(_)) {
            path.events().for_each(|event| self.count(direction, event.counts.as_ref(), event.time));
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
        let is_handshake = packet.segment().is_none_or(|segment| segment.syn);
        let mut is_timed = !is_reply && is_handshake && self.reply.last_packet.is_none();
        if let Some(wait) = self.request.wait.as_ref().filter(|_| is_first_answer && is_handshake) {
            self.handshake = Some(path.first().time.since(wait.since));
            let id = |path: &Path| path.dns().map(|message| message.id);
            is_timed = wait.sent == 1 && id(&wait.path) == id(path);
        }
        self.time_crossing(direction, path, is_timed);
        if let Some(segment) = packet.segment().filter(|_| path.last().packet.wire_length() > NEARLY_ALWAYS_FITS) {
            self.side_mut(direction).first_large_seq.get_or_insert(segment.seq);
        }
        if let Some(&DnsMessage { id, code: Some(code), .. }) = path.dns().map(Arc::as_ref).filter(|_| is_reply) {
            self.answer(path, id, code);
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

    pub(super) fn query_in<'a>(&self, direction: Direction, path: &'a Path) -> Option<&'a Arc<DnsMessage>> {
        path.dns().filter(|message| direction == Direction::Request && message.code.is_none() && self.tuple.is_dns())
    }

    fn note_backend(&mut self, direction: Direction, path: &Path) {
        let seen = if direction == Direction::Request { path.last().packet.tuple.dst } else { path.first_tuple().src };
        let tracked = path.events().filter_map(|event| event.conntrack).map(|entry| entry.reply.src);
        self.backend = [seen].into_iter().chain(tracked).find(|&endpoint| endpoint != self.tuple.dst).or(self.backend);
    }

    pub(super) fn fail(&mut self, kind: FailureKind, direction: Direction, path: Arc<Path>, answer: Option<Arc<Path>>) {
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
        if let Some(query) = self.query_in(direction, path) {
            self.lose_query(path, query);
        }
        let answer = self.active_failure().and_then(|known| known.answer.clone());
        let is_about_it = |answer: &Arc<Path>| {
            direction == Direction::Request && path.last().time.since(answer.first().time) < ANSWER_WINDOW
        };
        self.fail(FailureKind::Dropped, direction, path.clone(), answer.filter(is_about_it));
    }

    fn refuse(&mut self, answer: &Arc<Path>) {
        self.request.wait = None;
        self.abandon_queries();
        let is_about_drop =
            |known: &&Failure| (known.kind, known.direction) == (FailureKind::Dropped, Direction::Request);
        // A SYN that waits for its neighbour has no confirmed entry, so its repeat can go to another backend.
        let entries = answer.conntrack().zip(self.request.path.as_ref().and_then(|request| request.conntrack()));
        let is_about_earlier_syn =
            entries.is_some_and(|(one, other)| one.original == other.original && one.reply.src != other.reply.src);
        let failure = self.failure.as_ref().filter(|known| !known.is_over || is_about_earlier_syn);
        match (failure.filter(is_about_drop), &self.request.path) {
            (Some(dropped), _) => {
                self.fail(FailureKind::Dropped, Direction::Request, dropped.path.clone(), Some(answer.clone()))
            }
            (None, Some(_)) if is_about_earlier_syn => {}
            (None, Some(request)) => {
                self.fail(FailureKind::Refused, Direction::Request, request.clone(), Some(answer.clone()))
            }
            // Its request was sent before the trace began.
            (None, None) => {}
        }
    }
}
