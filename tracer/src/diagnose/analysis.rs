//! Keeps the state, the flows and their findings current as records come in.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;

use super::{Finding, case::Case, causes, inspections::Inspections};
use crate::{
    flow::{Filter, Flow, FlowId, Flows, Health, SETTLE},
    trace::{NetnsId, NodeState, Record, Time},
};

#[derive(Default)]
pub struct Analysis {
    pub state: NodeState,
    pub(super) flows: Flows,
    pub(super) inspections: Inspections,
    filter: Filter,
    /// Each failure is explained once, from the state of its own time.
    findings: HashMap<FlowId, Explained>,
    /// Failures wait a moment, since a drop and the reset about it arrive as separate packets.
    due: VecDeque<(Time, FlowId, u32)>,
    news: Vec<Arc<Finding>>,
    /// The healthy flows that have been announced, if they are to be.
    announced: Option<foldhash::HashSet<FlowId>>,
}

struct Explained {
    revision: u32,
    finding: Option<Arc<Finding>>,
}

impl Analysis {
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// Makes each flow that is answered news too.
    pub fn announce_healthy_flows(&mut self) {
        self.announced.get_or_insert_default();
    }

    pub fn apply(&mut self, record: Record) {
        let is_tick = matches!(record, Record::Tick(_));
        self.state.apply(&record);
        self.flows.apply(record, &self.state);
        if is_tick {
            self.take_changes();
            self.explain_due();
            self.forget_expired();
        }
    }

    /// The flows that the filter admits.
    pub fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.flows.iter().filter(|flow| self.filter.admits(flow))
    }

    /// The namespaces whose inspection a finding waits for.
    pub fn take_requests(&mut self) -> Vec<NetnsId> {
        self.inspections.take_requests()
    }

    /// The findings made since the last call.
    pub fn take_news(&mut self) -> Vec<Arc<Finding>> {
        std::mem::take(&mut self.news)
    }

    /// The finding about the flow's latest failure.
    pub fn failure_of(&self, id: FlowId) -> Option<&Arc<Finding>> {
        self.findings.get(&id)?.finding.as_ref()
    }

    /// A finding for any flow, failing or not.
    pub fn describe(&self, flow: &Flow) -> Arc<Finding> {
        self.failure_of(flow.id)
            .cloned()
            .unwrap_or_else(|| Arc::new(causes::healthy::finding(&self.state, flow, false)))
    }

    fn take_changes(&mut self) {
        for id in self.flows.take_changed() {
            let Some(flow) = self.flows.get(id).filter(|flow| self.filter.admits(flow)) else { continue };
            if flow.failure.is_some() {
                let explained = self.findings.entry(id).or_insert(Explained { revision: 0, finding: None });
                if std::mem::replace(&mut explained.revision, flow.revision) != flow.revision {
                    self.due.push_back((self.state.now + SETTLE, id, flow.revision));
                }
            } else if let Some(announced) = &mut self.announced
                && matches!(flow.health(), Health::Answered | Health::Closed)
                && flow.request.path.is_some()
                && flow.reply.path.is_some()
                && announced.insert(id)
            {
                self.news.push(Arc::new(causes::healthy::finding(&self.state, flow, false)));
            }
        }
    }

    fn explain_due(&mut self) {
        for _ in 0..self.due.len() {
            let Some((due, id, revision)) = self.due.pop_front_if(|(time, ..)| *time <= self.state.now) else { break };
            let Some(flow) = self.flows.get(id) else { continue };
            let Some((failure, explained)) = flow.failure.as_ref().zip(self.findings.get_mut(&id)) else { continue };
            // A flow whose failure keeps changing still gets a first finding.
            if flow.revision != revision && explained.finding.is_some() {
                continue;
            }
            if self.inspections.are_ready(&self.state, &failure.path, due) {
                let finding = Arc::new(Case::new(&self.state, &self.flows, flow, failure).finding());
                self.news.push(explained.finding.insert(finding).clone());
            } else {
                self.due.push_back((due, id, revision));
            }
        }
    }

    fn forget_expired(&mut self) {
        if self.flows.take_swept() {
            self.findings.retain(|id, _| self.flows.get(*id).is_some());
            self.announced.iter_mut().for_each(|announced| announced.retain(|id| self.flows.get(*id).is_some()));
        }
    }
}

#[cfg(test)]
mod tests;
