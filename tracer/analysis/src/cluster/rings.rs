//! Tells a recorder's rings which flows are failing, so that healthy traffic does not push them out.

use foldhash::HashMap;
use podpath_model::{SETTLE, Time, Tuple};
use podpath_recording::{FlowHealth, FlowStatus, Recorder};

use super::{Cluster, FlowRef};
use crate::flow::Flow;

/// The flows of failed connections, by node and by each tuple that their packets had. A flow table finds only the latest
/// flow with a tuple, and a busy client soon uses its ports again.
type FailedFlows<'a> = HashMap<(usize, Tuple), Vec<&'a Flow>>;

impl Cluster {
    /// Call it whenever the same records have been given to the recorder and to this analysis.
    pub fn trim_rings(&self, recorder: &mut Recorder) {
        if recorder.needs_trimming() {
            let failed = self.failed_flows();
            recorder.trim(|node, tuple, time| self.status_at(node, tuple, time, &failed));
        }
    }

    fn failed_flows(&self) -> FailedFlows<'_> {
        let mut by_tuple = FailedFlows::default();
        for (node, member) in self.members.iter().enumerate() {
            for (flow_ref, flow) in member.analysis.flows.failed().flat_map(|id| self.chain(FlowRef { node, id })) {
                let paths = flow.request.path.iter().chain(&flow.reply.path);
                let mut tuples = vec![flow.tuple];
                tuples.extend(paths.flat_map(|path| path.events()).map(|event| event.packet.tuple));
                tuples.dedup();
                tuples.into_iter().for_each(|tuple| by_tuple.entry((flow_ref.node, tuple)).or_default().push(flow));
            }
        }
        by_tuple
    }

    fn status_at(&self, node: usize, tuple: Tuple, time: Time, failed: &FailedFlows) -> Option<FlowStatus> {
        let flows = &self.members[node].analysis.flows;
        // A flow begins with the first packet whose path is complete, which need not be the very first.
        let had_begun = |flow: &Flow| flow.first_seen <= time + SETTLE;
        let latest = flows.find(tuple).and_then(|(id, _)| flows.get(id));
        if let Some(flow) = latest.filter(|flow| had_begun(flow)) {
            return Some(status(flow, self.health_of_connection(FlowRef { node, id: flow.id }, flow)));
        }
        let earlier = [tuple, tuple.reversed()].into_iter().filter_map(|tuple| failed.get(&(node, tuple))).flatten();
        let flow = earlier.copied().find(|flow| had_begun(flow) && time <= flow.last_seen + SETTLE)?;
        Some(status(flow, FlowHealth::Failed))
    }

    /// The worst on any node. Without the far node's part, a packet that arrived there would seem lost on the way.
    fn health_of_connection(&self, flow_ref: FlowRef, flow: &Flow) -> FlowHealth {
        if self.members.len() == 1 {
            return health(flow);
        }
        self.chain(flow_ref).into_iter().map(|(_, flow)| health(flow)).min().unwrap_or(FlowHealth::Healthy)
    }
}

fn health(flow: &Flow) -> FlowHealth {
    if flow.has_had_trouble() {
        FlowHealth::Failed
    } else if flow.request.wait.is_some() || flow.reply.wait.is_some() {
        FlowHealth::Waiting
    } else {
        FlowHealth::Healthy
    }
}

fn status(flow: &Flow, health: FlowHealth) -> FlowStatus {
    FlowStatus {
        id: flow.id.number(),
        tuple: flow.tuple,
        destination: flow.destination(),
        first_seen: flow.first_seen,
        health,
    }
}

#[cfg(test)]
mod tests;
