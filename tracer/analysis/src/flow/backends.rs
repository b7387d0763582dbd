//! Success for each backend of a Service, so that one bad endpoint stands out.

use std::{fmt, time::Duration};

use foldhash::HashMap;
use podpath_model::{Endpoint, Protocol, Time};
use serde::Serialize;

use super::Flow;

/// A finding lists no more than this many, the worst first.
const MAX_LISTED: usize = 8;

/// Counts connections. One that fails and then gets through counts as both.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Score {
    pub address: String,
    pub answered: u64,
    pub failed: u64,
    #[serde(skip)]
    last_used: Time,
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {} failed, {} answered", self.address, self.failed, self.answered)
    }
}

#[derive(Default)]
pub struct Backends(HashMap<(Protocol, Endpoint), HashMap<Endpoint, Score>>);

impl Backends {
    pub fn note(&mut self, flow: &mut Flow) {
        let Some(backend) = flow.backend else { return };
        let is_answered = flow.reply.path.is_some() && flow.active_failure().is_none();
        let (was_answered, had_failed) = flow.scored;
        flow.scored = (was_answered || is_answered, flow.failure.is_some());
        if flow.scored == (was_answered, had_failed) && flow.active_failure().is_none() {
            return;
        }
        let scores = self.0.entry((flow.tuple.protocol, flow.tuple.dst)).or_default();
        let score = scores.entry(backend).or_insert_with(|| Score { address: backend.to_string(), ..Score::default() });
        score.answered += u64::from(flow.scored.0 && !was_answered);
        score.failed += u64::from(flow.scored.1 && !had_failed);
        score.last_used = score.last_used.max(flow.last_seen);
    }

    /// Empty unless there are several to compare.
    pub fn scores(&self, flow: &Flow) -> Vec<Score> {
        let scores = self.0.get(&(flow.tuple.protocol, flow.tuple.dst)).filter(|scores| scores.len() > 1);
        let mut scores: Vec<_> = scores.into_iter().flat_map(HashMap::values).collect();
        scores.sort_by_key(|&score| (std::cmp::Reverse(score.failed), &score.address));
        scores.into_iter().take(MAX_LISTED).cloned().collect()
    }

    pub fn forget_idle(&mut self, now: Time, after: Duration) {
        self.0.retain(|_, scores| {
            scores.retain(|_, score| now.since(score.last_used) < after);
            !scores.is_empty()
        });
    }
}
