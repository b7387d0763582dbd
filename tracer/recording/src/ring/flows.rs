//! The events that outlive a ring's blocks: those of failing flows, and a few healthy flows to compare them with.
//!
//! A flow that is kept has no hole. A request whose reply was left out would read as a failure.

use std::{cmp::Reverse, collections::VecDeque, hash::Hash, net::IpAddr, time::Duration};

use foldhash::{HashMap, HashSet};
use podpath_model::{BufferId, Endpoint, HookCall, PacketEvent, Point, Record, RouteStep, Time, Tuple};

use super::FindFlow;

/// About the most that an event takes in a file, where few of its neighbours are like it.
const BYTES_PER_EVENT: u64 = 32;
/// A failing flow with more loses its oldest. A healthy one with more is dropped.
const MAX_EVENTS_OF_FLOW: usize = 400;
/// One healthy connection is kept for each destination and backend in this time.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
/// These tables only serve the events that come next, so they can be emptied when they reach this size.
const MAX_TABLE_ENTRIES: usize = 20_000;
/// Steps of sockets' route lookups, which come before their packets.
const MAX_SOCKET_STEPS: usize = 256;
const MAX_STEPS_OF_LOOKUP: usize = 16;

/// The most worth keeping comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FlowHealth {
    /// It has failed, here or on another node.
    Failed,
    /// It has had no answer yet, and may still fail.
    Waiting,
    Healthy,
}

/// What the analysis knows of a flow.
#[derive(Clone, Copy, Debug)]
pub struct FlowStatus {
    pub id: u64,
    /// As the client sent it.
    pub tuple: Tuple,
    /// Where it went after NAT.
    pub destination: Endpoint,
    pub first_seen: Time,
    pub health: FlowHealth,
}

#[derive(Clone)]
pub struct KeptEvent {
    /// Its position among all events.
    number: u64,
    pub previous_tick: Time,
    pub record: Record,
}

struct KeptFlow {
    status: FlowStatus,
    /// Each form that NAT has given its packets.
    tuples: Vec<Tuple>,
    syn_seq: Option<u32>,
    events: VecDeque<KeptEvent>,
}

impl KeptFlow {
    fn last_kept(&self) -> Time {
        self.events.back().map_or(Time::default(), |event| event.previous_tick)
    }
}

#[derive(Default)]
pub struct KeptFlows {
    max_events: usize,
    flows: HashMap<u64, KeptFlow>,
    event_count: usize,
    next_number: u64,
    previous_tick: Time,
    /// The latest time from which an event of a failed or waiting flow has been dropped.
    complete_from: Time,
    /// The kept flow that has each tuple, until another connection takes it over.
    by_tuple: HashMap<Tuple, u64>,
    /// Verdicts, rules and route steps name only a buffer or a hook call.
    by_buffer: HashMap<BufferId, u64>,
    by_hook_call: HashMap<HookCall, u64>,
    socket_steps: VecDeque<(u64, Time, RouteStep)>,
    last_samples: HashMap<(Endpoint, Endpoint), Time>,
}

impl KeptFlows {
    pub fn new(max_bytes: u64) -> Self {
        Self { max_events: usize::try_from(max_bytes / BYTES_PER_EVENT).unwrap_or(usize::MAX), ..Self::default() }
    }

    /// From this time on, it has every event of the failed flows.
    pub fn complete_from(&self) -> Time {
        self.complete_from
    }

    /// In the order in which they happened.
    pub fn events(&self) -> Vec<&KeptEvent> {
        let mut events: Vec<_> = self.flows.values().flat_map(|flow| &flow.events).collect();
        events.sort_unstable_by_key(|event| event.number);
        events.dedup_by_key(|event| event.number);
        events
    }

    /// Takes each record that leaves the ring, in order.
    pub fn offer(&mut self, record: Record, find_flow: FindFlow) {
        self.next_number += 1;
        let owner = match &record {
            Record::Packet(event) => self.owner_of_packet(event, find_flow),
            Record::FlowCounters(counters) => self.owner(counters.tuple, counters.time, find_flow),
            Record::DropCounter(counter) => self.owner(counter.tuple, counter.after, find_flow),
            Record::QueueWait(wait) => self.owner(wait.tuple, wait.enqueued, find_flow),
            Record::HookVerdict(verdict) => self.by_hook_call.remove(&verdict.call),
            Record::RuleActed { buffer, .. } | Record::Route(RouteStep { buffer: Some(buffer), .. }) => {
                self.by_buffer.get(buffer).copied()
            }
            Record::Route(step) => {
                self.socket_steps.push_back((self.next_number, self.previous_tick, step.clone()));
                self.socket_steps.drain(..self.socket_steps.len().saturating_sub(MAX_SOCKET_STEPS));
                None
            }
            Record::Tick(time) => {
                self.previous_tick = *time;
                None
            }
            _ => None,
        };
        if let Some(id) = owner {
            self.keep(id, KeptEvent { number: self.next_number, previous_tick: self.previous_tick, record });
        }
    }

    /// The kept flow that an event belongs to. Its flow is kept from here on if it is worth it.
    fn owner(&mut self, tuple: Tuple, time: Time, find_flow: FindFlow) -> Option<u64> {
        let Some(status) = find_flow(tuple, time) else {
            // The analysis no longer finds a flow whose ports a later connection has taken.
            return self.by_tuple.get(&tuple).or_else(|| self.by_tuple.get(&tuple.reversed())).copied();
        };
        let is_wanted = self.flows.contains_key(&status.id)
            || status.health != FlowHealth::Healthy
            || time == status.first_seen && self.take_as_sample(&status);
        if !is_wanted {
            return None;
        }
        let flow = self.flows.entry(status.id).or_insert(KeptFlow {
            status,
            tuples: Vec::new(),
            syn_seq: None,
            events: VecDeque::new(),
        });
        flow.status = status;
        if !flow.tuples.contains(&tuple) {
            flow.tuples.push(tuple);
            self.by_tuple.insert(tuple, status.id);
        }
        Some(status.id)
    }

    fn take_as_sample(&mut self, status: &FlowStatus) -> bool {
        let group = (status.tuple.dst, status.destination);
        let is_due = self.last_samples.get(&group).is_none_or(|&last| status.first_seen.since(last) >= SAMPLE_INTERVAL);
        if is_due {
            insert_bounded(&mut self.last_samples, group, status.first_seen);
        }
        is_due
    }

    fn owner_of_packet(&mut self, event: &PacketEvent, find_flow: FindFlow) -> Option<u64> {
        let syn_seq = event.packet.segment().filter(|segment| segment.opens()).map(|syn| syn.seq);
        if syn_seq.is_some()
            && let Some(&known) = self.by_tuple.get(&event.packet.tuple)
            && self.flows[&known].syn_seq != syn_seq
        {
            self.release_tuples(known);
        }
        let Some(id) = self.owner(event.packet.tuple, event.time, find_flow) else {
            self.by_buffer.remove(&event.buffer);
            return None;
        };
        if let Some(flow) = self.flows.get_mut(&id) {
            flow.syn_seq = flow.syn_seq.or(syn_seq);
        }
        insert_bounded(&mut self.by_buffer, event.buffer, id);
        match event.point {
            Point::Netfilter { call, .. } => insert_bounded(&mut self.by_hook_call, call, id),
            Point::Transmit(_) | Point::Drop(_) if event.ingress.is_none() => self.keep_socket_lookup(id, event),
            _ => {}
        }
        Some(id)
    }

    /// Keeps the latest route lookup that the packet's socket may have made.
    fn keep_socket_lookup(&mut self, id: u64, event: &PacketEvent) {
        let is_for_packet = |step: &RouteStep| {
            step.key.dst == event.packet.tuple.dst.address && step.netns.is_none_or(|netns| Some(netns) == event.netns)
        };
        let Some(last) = self.socket_steps.iter().rposition(|(.., step)| is_for_packet(step)) else { return };
        let key = self.socket_steps[last].2.key;
        let lookup = self.socket_steps.range(..=last).rev().take_while(|(.., step)| step.key == key);
        let steps: Vec<_> = lookup.take(MAX_STEPS_OF_LOOKUP).cloned().collect();
        for (number, previous_tick, step) in steps.into_iter().rev() {
            self.keep(id, KeptEvent { number, previous_tick, record: Record::Route(step) });
        }
    }

    fn keep(&mut self, id: u64, event: KeptEvent) {
        let Some(flow) = self.flows.get_mut(&id) else { return };
        let Err(position) = flow.events.binary_search_by_key(&event.number, |known| known.number) else { return };
        flow.events.insert(position, event);
        self.event_count += 1;
        if flow.events.len() <= MAX_EVENTS_OF_FLOW {
            return;
        }
        if flow.status.health == FlowHealth::Healthy {
            return self.remove(id);
        }
        // The cut is at the start of a packet's path.
        let starts_packet = |event: &KeptEvent| matches!(&event.record, Record::Packet(event) if !event.followed);
        let half = flow.events.len() / 2;
        let cut = half + flow.events.range(half..).position(starts_packet).unwrap_or(0);
        self.complete_from = self.complete_from.max(flow.events[cut].previous_tick);
        self.event_count -= flow.events.drain(..cut).len();
    }

    fn remove(&mut self, id: u64) {
        self.release_tuples(id);
        self.event_count -= self.flows.remove(&id).map_or(0, |flow| flow.events.len());
    }

    fn release_tuples(&mut self, id: u64) {
        let Some(flow) = self.flows.get_mut(&id) else { return };
        for tuple in flow.tuples.drain(..) {
            if self.by_tuple.get(&tuple) == Some(&id) {
                self.by_tuple.remove(&tuple);
            }
        }
    }

    pub fn forget_before(&mut self, time: Time) {
        let mut emptied = Vec::new();
        for (&id, flow) in &mut self.flows {
            let old = flow.events.partition_point(|event| event.previous_tick < time);
            self.event_count -= flow.events.drain(..old).len();
            if flow.events.is_empty() {
                emptied.push(id);
            }
        }
        emptied.into_iter().for_each(|id| self.remove(id));
    }

    /// If it holds too much, drops whole flows until a quarter is free.
    pub fn make_room(&mut self, find_flow: FindFlow) {
        if self.event_count <= self.max_events {
            return;
        }
        for flow in self.flows.values_mut() {
            let current = find_flow(flow.status.tuple, flow.status.first_seen);
            let current = current.filter(|status| status.id == flow.status.id);
            flow.status.health = current.map_or(FlowHealth::Healthy, |status| status.health);
        }
        let mut by_worth = self.by_worth();
        while self.event_count > self.max_events / 4 * 3
            && let Some(id) = by_worth.pop()
        {
            let flow = &self.flows[&id];
            if flow.status.health != FlowHealth::Healthy {
                self.complete_from = self.complete_from.max(flow.last_kept());
            }
            self.remove(id);
        }
    }

    /// The flows that are most worth keeping come first. Sources take turns, and so do each source's destinations, so a
    /// port scan or a flood of failures does not push out the one failure that matters.
    fn by_worth(&self) -> Vec<u64> {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        enum Turn {
            Source(IpAddr, FlowHealth),
            /// Healthy flows show whether a failing destination has backends that work.
            Sample {
                of_failing_destination: bool,
            },
        }
        let failed = self.flows.values().filter(|flow| flow.status.health == FlowHealth::Failed);
        let failing_destinations: HashSet<_> = failed.map(|flow| flow.status.tuple.dst).collect();
        let turn_of = |status: &FlowStatus| match status.health {
            FlowHealth::Healthy => {
                Turn::Sample { of_failing_destination: failing_destinations.contains(&status.tuple.dst) }
            }
            health => Turn::Source(status.tuple.src.address, health),
        };
        let mut flows: Vec<_> = self.flows.values().collect();
        flows.sort_unstable_by_key(|flow| (flow.status.health, Reverse(flow.last_kept()), flow.status.id));
        let mut statuses: Vec<_> = flows.into_iter().map(|flow| &flow.status).collect();
        statuses = interleave(statuses, |status| (turn_of(status), status.tuple.dst, status.destination));
        statuses = interleave(statuses, |status| (turn_of(status), status.tuple.dst.address));
        statuses = interleave(statuses, |status| turn_of(status));
        statuses.into_iter().map(|status| status.id).collect()
    }
}

/// Puts the first item of each group first, then the second of each, and so on. Otherwise the order stays.
fn interleave<T, G: Eq + Hash>(items: Vec<T>, group_of: impl Fn(&T) -> G) -> Vec<T> {
    let mut counts: HashMap<G, usize> = HashMap::default();
    let mut ranked = Vec::new();
    for item in items {
        let count = counts.entry(group_of(&item)).or_default();
        *count += 1;
        ranked.push((*count, item));
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, item)| item).collect()
}

fn insert_bounded<K: Eq + Hash, V>(table: &mut HashMap<K, V>, key: K, value: V) {
    if table.len() >= MAX_TABLE_ENTRIES {
        table.clear();
    }
    table.insert(key, value);
}
