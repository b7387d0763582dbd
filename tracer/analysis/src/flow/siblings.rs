//! What other flows say about a flow that got no answer.

use std::{net::IpAddr, time::Duration};

use foldhash::HashMap;
use podpath_model::{Endpoint, Protocol, Time};

use super::{DropKind, End, Flow, FlowId};

/// Beyond this many entries, a flow is judged by itself.
const MAX_ENTRIES: usize = 20_000;

#[derive(Clone, Copy)]
struct Successes {
    count: u32,
    /// When the latest of them began.
    latest: Time,
}

#[derive(Default)]
pub struct Siblings {
    /// By the client's address and the server's port, after any DNAT.
    successes: HashMap<(Protocol, IpAddr, Endpoint), Successes>,
    uncommitted: Vec<((Protocol, IpAddr, Endpoint), Successes)>,
    /// When the latest connection began whose SYN has had to be sent again.
    stalled_openings: HashMap<(Protocol, IpAddr, Endpoint), Time>,
    /// The flows that were dropped for coming in with one of the receiver's own addresses, by that source.
    returned: HashMap<(Protocol, Endpoint), (FlowId, Time)>,
}

impl Siblings {
    pub(super) fn note(&mut self, flow: &mut Flow) {
        let is_stalled =
            flow.reply.last_packet.is_none() && flow.request.wait.as_ref().is_some_and(|wait| wait.sent > 1);
        if is_stalled && flow.first_seq.is_some() && self.stalled_openings.len() < MAX_ENTRIES {
            self.stalled_openings.insert(ends(flow), flow.first_seen);
        }
        if let Some(failure) = flow.active_failure() {
            let last = failure.path.last();
            let may_be_own = matches!(DropKind::at(last), Some(DropKind::LocalSource | DropKind::InputRouting));
            if may_be_own && self.returned.len() < MAX_ENTRIES {
                self.returned.insert((flow.tuple.protocol, last.packet.tuple.src), (flow.id, flow.last_seen));
            }
        } else if !flow.has_succeeded && (flow.summed.is_some() || has_crossed_both_ways(flow)) {
            flow.has_succeeded = true;
            let count = flow.connections().try_into().unwrap_or(u32::MAX);
            self.uncommitted.push((ends(flow), Successes { count, latest: flow.first_seen }));
        }
    }

    /// Adds what has been noted. In a pass of its own, the CPU can wait for several of these cold entries at once.
    pub(super) fn commit(&mut self) {
        for (ends, new) in self.uncommitted.drain(..) {
            if let Some(known) = self.successes.get_mut(&ends) {
                *known =
                    Successes { count: known.count.saturating_add(new.count), latest: known.latest.max(new.latest) };
            } else if self.successes.len() < MAX_ENTRIES {
                self.successes.insert(ends, new);
            }
        }
    }

    /// How many connections between the same two ends have worked. `None` unless one of them began after `time`, since
    /// the port may have been blocked only then.
    pub fn successes_since(&self, flow: &Flow, time: Time) -> Option<u32> {
        self.successes.get(&ends(flow)).filter(|known| known.latest > time).map(|known| known.count)
    }

    /// Whether a new connection between the same two ends has stalled since that time.
    pub fn has_stalled_since(&self, flow: &Flow, time: Time) -> bool {
        self.stalled_openings.get(&ends(flow)).is_some_and(|&opened| opened > time)
    }

    /// The flow that came in from this source, and may have been dropped because that is the node's own address.
    pub fn returned_from(&self, protocol: Protocol, source: Endpoint) -> Option<FlowId> {
        self.returned.get(&(protocol, source)).map(|&(id, _)| id)
    }

    pub(super) fn forget_idle(&mut self, now: Time, after: Duration) {
        self.successes.retain(|_, known| now.since(known.latest) < after);
        self.stalled_openings.retain(|_, opened| now.since(*opened) < after);
        self.returned.retain(|_, (_, time)| now.since(*time) < after);
    }
}

fn ends(flow: &Flow) -> (Protocol, IpAddr, Endpoint) {
    (flow.tuple.protocol, flow.tuple.src.address, flow.destination())
}

/// A reply that has only left the server's node proves nothing until the client acknowledges it.
fn has_crossed_both_ways(flow: &Flow) -> bool {
    let Some(reply) = flow.reply.path.as_ref().filter(|_| flow.handshake.is_some()) else { return false };
    reply.end == End::Arrived || flow.request.counts.ack.is_some()
}
