//! Makes a finding wait for the costly state of the namespaces it is about.

use std::time::Duration;

use foldhash::HashMap;
use podpath_model::{NetnsId, NetnsSnapshot, NodeState, QueueWait, Time};

use crate::flow::{DropKind, FailureKey, Path};

/// A namespace is read at most this often, however much fails.
const INTERVAL: Duration = Duration::from_secs(1);
/// `why` has few failures, and somebody waits for each.
const WHY_INTERVAL: Duration = Duration::from_millis(20);
/// After this long a finding is made without the snapshots.
const LONGEST_WAIT: Duration = Duration::from_secs(15);
/// With fewer chains than this, the node's rules are read again for each failure.
const MANY_CHAINS: usize = 2000;
/// With more, a failure that only happens again makes do with rules that are this old for each chain. Reading them then
/// takes a few percent of a core.
const AGE_PER_CHAIN: Duration = Duration::from_millis(2);
const LONGEST_AGE: Duration = Duration::from_secs(60);
/// A queue that stays long is named from a snapshot of up to this age.
const QDISC_AGE: Duration = Duration::from_secs(5);
const MAX_FAILURES: usize = 10_000;

#[derive(Default)]
pub struct SnapshotRequests {
    /// When each failure first happened, on a node with many rules.
    failures: HashMap<FailureKey, Time>,
    asked: HashMap<NetnsId, Time>,
    requests: Vec<NetnsId>,
    /// No snapshot is going to come, so nothing waits for one.
    pub are_over: bool,
}

impl SnapshotRequests {
    /// Whether the node and the path's last namespace have a snapshot from after the packet was sent. Asks if not.
    pub fn are_ready(&mut self, state: &NodeState, path: &Path, waiting_since: Time) -> bool {
        let (first, node_time) = (path.first(), self.oldest_usable(state, path));
        // The sender's rules tell whether the packet is a sidecar's own.
        let sender = state.pod_at(first.packet.sender()).and_then(|pod| pod.netns);
        sender.into_iter().for_each(|pod| _ = self.has_any(state, pod));
        // The rule that has translated or marked a packet inside its pod is in that pod's snapshot.
        let mut entries = path.events().filter(|event| event.netns == first.netns).filter_map(|event| event.conntrack);
        let is_changed = entries.any(|entry| entry.untranslated().dst != entry.reply.src) || first.mark != 0;
        // A pod's settings can keep it from answering ARP.
        let last = path.last();
        let silent = last.device.filter(|_| DropKind::at(last) == Some(DropKind::NeighbourUnresolved));
        let silent_pod =
            silent.and_then(|device| state.pod_behind(device).or(state.pod_at(last.packet.tuple.dst.address))?.netns);
        let mut has_pods = true;
        for pod in [first.netns.filter(|_| is_changed), silent_pod, path.last_netns()].into_iter().flatten() {
            has_pods &= pod == state.node.id || self.has_one_since(state, pod, first.time);
        }
        self.are_newer_than(state, None, node_time, waiting_since)
            && (has_pods || self.is_overdue(state, waiting_since))
    }

    /// For the node's snapshot: the time of the packet, or an earlier one at which the same failure was happening already.
    fn oldest_usable(&mut self, state: &NodeState, path: &Path) -> Time {
        let first = path.first();
        let ruleset = state.snapshot(state.node.id).and_then(|snapshot| snapshot.ruleset.value());
        let chains: usize = ruleset.iter().flat_map(|ruleset| &ruleset.tables).map(|table| table.chains.len()).sum();
        if chains < MANY_CHAINS {
            return first.time;
        }
        let age = (AGE_PER_CHAIN * chains as u32).min(LONGEST_AGE);
        if self.failures.len() >= MAX_FAILURES {
            self.failures.clear();
        }
        let since = self.failures.entry(path.failure_key()).or_insert(first.time);
        if first.time.since(*since) > age {
            *since = first.time;
        }
        first.time.min(*since)
    }

    /// Whether there is a recent snapshot with the qdisc that has held the packet, or one from after that. Asks if not.
    pub fn have_qdisc(&mut self, state: &NodeState, wait: &QueueWait, waiting_since: Time) -> bool {
        let is_recent = |snapshot: &&NetnsSnapshot| wait.enqueued.since(snapshot.time) < QDISC_AGE;
        state
            .snapshot(wait.netns)
            .filter(is_recent)
            .is_some_and(|snapshot| snapshot.holding_queue(wait.device).is_some())
            || self.are_newer_than(state, Some(wait.netns), wait.enqueued, waiting_since)
    }

    /// The same for the node and `pod`, after any time.
    pub fn are_newer_than(&mut self, state: &NodeState, pod: Option<NetnsId>, time: Time, waiting_since: Time) -> bool {
        let mut ready = !state.api_cache.is_worth_waiting_for(state.now);
        for netns in [Some(state.node.id), pod].into_iter().flatten() {
            ready &= self.has_one_since(state, netns, time);
        }
        ready || self.is_overdue(state, waiting_since)
    }

    fn is_overdue(&self, state: &NodeState, waiting_since: Time) -> bool {
        self.are_over || state.now.since(waiting_since) >= LONGEST_WAIT
    }

    /// Whether the namespace has a snapshot of any age. Asks if not.
    pub fn has_any(&mut self, state: &NodeState, netns: NetnsId) -> bool {
        self.has_one_since(state, netns, Time::default())
    }

    /// A namespace that is gone needs none.
    fn has_one_since(&mut self, state: &NodeState, netns: NetnsId, time: Time) -> bool {
        let taken = state.snapshot(netns).map(|snapshot| snapshot.time);
        if taken >= Some(time) || state.netns(netns).is_none() {
            return true;
        }
        let interval = if state.follows_all() { WHY_INTERVAL } else { INTERVAL };
        let is_free = |asked: &Time| taken >= Some(*asked) && state.now.since(*asked) >= interval;
        if self.asked.get(&netns).is_none_or(is_free) {
            self.asked.retain(|netns, _| state.netns(*netns).is_some());
            self.asked.insert(netns, state.now);
            self.requests.push(netns);
        }
        false
    }

    pub fn take_requests(&mut self) -> Vec<NetnsId> {
        std::mem::take(&mut self.requests)
    }
}
