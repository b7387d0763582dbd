//! The rows of the flow table: flows searched, grouped and sorted.
//!
//! The rows are updated from the flows that have changed, and are looked up by position. A frame therefore costs about
//! the same with a hundred flows as with a hundred thousand. Only a new search, grouping or order reads every flow.

mod counterpart;
mod cursor;
mod flow;
mod group;
mod history;
mod lookup;
mod order;
mod search;
mod state;
mod trend;

use std::{cmp::Reverse, collections::BinaryHeap, mem, sync::Arc};

use foldhash::{HashMap, HashSet, fast::RandomState};
use indexmap::IndexMap;
use podpath_analysis::{Cluster, FlowRef};
use podpath_model::Time;

pub use self::{
    counterpart::Counterpart,
    cursor::Cursor,
    group::{Grouping, Summary},
    history::Sample,
    order::Order,
    state::{Severity, State},
};
use self::{
    flow::{FADE_AFTER, FlowEntry, Labels, Totals},
    group::{Group, GroupKey},
    history::Histories,
    order::{SortKey, SortedKeys, sorted_keys},
    search::Search,
    trend::{Slot, Trend},
};

type Flows = IndexMap<FlowRef, FlowEntry, RandomState>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub group: GroupKey,
    /// Set for the rows that an open group lists below itself.
    pub member: Option<FlowRef>,
}

#[derive(Default)]
struct ListedGroup {
    group: Group,
    /// The group's key in [`FlowRows::sorted_groups`], once it has been sorted.
    sort_key: Option<SortKey>,
}

/// Of the connections that match the search.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub all: i64,
    pub failing: i64,
    /// They have failed a while ago, or have recovered.
    pub past: i64,
}

impl Counts {
    fn add(&mut self, flow: &FlowEntry, sign: i64) {
        self.all += sign * flow.totals.connections.cast_signed();
        self.failing += sign * i64::from(flow.state.is_failing());
        self.past += sign * i64::from(flow.state.severity() == Severity::Past);
    }
}

pub struct FlowRows {
    order: Order,
    grouping: Grouping,
    search: Search,

    flows: Flows,
    labels: HashSet<Arc<Labels>>,
    /// The flows that the last update read.
    updated_flows: Vec<FlowRef>,
    now: Slot,
    pub time: Time,
    histories: Histories,
    /// When each failing flow is due to fade.
    fading: BinaryHeap<Reverse<(Time, FlowRef)>>,
    awaiting_fade: HashSet<FlowRef>,
    /// Each [`Labels::problem`] that the user has dismissed.
    dismissed: HashSet<u64>,

    groups: IndexMap<GroupKey, ListedGroup, RandomState>,
    sorted_groups: SortedKeys,
    /// Groups whose flows have changed, and whose place in `sorted_groups` may be out of date.
    changed_groups: HashSet<GroupKey>,
    /// The flows of each open group, in order.
    open_groups: HashMap<GroupKey, SortedKeys>,
    counts: Counts,
}

impl Default for FlowRows {
    fn default() -> Self {
        Self {
            order: Order::default(),
            grouping: Grouping::default(),
            search: Search::default(),
            flows: Flows::default(),
            labels: HashSet::default(),
            updated_flows: Vec::new(),
            now: Slot::default(),
            time: Time::default(),
            histories: Histories::default(),
            fading: BinaryHeap::new(),
            awaiting_fade: HashSet::default(),
            dismissed: HashSet::default(),
            groups: IndexMap::default(),
            sorted_groups: sorted_keys(),
            changed_groups: HashSet::default(),
            open_groups: HashMap::default(),
            counts: Counts::default(),
        }
    }
}

impl FlowRows {
    pub fn order(&self) -> Order {
        self.order
    }

    pub fn grouping(&self) -> Grouping {
        self.grouping
    }

    pub fn search(&self) -> &str {
        self.search.text()
    }

    pub fn now(&self) -> Slot {
        self.now
    }

    /// How many flows there are, including those that the search hides.
    pub fn all_flows(&self) -> usize {
        self.flows.len()
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn is_open(&self, group: GroupKey) -> bool {
        self.open_groups.contains_key(&group)
    }

    pub fn update(&mut self, cluster: &mut Cluster) {
        let mut changed: Vec<_> = match cluster.take_touched() {
            Some(changed) => changed.into_iter().collect(),
            // The cluster cannot say what has changed, for example after a replay has gone back in time.
            None => {
                self.clear_groups();
                self.flows.clear();
                self.labels.clear();
                (self.histories, self.fading, self.awaiting_fade) = Default::default();
                cluster.listed_flows().map(|(id, _)| id).collect()
            }
        };
        // The oldest flow of a pair comes first, and says since when the pair has had traffic.
        changed.sort_unstable();
        self.time = cluster.now;
        while let Some(&Reverse((due, id))) = self.fading.peek()
            && due <= self.time
        {
            self.fading.pop();
            changed.push(id);
            self.awaiting_fade.remove(&id);
        }
        for &id in &changed {
            self.update_flow(cluster, id);
        }
        self.sort_changed_groups();
        self.updated_flows = changed;
        self.now = cluster.members.iter().map(Slot::current).max().unwrap_or_default();
        self.histories.forget_old(self.now);
    }

    /// Moves the row's problem to the end of the table, for the flows to come too, or brings it back.
    pub fn toggle_dismissed(&mut self, row: &Summary) {
        let problem = self.labels(row).problem;
        if !self.dismissed.remove(&problem) {
            self.dismissed.insert(problem);
        }
        self.flows.values_mut().for_each(|flow| flow.state = shown_state(flow, &self.dismissed));
        self.regroup();
    }

    pub fn set_order(&mut self, order: Order) {
        self.order = order;
        self.regroup();
    }

    pub fn set_grouping(&mut self, grouping: Grouping) {
        self.grouping = grouping;
        self.open_groups.clear();
        self.regroup();
    }

    pub fn set_search(&mut self, text: String) {
        self.search = Search::new(text);
        self.regroup();
    }

    pub fn set_open(&mut self, key: GroupKey, is_open: bool) {
        if !is_open {
            self.open_groups.remove(&key);
        } else if let Some(listed) = self.groups.get(&key) {
            let mut members = sorted_keys();
            for id in listed.group.members() {
                members.insert(member_key(self.order, id, &self.flows));
            }
            self.open_groups.insert(key, members);
        }
    }

    fn update_flow(&mut self, cluster: &Cluster, id: FlowRef) {
        self.leave_group(id);
        let previous = match cluster.flow(id).filter(|flow| cluster.is_listed(id, flow)) {
            Some(flow) => {
                let labels = self.share(Labels::of(cluster, id, flow));
                let (mut entry, previous) = (FlowEntry::new(cluster, id, flow, labels), self.flows.get(&id));
                if let Some(troubled) = previous.filter(|previous| previous.own_state.is_troubled()) {
                    entry.first_seen = entry.first_seen.min(troubled.first_seen);
                }
                self.histories.note(&mut entry, previous);
                if entry.own_state.severity() < Severity::Past && !flow.is_stuck() && self.awaiting_fade.insert(id) {
                    self.fading.push(Reverse((entry.last_seen + FADE_AFTER, id)));
                }
                entry.state = shown_state(&entry, &self.dismissed);
                let previous = self.flows.insert(id, entry);
                self.join_group(id);
                previous
            }
            None => self.flows.swap_remove(&id),
        };
        // One reference is the set's, and the other is about to be dropped.
        if let Some(previous) = previous
            && Arc::strong_count(&previous.labels) == 2
        {
            self.labels.remove(&previous.labels);
        }
    }

    fn share(&mut self, labels: Labels) -> Arc<Labels> {
        if let Some(shared) = self.labels.get(&labels) {
            return shared.clone();
        }
        let shared = Arc::new(labels);
        self.labels.insert(shared.clone());
        shared
    }

    fn join_group(&mut self, id: FlowRef) {
        let flow = &mut self.flows[&id];
        flow.group = self.search.matches(flow).then(|| self.grouping.key(id, flow));
        let Some(key) = flow.group else { return };
        self.counts.add(flow, 1);
        self.groups.entry(key).or_default().group.add(id, &self.flows);
        if let Some(members) = self.open_groups.get_mut(&key) {
            members.insert(member_key(self.order, id, &self.flows));
        }
        self.changed_groups.insert(key);
    }

    fn leave_group(&mut self, id: FlowRef) {
        let Some(flow) = self.flows.get(&id) else { return };
        let Some(key) = flow.group else { return };
        self.counts.add(flow, -1);
        self.groups[&key].group.remove(id, flow);
        if let Some(members) = self.open_groups.get_mut(&key) {
            members.remove(&member_key(self.order, id, &self.flows));
        }
        self.changed_groups.insert(key);
    }

    fn sort_changed_groups(&mut self) {
        let mut new_keys = Vec::new();
        for key in mem::take(&mut self.changed_groups) {
            let listed = &mut self.groups[&key];
            let sort_key = listed.group.summary(&self.flows).map(|summary| self.order.key(&summary, &self.flows));
            if sort_key != listed.sort_key {
                if let Some(old_key) = mem::replace(&mut listed.sort_key, sort_key.clone()) {
                    self.sorted_groups.remove(&old_key);
                }
                new_keys.extend(sort_key);
            }
            if listed.sort_key.is_none() {
                self.groups.swap_remove(&key);
            }
        }
        // A flow that moves to another group can take its sort key along, so every old key has to go first.
        for sort_key in new_keys {
            self.sorted_groups.insert(sort_key);
        }
    }

    fn clear_groups(&mut self) {
        self.groups.clear();
        self.sorted_groups = sorted_keys();
        self.open_groups.values_mut().for_each(|members| *members = sorted_keys());
        self.counts = Counts::default();
    }

    fn regroup(&mut self) {
        self.clear_groups();
        let ids: Vec<_> = self.flows.keys().copied().collect();
        for id in ids {
            self.join_group(id);
        }
        self.sort_changed_groups();
    }
}

fn shown_state(flow: &FlowEntry, dismissed: &HashSet<u64>) -> State {
    if flow.own_state.is_troubled() && dismissed.contains(&flow.labels.problem) {
        State::Dismissed
    } else {
        flow.own_state
    }
}

fn member_key(order: Order, id: FlowRef, flows: &Flows) -> SortKey {
    order.key(&Summary::of_flow(id, &flows[&id]), flows)
}

#[cfg(test)]
mod tests;
