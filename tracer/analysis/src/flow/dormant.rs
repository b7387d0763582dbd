//! The TCP connections that were open when their flows expired. A NAT's idle timeout is longer than a flow is kept.

use std::time::Duration;

use foldhash::HashMap;
use podpath_model::{NodeState, Protocol, Time};

use super::{Direction, Flow, Path, Pause};

const KEEP: Duration = Duration::from_secs(4 * 3600);
const MAX_CONNECTIONS: usize = 100_000;
/// A connection that first shows this long after the trace began has been idle.
const LONG_UNSEEN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Dormant {
    /// The last packet's time and the server's TTL, by the flow table's first key.
    connections: HashMap<u64, (Time, Option<u8>)>,
    has_forgotten: bool,
}

impl Dormant {
    pub fn keep(&mut self, flow: &Flow) {
        let is_open = !(flow.request.counts.closed || flow.reply.counts.closed) && flow.reply.last_packet.is_some();
        let Some(&key) = flow.keys.first().filter(|_| flow.tuple.protocol == Protocol::Tcp && is_open) else { return };
        if self.connections.len() < MAX_CONNECTIONS {
            self.connections.insert(key, (flow.last_seen, flow.server_ttl));
        } else {
            self.has_forgotten = true;
        }
    }

    /// Tells a new flow how long its connection has been idle, if the flow starts in mid-connection.
    pub fn wake(
        &mut self,
        flow: &mut Flow,
        mut keys: impl Iterator<Item = u64>,
        first: (Direction, &Path),
        state: &NodeState,
    ) {
        let (ended_by, event) = (first.0, first.1.first());
        if event.packet.segment().is_none_or(|segment| segment.syn) {
            return;
        }
        let pause = |start, began_earlier| Box::new(Pause { start, end: event.time, ended_by, began_earlier });
        if let Some((last_seen, server_ttl)) = keys.find_map(|key| self.connections.remove(&key)) {
            (flow.pause, flow.server_ttl) = (Some(pause(last_seen, false)), server_ttl);
        } else if let Some(since) = state.selected_since(event.packet.tuple)
            && event.time.since(since) >= LONG_UNSEEN
            && !self.has_forgotten
            && event.packet.payload > 0
            && state.blind_spot([event.packet.tuple], since, &[]).is_none()
        {
            flow.pause = Some(pause(since, true));
        }
    }

    pub fn forget_old(&mut self, now: Time) {
        let count = self.connections.len();
        self.connections.retain(|_, (last_seen, _)| now.since(*last_seen) < KEEP);
        self.has_forgotten |= self.connections.len() < count;
    }
}
