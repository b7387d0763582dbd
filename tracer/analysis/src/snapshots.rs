//! Makes a finding wait for the costly state of the namespaces it is about.

use std::time::Duration;

use foldhash::HashMap;
use podpath_model::{NetnsId, NodeState, Time};

use crate::flow::Path;

/// A namespace is inspected at most this often, however much fails.
const INTERVAL: Duration = Duration::from_secs(1);
/// After this long a finding makes do without.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct SnapshotRequests {
    asked: HashMap<NetnsId, Time>,
    requests: Vec<NetnsId>,
}

impl SnapshotRequests {
    /// Whether the node and the path's last namespace were inspected after the packet was sent. Asks for them if not.
    pub fn are_ready(&mut self, state: &NodeState, path: &Path, waiting_since: Time) -> bool {
        let mut ready = !state.api_cache.is_worth_waiting_for(state.now);
        for netns in
            [Some(state.node.id), path.last_netns()].into_iter().flatten().filter(|&netns| state.netns(netns).is_some())
        {
            let inspected = state.snapshot(netns).map(|snapshot| snapshot.time);
            if inspected >= Some(path.first().time) {
                continue;
            }
            ready = false;
            let is_free = |asked: &Time| inspected >= Some(*asked) && state.now.since(*asked) >= INTERVAL;
            if self.asked.get(&netns).is_none_or(is_free) {
                self.asked.retain(|netns, _| state.netns(*netns).is_some());
                self.asked.insert(netns, state.now);
                self.requests.push(netns);
            }
        }
        ready || state.now.since(waiting_since) >= LONGEST_WAIT
    }

    pub fn take_requests(&mut self) -> Vec<NetnsId> {
        std::mem::take(&mut self.requests)
    }
}
