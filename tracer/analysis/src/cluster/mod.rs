//! The analyses of one or more nodes, with each connection told once however many of them it crossed.

mod arrivals;
mod consult;
mod dns;
mod encrypted;
mod inbound;
mod join;
mod links;
mod loss;
mod loss_pattern;
mod offset;
mod pairs;
mod rings;
mod summary;
mod sums;
mod upstream;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use podpath_model::{Filter, Record, Time};

use self::{arrivals::Arrivals, links::Links, loss::LossMeter, pairs::Pairs};
pub use self::{
    dns::{DnsReplica, DnsSummary},
    offset::{ClockOffset, ClockSync},
    pairs::PairSummary,
    summary::FlowSummary,
};
use super::{Analysis, Finding, analysis::Update};
use crate::flow::{Flow, FlowId, Health, SymptomKind};

/// A finding waits this long for what the other nodes make of the same packet.
const JOIN_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowRef {
    pub id: FlowId,
    pub node: usize,
}

pub struct Member {
    pub analysis: Analysis,
    pub offset: ClockOffset,
    arrivals: Arrivals,
}

pub struct Cluster {
    pub members: Vec<Member>,
    /// On the common clock.
    pub now: Time,
    /// Only the connections that it admits on some node are told of. Each node may have had a filter of its own too.
    pub filter: Filter,
    links: Links,
    loss: LossMeter,
    /// Findings that wait to be joined, each with its node.
    pending: VecDeque<(Time, usize, Option<FlowId>, Arc<Finding>)>,
    /// The joined finding of each connection that has failed, by its first flow.
    joined: HashMap<FlowRef, Arc<Finding>>,
    news: Vec<Arc<Finding>>,
    has_found_failure: bool,
    /// How many listed flows have expired in each state.
    expired: BTreeMap<Health, u64>,
    /// The changed and the expired flows are collected only once a caller has asked for them.
    touched: Option<HashSet<FlowRef>>,
    departed: Option<Vec<FlowSummary>>,
    pairs: Option<Pairs>,
}

impl From<Analysis> for Cluster {
    fn from(analysis: Analysis) -> Self {
        Self::new([(analysis, ClockOffset::default())])
    }
}

impl Cluster {
    pub fn new(nodes: impl IntoIterator<Item = (Analysis, ClockOffset)>) -> Self {
        Self {
            members: nodes
                .into_iter()
                .map(|(analysis, offset)| Member { analysis, offset, arrivals: Arrivals::default() })
                .collect(),
            now: Time::default(),
            filter: Filter::default(),
            links: Links::default(),
            loss: LossMeter::default(),
            pending: VecDeque::new(),
            joined: HashMap::default(),
            news: Vec::new(),
            has_found_failure: false,
            expired: BTreeMap::new(),
            touched: None,
            departed: None,
            pairs: None,
        }
    }

    /// Several nodes' records must come in the order of their ticks on the common clock.
    pub fn apply(&mut self, node: usize, record: &Record) {
        match record {
            Record::Packet(event) if self.members.len() > 1 => arrivals::note(&mut self.members, node, event),
            Record::Tick(time) => self.now = self.now.max(self.members[node].offset.common(*time)),
            _ => {}
        }
        self.members[node].analysis.apply(record);
        if !record.is_event() {
            self.take_updates(node);
            self.join_until(self.now);
            self.weigh_loss(false);
        }
    }

    /// There are no more records to wait for.
    pub fn finish(&mut self) {
        for node in 0..self.members.len() {
            self.members[node].analysis.finish();
            self.take_updates(node);
        }
        self.join_until(Time(u64::MAX));
        self.weigh_loss(true);
        let runs = self.members.iter_mut().filter_map(|member| member.analysis.probe_run.as_mut());
        let inbound: Vec<_> = runs.flat_map(|run| std::mem::take(&mut run.inbound)).collect();
        self.news.extend(self.conclude_inbound(&inbound).map(Arc::new));
        if !std::mem::replace(&mut self.has_found_failure, true) && self.filter.is_empty() {
            self.news.extend(self.unseen_faults().into_iter().map(Arc::new));
        }
    }

    fn take_updates(&mut self, node: usize) {
        std::mem::take(&mut self.members[node].analysis.updates).into_iter().for_each(|update| self.take(node, update));
    }

    fn take(&mut self, node: usize, update: Update) {
        self.has_found_failure |= matches!(&update, Update::Found(_, finding) if finding.verdict.is_failure());
        match update {
            Update::Changed(id) => {
                let partners = self.links.update(&self.members, FlowRef { node, id });
                self.touch([FlowRef { node, id }].into_iter().chain(partners.into_iter().flatten()));
            }
            Update::Found(Some(id), _) if self.members.len() == 1 && !self.admits(FlowRef { node, id }) => {}
            Update::Found(_, finding) if self.members.len() == 1 => self.news.push(self.with_upstream(node, finding)),
            Update::Found(id, finding) => self.pending.push_back((self.now + JOIN_WAIT, node, id, finding)),
            Update::Departed(flow, finding) => {
                let flow_ref = FlowRef { node, id: flow.id };
                let finding = self.joined.remove(&flow_ref).or(finding).or(self.loss.forget(flow_ref, &flow));
                if self.is_listed(flow_ref, &flow) {
                    *self.expired.entry(self.health(flow_ref, &flow)).or_default() += flow.connections();
                    self.add_to_pairs(flow_ref, &flow);
                    let summary = self.departed.is_some().then(|| self.summarise(flow_ref, &flow, finding.as_deref()));
                    self.departed.iter_mut().zip(summary).for_each(|(departed, summary)| departed.push(summary));
                }
                self.links.forget(flow_ref, &flow);
                self.touch([flow_ref]);
            }
        }
    }

    fn touch(&mut self, flows: impl IntoIterator<Item = FlowRef>) {
        // A TUI that has fallen this far behind is quicker to rebuild its rows.
        const MAX_TOUCHED: usize = 300_000;
        self.touched.take_if(|touched| {
            touched.extend(flows);
            touched.len() > MAX_TOUCHED
        });
    }

    fn join_until(&mut self, time: Time) {
        while let Some((_, node, id, own)) = self.pending.pop_front_if(|(due, ..)| *due <= time) {
            let Some(flow_ref) = id.map(|id| FlowRef { node, id }).filter(|&flow_ref| self.flow(flow_ref).is_some())
            else {
                self.news.push(self.with_upstream(node, own));
                continue;
            };
            if !self.admits(flow_ref) || self.is_told_nearer_server(flow_ref, &own) {
                continue;
            }
            let (finding, first) =
                (self.with_upstream(node, self.join(flow_ref, &own).into()), self.chain(flow_ref)[0].0);
            let known = finding.verdict.is_failure().then(|| self.joined.insert(first, finding.clone())).flatten();
            if known.is_none_or(|known| known.fault_key() != finding.fault_key()) {
                self.touch([first]);
                self.news.push(finding);
            }
        }
    }

    /// Every node on the way sees a reset, a full window or a DNS error. The last one knows most about the server.
    fn is_told_nearer_server(&self, flow_ref: FlowRef, own: &Finding) -> bool {
        let symptom = |flow_ref| Some(&self.flow(flow_ref)?.symptom()?.kind);
        let onward = self.links.of(flow_ref).downstream.and_then(symptom);
        let is_shared =
            |(own, onward): (&SymptomKind, _)| own.is_like(onward) && !matches!(own, SymptomKind::Queued(_));
        own.tried.is_none() && symptom(flow_ref).zip(onward).is_some_and(is_shared)
    }

    /// The findings made since the last call.
    pub fn take_news(&mut self) -> Vec<Arc<Finding>> {
        std::mem::take(&mut self.news)
    }

    /// The flows that have changed or gone since the last call. `None` if any may have.
    pub fn take_touched(&mut self) -> Option<HashSet<FlowRef>> {
        self.touched.replace(HashSet::default())
    }

    /// Makes the next call of [`Self::take_touched`] return `None`.
    pub fn forget_touched(&mut self) {
        self.touched = None;
    }

    /// The listed flows that have expired since the last call.
    pub fn take_departed(&mut self) -> Vec<FlowSummary> {
        self.departed.replace(Vec::new()).unwrap_or_default()
    }

    /// How many listed flows there have been in each state.
    pub fn census(&self) -> BTreeMap<Health, u64> {
        let mut counts = self.expired.clone();
        self.listed_flows()
            .for_each(|(flow_ref, flow)| *counts.entry(self.health(flow_ref, flow)).or_default() += flow.connections());
        counts
    }

    pub fn flow(&self, flow_ref: FlowRef) -> Option<&Flow> {
        self.members.get(flow_ref.node)?.analysis.flows.get(flow_ref.id)
    }

    /// Whether its node's filter admits it, and it does not just continue another node's flow.
    pub fn is_listed(&self, flow_ref: FlowRef, flow: &Flow) -> bool {
        self.links.of(flow_ref).upstream.is_none()
            && flow.matches(&self.members[flow_ref.node].analysis.filter)
            && (flow.matches(&self.filter) || self.admits(flow_ref))
            && !self.is_counted_by_client(flow_ref.node, flow)
    }

    /// Whether [`Self::filter`] admits the connection.
    pub fn admits(&self, flow_ref: FlowRef) -> bool {
        self.filter.is_empty() || self.chain(flow_ref).iter().any(|(_, flow)| flow.matches(&self.filter))
    }

    pub fn listed_flows(&self) -> impl Iterator<Item = (FlowRef, &Flow)> {
        let members = self.members.iter().enumerate();
        let all = members.flat_map(|(node, member)| {
            member.analysis.flows.iter().map(move |flow| (FlowRef { node, id: flow.id }, flow))
        });
        all.filter(|(flow_ref, flow)| self.is_listed(*flow_ref, flow))
    }

    /// The finding about the connection's latest failure.
    pub fn failure_of(&self, flow_ref: FlowRef) -> Option<&Arc<Finding>> {
        let failure =
            self.joined.get(&flow_ref).or_else(|| self.members[flow_ref.node].analysis.failure_of(flow_ref.id));
        failure.or_else(|| self.loss.finding_of(flow_ref, self.flow(flow_ref)?))
    }

    /// A finding for any flow, failing or not.
    pub fn describe(&self, flow_ref: FlowRef) -> Option<Arc<Finding>> {
        let flow = self.flow(flow_ref)?;
        if let Some(loss) = self.loss.finding_of(flow_ref, flow).filter(|_| !flow.has_had_trouble()) {
            return Some(loss.clone());
        }
        let own = self.members[flow_ref.node].analysis.describe(flow);
        let joined = || if self.members.len() > 1 { self.join(flow_ref, &own).into() } else { own.clone() };
        Some(self.joined.get(&flow_ref).cloned().unwrap_or_else(joined))
    }

    /// The connection's flows that are still kept, from the client's node to the server's.
    fn chain(&self, flow_ref: FlowRef) -> Vec<(FlowRef, &Flow)> {
        self.links
            .chain(flow_ref, self.members.len())
            .into_iter()
            .filter_map(|flow_ref| Some((flow_ref, self.flow(flow_ref)?)))
            .collect()
    }
}

#[cfg(test)]
mod tests;
