//! Keeps one node's state, flows and findings current as records come in.

use std::{collections::VecDeque, net::IpAddr, sync::Arc};

use foldhash::{HashMap, HashSet};
use podpath_model::{Demand, Filter, Header, NodeState, Record, SETTLE, Time};

use super::{Finding, case::Case, explain, snapshots::SnapshotRequests, why::ProbeRun};
use crate::{
    datapaths::{encryption, mesh},
    flow::{Flow, FlowId, Flows, Health, SymptomKind},
    recent_causes::RecentCauses,
    turnover::{self, Standing},
};

const MAX_UNEXPLAINED: usize = 64;

/// What a record has led to.
pub(super) enum Update {
    Changed(FlowId),
    Found(Option<FlowId>, Arc<Finding>),
    Departed(Box<Flow>, Option<Arc<Finding>>),
}

#[derive(Default)]
pub struct Analysis {
    pub state: NodeState,
    pub flows: Flows,
    pub filter: Filter,
    /// Set if the records come from `why` or `doctor`. Then only their answer is reported, and no other failure.
    pub probe_run: Option<ProbeRun>,
    pub(super) snapshots: SnapshotRequests,
    pub(super) updates: Vec<Update>,
    /// Each failure is explained once, from the state of its own time.
    findings: HashMap<FlowId, Explained>,
    /// Failures wait a moment, since a drop and the reset about it arrive as separate packets.
    due: VecDeque<(Time, FlowId, u32)>,
    /// Refused probes, which wait to see whether their pod is stopping.
    held: VecDeque<(Time, FlowId)>,
    recent_causes: RecentCauses,
    unexplained: Vec<IpAddr>,
    /// The healthy flows that have been reported. `None` unless they are wanted.
    announced: Option<HashSet<FlowId>>,
}

struct Explained {
    revision: u32,
    finding: Option<Arc<Finding>>,
}

impl Analysis {
    pub fn new(header: &Header) -> Self {
        let mut analysis = Self { filter: header.filter.clone(), ..Self::default() };
        analysis.state.clock = header.clock.clone();
        analysis
    }

    /// Reports a finding for each flow that is answered, too.
    pub fn announce_healthy_flows(&mut self) {
        self.announced.get_or_insert_default();
    }

    pub(super) fn apply(&mut self, record: &Record) {
        // Nearly all records are events, and those change no state.
        if record.is_event() {
            return self.flows.apply(record, &self.state);
        }
        self.state.apply(record);
        match record {
            Record::Probe(step) => {
                let mut probe_run = self.probe_run.take().unwrap_or_default();
                probe_run.take(step.clone(), self);
                self.probe_run = Some(probe_run);
            }
            Record::Tick(_) => {
                self.flows.apply(record, &self.state);
                self.take_changes();
                self.explain_due();
                self.release_held(self.state.now);
                self.forget_departed();
                self.review_probe_run();
            }
            _ => self.flows.apply(record, &self.state),
        }
    }

    fn review_probe_run(&mut self) {
        if let Some(mut probe_run) = self.probe_run.take() {
            probe_run.review(self);
            self.probe_run = Some(probe_run);
        }
    }

    /// Explains the failures that still wait, from whatever state there is.
    pub(super) fn finish(&mut self) {
        self.flows.finish(&self.state);
        self.take_changes();
        let mut waiting: Vec<_> = std::mem::take(&mut self.due).into_iter().map(|(_, id, _)| id).collect();
        waiting.retain(|&id| self.probe_run.is_none() && self.failure_of(id).is_none());
        waiting.sort_unstable();
        waiting.dedup();
        for id in waiting {
            if self.explain(id).is_some() {
                self.held.push_back((self.state.now, id));
            }
        }
        self.release_held(Time(u64::MAX));
    }

    /// Marks the flow's failure as expected or not. `why` has asked about its own connections, so theirs never is.
    fn weigh(&mut self, id: FlowId) -> Standing {
        let flow = self.flows.get(id).filter(|_| self.probe_run.is_none());
        let standing = flow.map_or(Standing::Real, |flow| turnover::standing(&self.state, flow));
        self.flows.set_expected(id, standing != Standing::Real);
        standing
    }

    fn release_held(&mut self, now: Time) {
        while let Some((_, id)) = self.held.pop_front_if(|(due, _)| *due <= now) {
            if self.weigh(id) != Standing::Expected {
                self.flows.set_expected(id, false);
                let found = self.failure_of(id).map(|finding| Update::Found(Some(id), finding.clone()));
                self.updates.extend([Update::Changed(id)].into_iter().chain(found));
            }
        }
    }

    /// Whether a failure has been seen whose finding is still to come.
    pub fn is_explaining(&self) -> bool {
        !self.due.is_empty()
    }

    /// What the node has been asked for since the last call.
    pub fn take_demands(&mut self) -> Vec<Demand> {
        let snapshots = self.snapshots.take_requests().into_iter().map(Demand::Snapshot);
        // Behind a redirect, a packet from the pod's own port would not belong to the connection.
        let is_direct =
            |echo: &Demand| !matches!(*echo, Demand::Echo { netns, .. } if mesh::has_proxy(&self.state, netns));
        let echoes = self.flows.echoes.drain(..).filter(is_direct);
        let following = std::mem::take(&mut self.flows.wants_following).then_some(Demand::Following);
        snapshots.chain(self.unexplained.drain(..).map(Demand::DeepProbes)).chain(following).chain(echoes).collect()
    }

    /// The finding about the flow's latest failure.
    pub(super) fn failure_of(&self, id: FlowId) -> Option<&Arc<Finding>> {
        self.findings.get(&id)?.finding.as_ref()
    }

    /// A finding for any flow, failing or not.
    pub(super) fn describe(&self, flow: &Flow) -> Arc<Finding> {
        self.failure_of(flow.id).cloned().unwrap_or_else(|| self.describe_afresh(flow).into())
    }

    fn describe_afresh(&self, flow: &Flow) -> Finding {
        match &flow.failure {
            Some(failure) => explain::failure(Case::new(&self.state, &self.flows, flow, failure)),
            None if flow.has_had_trouble() => {
                Finding { backends: self.flows.backend_counts(flow), ..explain::working_flow(&self.state, flow, false) }
            }
            None => explain::working_flow(&self.state, flow, false),
        }
    }

    /// Explains the flow's failure or symptom from the state as it is now.
    pub(super) fn explain(&mut self, id: FlowId) -> Option<Arc<Finding>> {
        let flow = self.flows.get(id).filter(|flow| flow.has_had_trouble())?;
        let finding = self.describe_afresh(flow);
        let finding = match &flow.failure {
            Some(failure) => self.recent_causes.complete(finding, &failure.path),
            None => finding.into(),
        };
        let explained = self.findings.entry(id).or_insert(Explained { revision: flow.revision, finding: None });
        self.updates.push(Update::Changed(id));
        Some(explained.finding.insert(finding).clone())
    }

    fn take_changes(&mut self) {
        for id in self.flows.take_changed() {
            self.updates.push(Update::Changed(id));
            let Some(flow) = self.flows.get(id) else { continue };
            // The kernel reports every dropped ciphertext, whatever the filter, and even before `why` has connected.
            if !flow.matches(&self.filter) || self.state.follows_all() && self.probe_run.is_none() {
                // That drop may explain a flow here or on another node.
                if let Some(failure) = flow.active_failure().filter(|_| encryption::is_outer_flow(&self.state, flow)) {
                    self.snapshots.are_ready(&self.state, &failure.path, self.state.now);
                }
                continue;
            }
            // Another node's `why` will want to know whether the server's pod has a sidecar.
            if (flow.landmarks.is_some() || !self.filter.hosts.is_empty())
                && let Some(server) = self.state.pod_at(flow.destination().address).and_then(|pod| pod.netns)
            {
                self.snapshots.has_any(&self.state, server);
            }
            if flow.has_had_trouble() {
                let explained = self.findings.entry(id).or_insert(Explained { revision: 0, finding: None });
                if std::mem::replace(&mut explained.revision, flow.revision) != flow.revision {
                    self.due.push_back((self.state.now + SETTLE, id, flow.revision));
                    self.weigh(id);
                }
            } else if let Some(announced) = &mut self.announced
                && matches!(flow.health(), Health::Answered | Health::Closed)
                && flow.request.path.is_some()
                && flow.reply.path.is_some()
                && announced.insert(id)
            {
                self.updates.push(Update::Found(Some(id), explain::working_flow(&self.state, flow, false).into()));
            }
        }
    }

    pub(super) fn explain_due(&mut self) {
        let mut unready = Vec::new();
        while let Some((due, id, revision)) = self.due.pop_front_if(|(time, ..)| *time <= self.state.now) {
            let Some(flow) = self.flows.get(id) else { continue };
            // A flow whose failure keeps changing still gets a first finding.
            if flow.revision != revision && self.failure_of(id).is_some() {
                continue;
            }
            let sender =
                flow.failure.as_ref().map_or(flow.tuple, |failure| failure.path.last().packet.tuple).src.address;
            let is_ready = match (&flow.failure, flow.symptom().map(|symptom| &symptom.kind)) {
                (Some(failure), _) => self.snapshots.are_ready(&self.state, &failure.path, due),
                (_, Some(SymptomKind::Queued(wait))) => self.snapshots.have_qdisc(&self.state, wait, due),
                _ => true,
            };
            if !is_ready {
                unready.push((due, id, revision));
            } else if let Some(finding) =
                self.explain(id).filter(|_| self.probe_run.is_none() && !self.state.follows_all())
            {
                match self.weigh(id) {
                    Standing::Expected => {}
                    Standing::ExpectedIfStopping => self.held.push_back((self.state.now + turnover::STOPPING, id)),
                    Standing::Real => {
                        if finding.cause.wants_deep_probes && self.unexplained.len() < MAX_UNEXPLAINED {
                            self.unexplained.push(sender);
                        }
                        self.updates.push(Update::Found(Some(id), finding));
                    }
                }
            }
        }
        unready.into_iter().rev().for_each(|waiting| self.due.push_front(waiting));
    }

    fn forget_departed(&mut self) {
        for flow in self.flows.take_departed() {
            let finding = self.findings.remove(&flow.id).and_then(|explained| explained.finding);
            self.announced.iter_mut().for_each(|announced| _ = announced.remove(&flow.id));
            self.updates.push(Update::Departed(flow, finding));
        }
    }
}

#[cfg(test)]
mod tests;
