//! Makes findings of the pairs of hosts that lose packets, with both their nodes' tallies where there are two.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use podpath_model::Time;

use super::{Cluster, FlowRef};
use crate::{
    Finding, Outcome,
    causes::packet_loss,
    explain,
    flow::{Direction, Flow, Pair},
};

/// A pair is weighed this long after a retransmission. By then the kernel's counts of its other packets have been read
/// on both nodes.
const INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct LossMeter {
    last_weighed: Time,
    /// One flow of each pair that is to be weighed next.
    due: Vec<FlowRef>,
    /// The latest finding about each lossy pair, with the flow that stands for it.
    findings: BTreeMap<(usize, Pair), (FlowRef, Arc<Finding>)>,
}

impl LossMeter {
    pub fn finding_of(&self, flow_ref: FlowRef, flow: &Flow) -> Option<&Arc<Finding>> {
        let (example, finding) = self.findings.get(&(flow_ref.node, flow.pair()))?;
        (*example == flow_ref).then_some(finding)
    }

    pub fn forget(&mut self, flow_ref: FlowRef, flow: &Flow) -> Option<Arc<Finding>> {
        self.finding_of(flow_ref, flow)?;
        self.findings.remove(&(flow_ref.node, flow.pair())).map(|(_, finding)| finding)
    }
}

impl Cluster {
    pub(super) fn weigh_loss(&mut self, is_last: bool) {
        if !is_last && self.now.since(self.loss.last_weighed) < INTERVAL {
            return;
        }
        self.loss.last_weighed = self.now;
        let mut troubled = Vec::new();
        for (node, member) in self.members.iter_mut().enumerate() {
            troubled.extend(member.analysis.flows.traffic.take_troubled().into_iter().map(|id| FlowRef { node, id }));
        }
        // `why` judges its own connections.
        if self.members.iter().any(|member| member.analysis.probe_run.is_some() || member.analysis.state.follows_all())
        {
            return;
        }
        let mut due = std::mem::replace(&mut self.loss.due, troubled);
        if is_last {
            due.append(&mut self.loss.due);
        }
        let mut examples = BTreeMap::new();
        for flow_ref in due {
            examples.extend(self.chain(flow_ref).first().map(|&(first, flow)| ((first.node, flow.pair()), first)));
        }
        let mut patterns = BTreeMap::new();
        for (pair, example) in examples {
            let found = [Direction::Request, Direction::Reply].map(|direction| self.loss_finding(example, direction));
            for (mut finding, sender) in found.into_iter().flatten() {
                let pattern_of =
                    |node| patterns.entry(node).or_insert_with(|| self.loss_pattern(node).map(Arc::new)).clone();
                finding.loss_pattern = sender.and_then(pattern_of);
                let finding = Arc::new(finding);
                let earlier = self.loss.findings.insert(pair, (example, finding.clone()));
                self.touch([example].into_iter().chain(earlier.map(|(flow_ref, _)| flow_ref)));
                self.has_found_failure = true;
                self.news.push(finding);
            }
        }
    }

    /// With the sender's node, if that is traced.
    fn loss_finding(&self, example: FlowRef, direction: Direction) -> Option<(Finding, Option<usize>)> {
        let chain = self.chain(example);
        let (&client, &server) = chain.first().zip(chain.last())?;
        let state_of = |flow_ref: FlowRef| &self.members[flow_ref.node].analysis.state;
        let (from, to) = (client.1.tuple.src.address, server.1.destination().address);
        let mut ends = [(client, from), (server, to)];
        if direction == Direction::Reply {
            ends.reverse();
        }
        let [at_sender, at_receiver] = ends.map(|((flow_ref, flow), address)| {
            let analysis = &self.members[flow_ref.node].analysis;
            analysis.state.hosts(address).then(|| analysis.flows.traffic.tally(flow.pair(), direction))
        });
        // Within one node, each drop is seen and explained.
        let is_local = chain.len() == 1 && at_sender.is_some() && at_receiver.is_some();
        let loss = packet_loss::measure(direction, at_sender, at_receiver)
            .filter(|_| !is_local && self.is_listed(client.0, client.1))?;
        let nodes = chain.iter().map(|&(flow_ref, _)| state_of(flow_ref).name.clone()).collect();
        let mut finding = explain::working_flow(state_of(client.0), client.1, false);
        finding.replace_cause(&packet_loss::CAUSE, packet_loss::diagnose(loss, (ends[0].1, ends[1].1), nodes));
        finding.outcome = Outcome::Loss(loss);
        Some((finding, at_sender.map(|_| ends[0].0.0.node)))
    }
}
