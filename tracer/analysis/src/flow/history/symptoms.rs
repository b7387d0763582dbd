//! What goes wrong on a flow that loses no packet: a long queue, a reset, a full window, a slow or silent server.

use std::{mem::discriminant, sync::Arc, time::Duration};

use podpath_model::{DnsCode, DnsMessage, QueueWait, Time};

use super::{Direction, Flow};
use crate::flow::Path;

/// An application feels a queue that holds a packet this long. Pacing and a healthy fq_codel stay well below it.
const LONG_QUEUE: Duration = Duration::from_millis(50);
/// A connection that is silent for this long is idle. Its counters are never that far behind.
pub const IDLE: Duration = Duration::from_secs(3);
/// Any bulk transfer fills the window for moments.
const LONG_ZERO_WINDOW: Duration = Duration::from_secs(3);
/// After this long, the kernel's counts of the packets before a reset have been read.
const COUNTS_ARE_READ: Duration = Duration::from_millis(1200);

#[derive(Clone, Debug)]
pub struct Symptom {
    pub kind: SymptomKind,
    /// When it last showed.
    pub time: Time,
    pub is_over: bool,
    /// The flow has had a milder one of the same kind.
    pub is_worsening: bool,
}

#[derive(Clone, Debug)]
pub enum SymptomKind {
    Queued(QueueWait),
    Reset(Reset),
    /// The sender of the packets in this direction has no room for data.
    ZeroWindow(Direction),
    /// The first request was acknowledged, and no data came back. The server may have answered earlier connections.
    NoResponse {
        has_answered_others: bool,
    },
    /// The server took this long over the first request, and as long on the connections before.
    SlowResponse(Duration),
    DnsError {
        query: Arc<DnsMessage>,
        code: DnsCode,
    },
}

/// A reset from the server's side of a connection that was open.
#[derive(Clone, Copy, Debug)]
pub struct Reset {
    pub time: Time,
    pub ttl: u8,
    /// That of the server's other packets.
    pub server_ttl: Option<u8>,
    /// The idle time that it ends, or that the packet which it answers has ended.
    pub pause: Option<Pause>,
}

impl Reset {
    /// Whether it came from another distance than the server. Two ways from one server can differ by a hop.
    pub fn is_foreign(&self) -> bool {
        self.server_ttl.is_some_and(|server| server.abs_diff(self.ttl) > 1)
    }
}

/// A time in which an open TCP connection carried nothing.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    pub start: Time,
    pub end: Time,
    pub ended_by: Direction,
    /// The connection was already idle when the trace began.
    pub began_earlier: bool,
}

impl Pause {
    pub fn duration(&self) -> Duration {
        self.end.since(self.start)
    }
}

impl SymptomKind {
    pub fn is_like(&self, other: &Self) -> bool {
        discriminant(self) == discriminant(other)
    }

    /// Whether the application still gets its data.
    pub(super) fn only_delays(&self) -> bool {
        matches!(self, Self::Queued(_) | Self::ZeroWindow(_) | Self::SlowResponse(_))
    }
}

impl Flow {
    /// A failure says more, so a flow that has had one shows no symptom.
    pub fn symptom(&self) -> Option<&Symptom> {
        self.symptom.as_deref().filter(|_| self.failure.is_none())
    }

    /// When its failure or symptom first and last showed.
    pub fn trouble_span(&self) -> Option<(Time, Time)> {
        match (&self.failure, &self.symptom) {
            (Some(failure), _) if failure.is_over => Some((failure.path.first().time, failure.path.last().time)),
            (Some(failure), _) => Some((failure.path.first().time, self.last_seen)),
            (None, symptom) => symptom.as_ref().map(|symptom| (symptom.time, symptom.time)),
        }
    }

    /// Whether it is stuck now, which needs no packet to show.
    pub fn is_stuck(&self) -> bool {
        match self.symptom().filter(|symptom| !symptom.is_over).map(|symptom| &symptom.kind) {
            Some(SymptomKind::ZeroWindow(_)) => true,
            Some(SymptomKind::NoResponse { .. }) => self.awaits_response(),
            _ => false,
        }
    }

    pub(in crate::flow) fn show(&mut self, kind: SymptomKind, time: Time) {
        // `why` has its own checks of what a server does.
        if self.failure.is_some() || self.landmarks.is_some() && !matches!(kind, SymptomKind::Queued(_)) {
            return;
        }
        let known = self.symptom.as_mut().filter(|known| !known.is_over);
        let is_worsening = match (known.as_ref().map(|known| &known.kind), &kind) {
            (Some(SymptomKind::Queued(old)), SymptomKind::Queued(new)) => new.duration() > old.duration() * 5 / 4,
            _ => false,
        };
        match known {
            Some(known) if known.kind.is_like(&kind) && !is_worsening => known.time = known.time.max(time),
            Some(known) if !known.kind.only_delays() && kind.only_delays() => {}
            _ => {
                self.symptom = Some(Box::new(Symptom { kind, time, is_over: false, is_worsening }));
                self.revision += 1;
            }
        }
    }

    pub(in crate::flow) fn end_symptom(&mut self, is_it: impl Fn(&Symptom) -> bool) {
        if let Some(symptom) = self.symptom.as_mut().filter(|symptom| is_it(symptom)) {
            symptom.is_over = true;
        }
    }

    pub(super) fn weigh_queue_wait(&mut self, wait: QueueWait) {
        if wait.duration() >= LONG_QUEUE {
            self.show(SymptomKind::Queued(wait), wait.dequeued);
        }
    }

    /// It must be called before the packet is counted.
    pub(super) fn note_pause(&mut self, direction: Direction, path: &Path) {
        let (time, packet) = (path.first().time, &path.first().packet);
        let is_retransmission = path.is_repeat() && packet.payload > 1 || self.is_waiting();
        if time.since(self.last_seen) >= IDLE && !is_retransmission && packet.segment().is_some_and(|tcp| !tcp.syn) {
            self.pause =
                Some(Pause { start: self.last_seen, end: time, ended_by: direction, began_earlier: false }.into());
        }
    }

    /// The idle time after which nothing has come from the other side.
    pub fn unanswered_pause(&self, direction: Direction) -> Option<Pause> {
        let last_answer = self.side(direction.opposite()).last_packet;
        self.pause.as_deref().copied().filter(|pause| pause.ended_by == direction && last_answer < Some(pause.end))
    }

    /// It must be called before the packet is counted.
    pub(super) fn note_server_packet(&mut self, path: &Path) {
        let (time, packet) = (path.first().time, &path.first().packet);
        let Some(segment) = packet.segment() else { return };
        if !segment.rst {
            self.server_ttl = Some(packet.ttl);
        } else if (self.accepted || self.first_seq.is_none()) && !self.is_reset_by_client && !self.reply.counts.closed {
            let pause = self.unanswered_pause(Direction::Request).or(self
                .pause
                .as_deref()
                .copied()
                .filter(|pause| pause.end == time));
            self.reset = Some(Box::new(Reset { time, ttl: packet.ttl, server_ttl: self.server_ttl, pause }));
        }
    }

    /// Whether time alone can give it a symptom.
    pub(in crate::flow) fn awaits_symptom(&self) -> bool {
        self.reset.is_some()
            || self.request.counts.zero_window_since.or(self.reply.counts.zero_window_since).is_some()
            || self.awaits_response()
    }

    /// Whether the server has acknowledged the first request of an open connection, and has sent no data.
    pub(in crate::flow) fn awaits_response(&self) -> bool {
        let (request, reply) = (&self.request.counts, &self.reply.counts);
        let is_acknowledged = |(first, ack): (u32, u32)| u64::from(ack.wrapping_sub(first)) >= request.data.sent;
        request.first_data.is_some()
            && reply.first_data.is_none()
            && !(request.closed || reply.closed)
            && self.first_seq.zip(reply.ack).is_some_and(is_acknowledged)
    }

    /// Returns when to look again. With `is_last`, all counts have been read.
    pub(in crate::flow) fn review_symptoms(&mut self, now: Time, is_last: bool) -> Option<Time> {
        if let Some(reset) = self.reset.take_if(|reset| is_last || reset.time + COUNTS_ARE_READ <= now)
            && self.is_broken_by(&reset)
        {
            self.show(SymptomKind::Reset(*reset), reset.time);
        }
        let mut next = self.reset.as_ref().map(|reset| reset.time + COUNTS_ARE_READ);
        for direction in [Direction::Request, Direction::Reply] {
            let is_open = !(self.request.counts.closed || self.reply.counts.closed);
            match self.side(direction).counts.zero_window_since.filter(|_| is_open) {
                Some(since) if now < since + LONG_ZERO_WINDOW => {
                    next = next.into_iter().chain([since + LONG_ZERO_WINDOW]).min();
                }
                Some(_) => self.show(SymptomKind::ZeroWindow(direction), self.last_seen.max(now)),
                None => self.end_symptom(|known| matches!(known.kind, SymptomKind::ZeroWindow(at) if at == direction)),
            }
        }
        next
    }

    /// Many servers end a connection with a reset once they are done with it, or once the client is.
    fn is_broken_by(&self, reset: &Reset) -> bool {
        let (request, reply) = (&self.request.counts, &self.reply.counts);
        let answers_client_after_pause = reset.pause.is_some_and(|pause| pause.ended_by == Direction::Request);
        let is_instead_of_response =
            self.first_seq.is_some() && request.first_data.is_some() && reply.first_data.is_none();
        !(request.finished || reply.finished)
            && (reset.is_foreign() || answers_client_after_pause || is_instead_of_response)
    }
}
