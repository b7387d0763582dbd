//! The screen's own small copy of each flow, kept current from the flows that have changed.

use std::{hash::BuildHasher, net::IpAddr, num::NonZeroU32, sync::Arc};

use foldhash::{HashSet, fast::RandomState, quality::FixedState};
use indexmap::IndexMap;
use podpath_analysis::{
    Cause, Cluster, FlowRef, Verdict, destination_label,
    flow::{Activity, Flow, Health},
    source_label,
};
use podpath_model::Protocol;

use super::groups::Groups;
use crate::{clean, sheet::Tone};

/// A group shows the first of these that any of its flows is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum State {
    Dropped,
    Lost,
    Refused,
    /// Its finding is still to come.
    Failing,
    Unknown,
    Recovered,
    Ok,
    Closed,
    Waiting,
    OneWay,
}

impl State {
    pub fn is_failing(self) -> bool {
        self <= Self::Failing
    }

    /// Rows are in this order, whatever they are sorted by.
    pub fn class(self) -> Self {
        self.clamp(Self::Failing, Self::Ok)
    }

    pub fn label(self) -> (Tone, &'static str) {
        match self {
            Self::Dropped => (Tone::Bad, "DROPPED"),
            Self::Lost => (Tone::Bad, "LOST"),
            Self::Refused => (Tone::Bad, "REFUSED"),
            Self::Failing => (Tone::Bad, "FAILING"),
            Self::Unknown => (Tone::Doubtful, "UNKNOWN"),
            Self::Recovered => (Tone::Doubtful, "mended"),
            Self::Ok => (Tone::Good, "ok"),
            Self::Closed => (Tone::Good, "done"),
            Self::Waiting => (Tone::Plain, "waiting"),
            Self::OneWay => (Tone::Plain, "one-way"),
        }
    }
}

/// Its text is clean. Many flows share one.
#[derive(PartialEq, Eq, Hash)]
pub struct Labels {
    pub source: String,
    pub destination: String,
    pub backend: String,
    pub cause: Option<Cause>,
    protocol: Protocol,
    addresses: [IpAddr; 3],
}

/// Every frame reads them all, so what only the rows in sight need is boxed.
pub struct Entry {
    /// `None` if the search leaves it out.
    pub group: Option<u32>,
    pub state: State,
    pub has_paths: bool,
    pub packets: u64,
    pub bytes: u64,
    pub retransmissions: u32,
    pub handshake_microseconds: Option<NonZeroU32>,
    pub destination_hash: u16,
    pub details: Box<Details>,
}

pub struct Details {
    pub labels: Arc<Labels>,
    /// Of the source, destination, backend and cause, so that a frame compares no text.
    pub hashes: [Option<NonZeroU32>; 4],
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    Newest,
    Packets,
    Bytes,
    Retransmissions,
    Handshake,
    Source,
    Destination,
}

impl Order {
    /// Empty unless it is by a name.
    pub fn name(self, labels: &Labels) -> &str {
        match self {
            Self::Source => &labels.source,
            Self::Destination => &labels.destination,
            _ => "",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    /// Failures by their cause, and the other flows by their ends.
    #[default]
    Cause,
    Service,
    Pod,
    None,
}

#[derive(Default)]
pub struct FlowRows {
    pub entries: IndexMap<FlowRef, Entry, RandomState>,
    pub groups: Groups,
    pub order: Order,
    pub grouping: Grouping,
    /// Words that a flow must have, or with `!` must not.
    pub search: String,
    labels: HashSet<Arc<Labels>>,
}

impl FlowRows {
    pub fn update(&mut self, cluster: &mut Cluster) {
        match cluster.take_touched() {
            Some(touched) => {
                for place in touched {
                    match cluster.flow(place).filter(|flow| cluster.is_listed(place, flow)) {
                        Some(flow) => self.put(cluster, place, flow),
                        None => self.entries.swap_remove(&place).into_iter().for_each(|gone| self.release(gone)),
                    }
                }
            }
            None => {
                (self.entries, self.groups, self.labels) = Default::default();
                cluster.listed_flows().for_each(|(place, flow)| self.put(cluster, place, flow));
            }
        }
    }

    fn release(&mut self, entry: Entry) {
        entry.group.into_iter().for_each(|group| self.groups.leave(group));
        if Arc::strong_count(&entry.details.labels) == 2 {
            self.labels.remove(&entry.details.labels);
        }
    }

    /// After `grouping`, `order` or `search` has changed.
    pub fn regroup(&mut self) {
        self.groups = Groups::default();
        for index in 0..self.entries.len() {
            self.assign(index);
        }
    }

    fn put(&mut self, cluster: &Cluster, place: FlowRef, flow: &Flow) {
        let (finding, member) = (cluster.failure_of(place), &cluster.members[place.node]);
        let state = match (cluster.health(place, flow), finding.map(|finding| finding.verdict)) {
            (Health::Failing, Some(Verdict::Dropped)) => State::Dropped,
            (Health::Failing, Some(Verdict::Lost)) => State::Lost,
            (Health::Failing, Some(Verdict::Refused)) => State::Refused,
            (Health::Failing, Some(Verdict::Unknown)) => State::Unknown,
            (Health::Failing, _) => State::Failing,
            (Health::Recovered, _) => State::Recovered,
            (Health::Waiting, _) => State::Waiting,
            (Health::Answered, _) => State::Ok,
            (Health::OneWay, _) => State::OneWay,
            (Health::Closed, _) => State::Closed,
        };
        let suffix = match flow.tuple.protocol {
            Protocol::Tcp => "",
            Protocol::Udp => "/udp",
            Protocol::Icmp => " ping",
        };
        let labels = Labels {
            source: clean(&source_label(&member.analysis.state, flow)).into_owned(),
            destination: clean(&destination_label(flow)).into_owned() + suffix,
            backend: clean(&cluster.backend(place, flow).unwrap_or_default()).into_owned(),
            cause: finding.map(|finding| finding.cause),
            protocol: flow.tuple.protocol,
            addresses: [flow.tuple.src, flow.tuple.dst, flow.destination()].map(|end| end.address),
        };
        let texts =
            [labels.source.as_str(), &labels.destination, &labels.backend, labels.cause.map_or("", |cause| cause.0)];
        let hashes =
            texts.map(|text| NonZeroU32::new(FixedState::default().hash_one(text) as u32).filter(|_| !text.is_empty()));
        let labels = self.labels.get(&labels).cloned().unwrap_or_else(|| labels.into());
        self.labels.insert(labels.clone());
        let entry = Entry {
            group: None,
            state,
            has_paths: flow.has_paths,
            packets: flow.packets(),
            bytes: flow.bytes(),
            retransmissions: flow.retransmissions(),
            handshake_microseconds: flow
                .handshake
                .and_then(|time| NonZeroU32::new(time.as_micros().clamp(1, u32::MAX.into()) as u32)),
            destination_hash: hashes[1].map_or(0, |hash| hash.get() as u16),
            details: Details { labels, hashes, activity: flow.activity }.into(),
        };
        let (index, earlier) = self.entries.insert_full(place, entry);
        self.assign(index);
        earlier.into_iter().for_each(|earlier| self.release(earlier));
    }

    fn assign(&mut self, index: usize) {
        let Some((place, entry)) = self.entries.get_index_mut(index) else { return };
        let (hasher, Labels { source, destination, cause, .. }) = (FixedState::default(), &*entry.details.labels);
        let key = match (self.grouping, cause) {
            (Grouping::Cause, Some(cause)) => hasher.hash_one((entry.state.class(), cause)),
            (Grouping::Cause, None) => hasher.hash_one((entry.state.class(), source, destination)),
            (Grouping::Service, _) => hasher.hash_one(destination),
            (Grouping::Pod, _) => hasher.hash_one(source),
            (Grouping::None, _) => hasher.hash_one(place),
        };
        entry.group =
            entry.matches(&self.search).then(|| self.groups.join(key, self.order.name(&entry.details.labels)));
    }
}

impl Entry {
    fn matches(&self, search: &str) -> bool {
        if search.is_empty() {
            return true;
        }
        let Labels { source, destination, backend, cause, protocol, addresses: [a, b, c] } = &*self.details.labels;
        let (state, failing) = (self.state.label().1, if self.state.is_failing() { "failing" } else { "" });
        let text = format!(
            "{state} {failing} {source} {destination} {backend} {} {protocol} {a} {b} {c}",
            cause.map_or("", |cause| cause.0)
        );
        let text = text.to_lowercase();
        search.to_lowercase().split_whitespace().all(|word| match word.strip_prefix('!') {
            Some(unwanted) => unwanted.is_empty() || !text.contains(unwanted),
            None => text.contains(word),
        })
    }
}
