//! How long a flow's first request and its answer spent in this node.

use std::time::Duration;

use podpath_model::{QueueWait, Time};

use super::{Direction, Flow};
use crate::flow::{End, Path};

/// One packet's way through the node.
#[derive(Clone, Copy, Debug)]
pub struct Crossing {
    pub start: Time,
    pub end: Time,
    /// The part of that time which it spent in qdiscs, in microseconds.
    queued: u32,
    pub has_arrived: bool,
}

impl Crossing {
    pub fn duration(&self) -> Duration {
        self.end.since(self.start)
    }

    pub fn queued(&self) -> Duration {
        Duration::from_micros(self.queued.into())
    }
}

impl Flow {
    /// Starts to time this packet if `is_first`, or else notes how much further the timed packet has got.
    pub(super) fn time_crossing(&mut self, direction: Direction, path: &Path, is_first: bool) {
        let (start, end, has_arrived) = (path.first().time, path.last().time, path.end == End::Arrived);
        match &mut self.side_mut(direction).crossing {
            Some(known) if known.start == start => *known = Crossing { end: known.end.max(end), has_arrived, ..*known },
            unknown @ None if is_first => *unknown = Some(Crossing { start, end, queued: 0, has_arrived }),
            _ => {}
        }
    }

    /// Whether the packet that waited is the one that is timed.
    pub(in crate::flow) fn times(&self, direction: Direction, wait: &QueueWait) -> bool {
        self.side(direction).crossing.is_some_and(|timed| (timed.start..=timed.end).contains(&wait.enqueued))
    }

    pub(in crate::flow) fn add_queue_wait(&mut self, direction: Direction, wait: QueueWait) {
        if self.times(direction, &wait)
            && let Some(timed) = &mut self.side_mut(direction).crossing
        {
            timed.queued = timed.queued.saturating_add(wait.duration().as_micros().try_into().unwrap_or(u32::MAX));
            timed.end = timed.end.max(wait.dequeued);
        }
        self.weigh_queue_wait(wait);
    }

    /// The first request and its answer. `None` if that request was sent twice, since either copy may have been answered.
    pub fn first_exchange(&self) -> Option<[Crossing; 2]> {
        Some([self.request.crossing?, self.reply.crossing?])
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.first_exchange().map(|[request, reply]| reply.end.since(request.start))
    }

    /// From the client's first data to the server's. `None` if the server spoke first.
    pub fn first_byte(&self) -> Option<Duration> {
        // The packets with which `why` tests a size count as data.
        self.first_seq.filter(|_| self.landmarks.is_none())?;
        let (asked, answered) = self.request.counts.first_data.zip(self.reply.counts.first_data)?;
        (asked <= answered).then(|| answered.since(asked))
    }

    /// The part of [`Self::first_byte`] that the way there and back does not account for.
    pub fn think_time(&self) -> Option<Duration> {
        /// A larger request takes more than one round trip to send.
        const INITIAL_WINDOW: u64 = 14_000;
        let [request, reply] = self.first_exchange()?;
        let is_plain = self.retransmissions() == 0 && self.request.counts.data.sent <= INITIAL_WINDOW;
        self.first_byte().filter(|_| is_plain).map(|time| time.saturating_sub(reply.start.since(request.start)))
    }
}
