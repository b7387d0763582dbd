//! Success for each backend of a Service, so that one bad endpoint stands out.

use std::time::Duration;

use foldhash::HashMap;
use podpath_model::{Endpoint, Protocol, Time};
use serde::Serialize;

use super::{Flow, Health};

/// A finding lists no more than this many, the worst first.
const MAX_LISTED: usize = 8;

/// Counts connections. One that fails and then gets through counts as both.
#[derive(Clone, Debug, Serialize)]
pub struct BackendCounts {
    #[serde(serialize_with = "crate::finding::as_text")]
    pub address: Endpoint,
    pub answered: u64,
    pub failed: u64,
    #[serde(skip)]
    last_used: Time,
}

#[derive(Default)]
pub struct Backends(HashMap<(Protocol, Endpoint), HashMap<Endpoint, BackendCounts>>);

impl Backends {
    pub fn note(&mut self, flow: &mut Flow) {
        let Some(backend) = flow.backend else { return };
        let is_answered = (flow.reply.path.is_some() || flow.summed.is_some())
            && flow.health() != Health::Failing
            && flow.active_failure().is_none();
        let (was_answered, had_failed) = flow.counted_as;
        flow.counted_as =
            (was_answered || is_answered, had_failed || flow.failure.is_some() || flow.health() == Health::Failing);
        if flow.counted_as == (was_answered, had_failed) && flow.active_failure().is_none() {
            return;
        }
        let of_service = self.0.entry((flow.tuple.protocol, flow.tuple.dst)).or_default();
        let counts = of_service.entry(backend).or_insert_with(|| BackendCounts {
            address: backend,
            answered: 0,
            failed: 0,
            last_used: flow.last_seen,
        });
        counts.answered += flow.connections() * u64::from(flow.counted_as.0 && !was_answered);
        counts.failed += u64::from(flow.counted_as.1 && !had_failed);
        counts.last_used = counts.last_used.max(flow.last_seen);
    }

    /// Empty unless there are several to compare.
    pub fn counts(&self, flow: &Flow) -> Vec<BackendCounts> {
        let of_service = self.0.get(&(flow.tuple.protocol, flow.tuple.dst)).filter(|of_service| of_service.len() > 1);
        let mut of_service: Vec<_> = of_service.into_iter().flat_map(HashMap::values).collect();
        of_service.sort_by_key(|&counts| (std::cmp::Reverse(counts.failed), &counts.address));
        of_service.into_iter().take(MAX_LISTED).cloned().collect()
    }

    pub fn forget_idle(&mut self, now: Time, after: Duration) {
        self.0.retain(|_, of_service| {
            of_service.retain(|_, counts| now.since(counts.last_used) < after);
            !of_service.is_empty()
        });
    }
}
