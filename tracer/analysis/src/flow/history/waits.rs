//! The packets that wait for a reply, and when their silence becomes a failure.

use std::{sync::Arc, time::Duration};

use podpath_model::{Content, Time};

use super::{Direction, Failure, FailureKind, Flow};
use crate::flow::{End, Path};

/// A packet that needs a reply has failed if none comes for this long.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// The kernel gives up on a neighbour after just over three seconds, and its drop says more than silence.
pub const REPLY_TIMEOUT_IN_TRANSIT: Duration = Duration::from_secs(5);
/// Most answers have come by then, and a SYN has yet to be sent again.
const FOLLOW_AFTER: Duration = Duration::from_millis(300);
/// Data is often sent twice for no reason. An established connection has stalled only after this many repeats.
const STALL_REPEATS: u32 = 3;

/// A packet that is waiting for a reply.
#[derive(Clone, Debug)]
pub struct Wait {
    pub since: Time,
    /// When it was last sent.
    pub latest: Time,
    pub path: Arc<Path>,
    pub sent: u32,
}

impl Wait {
    pub(super) fn of(path: &Arc<Path>) -> Self {
        Self { since: path.first().time, latest: path.first().time, path: path.clone(), sent: 1 }
    }

    /// Takes the same packet sent again, or seen further on.
    pub(super) fn repeat(&mut self, path: &Arc<Path>) {
        self.sent += u32::from(self.latest < path.first().time);
        self.latest = self.latest.max(path.first().time);
        if path.supersedes(&self.path) {
            self.path = path.clone();
        }
    }
}

impl Flow {
    /// When each packet that waits, and whose end was not seen, becomes worth following.
    fn following_due(&self) -> impl Iterator<Item = Time> {
        let waits = self.request.wait.iter().chain(&self.reply.wait);
        waits.filter(|wait| wait.path.has_unseen_end()).map(|wait| wait.since + FOLLOW_AFTER)
    }

    pub(in crate::flow) fn wants_following(&self, now: Time) -> bool {
        self.following_due().any(|due| due <= now)
    }

    /// Handles a packet that is not known to be lost: it may end a failure, or start a wait for a reply.
    pub(super) fn pass(&mut self, direction: Direction, path: &Arc<Path>) {
        let (first, packet) = (path.first(), &path.first().packet);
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
        if let Some(query) = self.query_in(direction, path) {
            return self.ask(path, query);
        }
        self.end_answered_waits();
        let seq = |path: &Path| path.first().packet.segment().map(|segment| segment.seq);
        match &mut self.side_mut(direction).wait {
            Some(wait) if seq(&wait.path) == seq(path) => wait.repeat(path),
            other => *other = Some(Wait::of(path)),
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
            None => match self.query_in(direction, path).zip(self.queries.as_ref()) {
                Some((query, queries)) => !queries.is_open(query.id),
                None => other_has_sent,
            },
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
    pub(in crate::flow) fn review(&mut self, now: Time) -> Option<Time> {
        let next_query = self.review_queries(now);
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
        let mut next = self.following_due().filter(|&due| now < due).chain(next_query).min();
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
