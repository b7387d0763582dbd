//! Tells a recorder which connections have ended cleanly, and counts each once where several nodes have summed it.

use podpath_model::{ConnectionSum, Endpoint, Time, Tuple};
use podpath_recording::{Connection, Progress, Recorder};

use super::{Cluster, FlowRef};
use crate::flow::{Flow, Health};

impl Cluster {
    /// Call it whenever the same records have been given to the recorder and to this analysis.
    pub fn sum_connections(&self, recorder: &mut Recorder, is_last: bool) {
        recorder.sum(|node, tuple, time| self.connection_at(node, tuple, time), is_last);
    }

    fn connection_at(&self, node: usize, tuple: Tuple, time: Time) -> Option<Connection> {
        let flow = self.members[node].analysis.flows.find_at(tuple, time)?;
        let is_troubled = |flow: &Flow| flow.has_had_trouble() || flow.retransmissions() > 0 || flow.is_slow();
        let is_troubled_elsewhere = self.members.len() > 1
            && self.chain(FlowRef { node, id: flow.id }).into_iter().any(|(_, flow)| is_troubled(flow));
        let progress = if is_troubled(flow) || is_troubled_elsewhere {
            Progress::Troubled
        } else if flow.has_opened_and_closed() {
            Progress::ClosedCleanly
        } else {
            Progress::Open
        };
        let sum = ConnectionSum {
            time: flow.first_seen,
            tuple: Tuple { src: Endpoint { port: 0, ..flow.tuple.src }, ..flow.tuple },
            backend: flow.backend,
            connections: 1,
            request: flow.request.counts,
            reply: flow.reply.counts,
        };
        Some(Connection { id: flow.id.number(), last_seen: flow.last_seen, progress, sum })
    }

    /// Each node sums different connections, and a sum is linked to no flow. So the client's node counts them all.
    pub(super) fn is_counted_by_client(&self, node: usize, flow: &Flow) -> bool {
        let others = self.members.iter().enumerate().filter(|&(other, _)| other != node);
        others.map(|(_, member)| &member.analysis.state).any(|state| {
            let may_be_summed =
                flow.summed.is_some() || state.gaps.last_summed.is_some() && flow.health() == Health::Closed;
            may_be_summed && state.hosts(flow.tuple.src.address)
        })
    }
}

#[cfg(test)]
mod tests;
