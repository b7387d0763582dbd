//! Flows that share a row, and their running totals.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasher,
    sync::Arc,
    time::Duration,
};

use foldhash::quality::FixedState;
use podpath_analysis::FlowRef;
use podpath_model::{Latencies, Percentiles, Time};

use super::{FlowEntry, Flows, State, Totals};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    /// By the two workloads, and failures by their cause too.
    #[default]
    Workload,
    Service,
    Pod,
    None,
    /// Failures by their cause and culprit, whichever workloads they hit.
    Culprit,
}

/// A hash of what a group's flows have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupKey(u64);

impl Grouping {
    pub fn next(self) -> Self {
        match self {
            Self::Workload => Self::Service,
            Self::Service => Self::Pod,
            Self::Pod => Self::None,
            Self::None => Self::Culprit,
            Self::Culprit => Self::Workload,
        }
    }

    pub fn key(self, id: FlowRef, flow: &FlowEntry) -> GroupKey {
        let hasher = FixedState::default();
        let labels = &flow.labels;
        // A failure keeps its row as it fades.
        let is_expected = flow.state == State::Expected;
        GroupKey(match self {
            Self::Culprit if labels.fault.is_some() => hasher.hash_one((is_expected, labels.fault)),
            Self::Workload | Self::Culprit if flow.state.is_troubled() || is_expected => {
                hasher.hash_one((is_expected, labels.problem))
            }
            Self::Workload | Self::Culprit => labels.pair,
            Self::Service => hasher.hash_one(&labels.destination),
            Self::Pod => hasher.hash_one(&labels.source),
            Self::None => hasher.hash_one(id),
        })
    }
}

/// The figures of one row, which is a group or a single flow.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The flow that stands for the row: the oldest in the worst state, and if possible one that still has its hops.
    pub lead: FlowRef,
    pub state: State,
    pub flows: usize,
    pub failing: usize,
    pub totals: Totals,
    pub connect_time: Option<Percentiles>,
    pub first_byte: Option<Percentiles>,
    pub first_seen: Time,
    pub last_seen: Time,
    pub distinct: Distinct,
}

/// How many different names a row's flows have in each column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Distinct {
    pub sources: usize,
    pub destinations: usize,
    /// The same two by their workloads.
    pub workloads: [usize; 2],
    pub backends: usize,
    pub causes: usize,
}

impl Summary {
    pub fn of_flow(id: FlowRef, flow: &FlowEntry) -> Self {
        Self {
            lead: id,
            state: flow.state,
            flows: 1,
            failing: flow.state.is_failing().into(),
            totals: flow.totals,
            connect_time: flow.connect_time.map(Percentiles::of_one),
            first_byte: flow.first_byte.map(Percentiles::of_one),
            first_seen: flow.first_seen,
            last_seen: flow.last_seen,
            distinct: Distinct {
                sources: 1,
                destinations: 1,
                workloads: [1, 1],
                backends: flow.labels.backend.is_some().into(),
                causes: flow.labels.cause.is_some().into(),
            },
        }
    }
}

#[derive(Default)]
pub enum Group {
    #[default]
    Empty,
    /// Without grouping every flow is a group, so a single flow must cost no allocation.
    One(FlowRef),
    Many(Box<Aggregate>),
}

impl Group {
    pub fn add(&mut self, id: FlowRef, flows: &Flows) {
        match self {
            Self::Empty => *self = Self::One(id),
            Self::One(first) => {
                let mut aggregate = Box::<Aggregate>::default();
                aggregate.add(*first, &flows[&*first]);
                aggregate.add(id, &flows[&id]);
                *self = Self::Many(aggregate);
            }
            Self::Many(aggregate) => aggregate.add(id, &flows[&id]),
        }
    }

    /// `flow` must be as it was when it was added.
    pub fn remove(&mut self, id: FlowRef, flow: &FlowEntry) {
        match self {
            Self::Many(aggregate) if aggregate.members.len() > 1 => aggregate.remove(id, flow),
            _ => *self = Self::Empty,
        }
    }

    pub fn members(&self) -> Vec<FlowRef> {
        match self {
            Self::Empty => Vec::new(),
            Self::One(id) => vec![*id],
            Self::Many(aggregate) => aggregate.members.iter().map(|member| member.id).collect(),
        }
    }

    pub fn summary(&self, flows: &Flows) -> Option<Summary> {
        match self {
            Self::Empty => None,
            Self::One(id) => Some(Summary::of_flow(*id, &flows[id])),
            Self::Many(aggregate) => aggregate.summary(),
        }
    }
}

/// Ordered so that the first member of a group is its lead.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    state: State,
    lacks_paths: bool,
    id: FlowRef,
}

impl Member {
    fn new(id: FlowRef, flow: &FlowEntry) -> Self {
        Self { state: flow.state, lacks_paths: !flow.has_paths, id }
    }
}

/// Kept up to date as flows come and go, so that summing up a group never reads its flows.
#[derive(Default)]
pub struct Aggregate {
    members: BTreeSet<Member>,
    failing: usize,
    totals: Totals,
    connect_times: Latencies,
    first_bytes: Latencies,
    first_seen: Multiset<Time>,
    /// In whole seconds, which many flows share.
    last_seen: Multiset<u64>,
    workloads: [Multiset<Arc<str>>; 2],
    sources: Multiset<Arc<str>>,
    destinations: Multiset<Arc<str>>,
    backends: Multiset<Arc<str>>,
    causes: Multiset<&'static str>,
}

impl Aggregate {
    fn add(&mut self, id: FlowRef, flow: &FlowEntry) {
        self.members.insert(Member::new(id, flow));
        self.failing += usize::from(flow.state.is_failing());
        self.totals.add(&flow.totals);
        self.count_values(flow, 1);
    }

    fn remove(&mut self, id: FlowRef, flow: &FlowEntry) {
        self.members.remove(&Member::new(id, flow));
        self.failing -= usize::from(flow.state.is_failing());
        self.totals.subtract(&flow.totals);
        self.count_values(flow, -1);
    }

    fn count_values(&mut self, flow: &FlowEntry, change: i32) {
        let labels = &flow.labels;
        self.sources.count(&labels.source, change);
        self.destinations.count(&labels.destination, change);
        if let Some(backend) = &labels.backend {
            self.backends.count(backend, change);
        }
        if let Some(cause) = &labels.cause {
            self.causes.count(cause, change);
        }
        self.workloads.iter_mut().zip(&labels.workloads).for_each(|(names, name)| names.count(name, change));
        self.first_seen.count(if flow.state.is_troubled() { &flow.first_seen } else { &flow.pair_since }, change);
        self.last_seen.count(&flow.last_seen.since(Time::default()).as_secs(), change);
        for (times, time) in [(&mut self.connect_times, flow.connect_time), (&mut self.first_bytes, flow.first_byte)] {
            match time {
                Some(time) if change > 0 => times.add(time),
                Some(time) => times.remove(time),
                None => {}
            }
        }
    }

    fn summary(&self) -> Option<Summary> {
        let lead = self.members.first()?;
        Some(Summary {
            lead: lead.id,
            state: lead.state,
            flows: self.members.len(),
            failing: self.failing,
            totals: self.totals,
            connect_time: self.connect_times.percentiles(),
            first_byte: self.first_bytes.percentiles(),
            first_seen: *self.first_seen.0.first_key_value()?.0,
            last_seen: Time::default() + Duration::from_secs(*self.last_seen.0.last_key_value()?.0),
            distinct: Distinct {
                sources: self.sources.0.len(),
                destinations: self.destinations.0.len(),
                workloads: self.workloads.each_ref().map(|names| names.0.len()),
                backends: self.backends.0.len(),
                causes: self.causes.0.len(),
            },
        })
    }
}

/// How many flows have each value.
#[derive(Default)]
struct Multiset<T>(BTreeMap<T, i32>);

impl<T: Clone + Ord> Multiset<T> {
    fn count(&mut self, value: &T, change: i32) {
        match self.0.get_mut(value) {
            Some(count) if *count + change == 0 => _ = self.0.remove(value),
            Some(count) => *count += change,
            None => _ = self.0.insert(value.clone(), change),
        }
    }
}
