//! How long flows and their paths are kept.

use std::{cmp::Reverse, collections::hash_map::Entry, time::Duration};

use podpath_model::Time;

use super::Flows;
use crate::{
    flow::{Flow, FlowId, Path},
    prefetch::prefetch,
};

/// How long an idle flow is kept. A failing one outlasts a crashing pod's five-minute back-off.
const KEEP_HEALTHY: Duration = Duration::from_secs(60);
const KEEP_FAILED: Duration = Duration::from_secs(6 * 60);
const MAX_FLOWS: usize = 100_000;
/// Failed flows take more memory. Past this many, a tenth go: the oldest of the sources that have the most.
const MAX_FAILED_FLOWS: usize = 10_000;
/// Paths are most of a flow's memory. Beyond this many, healthy flows that have been idle this long give theirs up.
const MAX_WITH_PATHS: usize = 5_000;
const KEEP_PATHS: Duration = Duration::from_secs(2);
/// In a flood of new flows, two seconds would be all of them.
const FLOOD_WITH_PATHS: usize = 20_000;
const KEEP_PATHS_IN_FLOOD: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub(super) fn expiry(flow: &Flow) -> Time {
    flow.last_seen + if flow.has_had_trouble() { KEEP_FAILED } else { KEEP_HEALTHY }
}

impl Flows {
    pub(super) fn shed_paths(&mut self, now: Time) {
        /// Busy flows go to the back of the queue, and a few of them end the round.
        const MAX_PASSED_OVER: usize = 16;
        const LOOKAHEAD: usize = 4;
        let (mut passed_over, mut shed) = (0, Vec::new());
        while self.with_paths.len() > MAX_WITH_PATHS
            && passed_over < MAX_PASSED_OVER
            && let Some(id) = self.with_paths.pop_front()
        {
            self.with_paths.get(LOOKAHEAD).and_then(|&later| self.get(later)).into_iter().for_each(prefetch);
            let keep = if self.with_paths.len() > FLOOD_WITH_PATHS { KEEP_PATHS_IN_FLOOD } else { KEEP_PATHS };
            match self.flows.get_mut(&id).filter(|flow| !flow.has_had_trouble()) {
                Some(flow) if flow.is_waiting() || now.since(flow.last_seen) < keep => {
                    passed_over += 1;
                    self.with_paths.push_back(id);
                }
                Some(flow) => {
                    shed.extend(flow.request.path.take());
                    shed.extend(flow.reply.path.take());
                    flow.has_paths = false;
                    self.changed.push(id);
                }
                None => {}
            }
        }
        Path::drop_all(shed);
    }

    pub(super) fn expire(&mut self, now: Time) {
        self.prefetch_flows(self.expiries.appended_until(now));
        while let Some((due, id)) =
            self.expiries.pop_until(if self.flows.len() > MAX_FLOWS { Time(u64::MAX) } else { now })
        {
            match self.get(id).map(expiry) {
                Some(later) if later > due.max(now) => self.expiries.push((later, id)),
                _ => self.remove(id),
            }
        }
        if self.failed.len() > MAX_FAILED_FLOWS {
            self.thin_out_failures();
        }
        self.forget_keys();
        if now.since(self.last_sweep) >= SWEEP_INTERVAL {
            self.last_sweep = now;
            self.backends.forget_idle(now, KEEP_FAILED);
            self.losses.forget_old(now);
            self.servers.forget_idle(now, KEEP_FAILED);
            self.dormant.forget_old(now);
            self.dns.forget_old(now);
            self.siblings.forget_idle(now, KEEP_HEALTHY);
            self.tunnel_replies.retain(|_, time| now.since(*time) < KEEP_HEALTHY);
        }
    }

    fn remove(&mut self, id: FlowId) {
        let Some(flow) = self.flows.remove(&id) else { return };
        if flow.has_had_trouble() {
            self.failed.remove(&id);
        }
        self.dormant.keep(&flow);
        self.departed.push_back(flow);
    }

    /// In a pass of its own, so that the CPU can wait for several of these cold entries at once.
    fn forget_keys(&mut self) {
        for flow in &self.departed {
            for &hash in &flow.keys {
                // A newer flow may have taken the ports over.
                if let Entry::Occupied(entry) = self.by_ends.entry(hash)
                    && entry.get().0 == flow.id
                {
                    entry.remove();
                }
            }
        }
    }

    /// Evicts from the sources with the most failures, so that a port scan does not push out the one that matters.
    fn thin_out_failures(&mut self) {
        let age = |flow: &Flow| (flow.tuple.src.address, Reverse(flow.last_seen), flow.id);
        let mut failed: Vec<_> = self.failed.iter().filter_map(|&id| self.get(id)).map(age).collect();
        failed.sort_unstable();
        let by_source = failed.chunk_by(|a, b| a.0 == b.0);
        let mut ranked: Vec<_> =
            by_source.flat_map(|flows| flows.iter().enumerate().map(|(rank, &(_, age, id))| (rank, age, id))).collect();
        ranked.sort_unstable();
        ranked.into_iter().skip(MAX_FAILED_FLOWS * 9 / 10).for_each(|(.., id)| self.remove(id));
        // A port scan would otherwise leave six minutes of stale deadlines behind.
        self.expiries.retain(|id| self.flows.contains_key(&id));
    }
}
