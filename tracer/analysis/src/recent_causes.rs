//! Remembers what has just explained a drop. A rule that is removed a moment after it has dropped packets is in no later
//! snapshot, and those drops would seem to have another cause than the ones before.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use podpath_model::Time;

use crate::{
    Class, Confidence, Culprit, Diagnosis, Finding,
    flow::{FailureKey, Path},
};

/// Snapshots are a second apart.
const LASTS: Duration = Duration::from_secs(2);
const MAX_FAILURES: usize = 1000;

#[derive(Default)]
pub struct RecentCauses(HashMap<FailureKey, (Time, Arc<Finding>)>);

impl RecentCauses {
    /// Takes the finding about this dropped packet, and returns the one to give.
    pub fn complete(&mut self, mut finding: Finding, path: &Path) -> Arc<Finding> {
        let (key, time) = (path.failure_key(), path.first().time);
        if matches!(finding.culprit, Culprit::DropSite { .. })
            && let Some((_, earlier)) = self.0.get(&key).filter(|(explained, _)| time.since(*explained) < LASTS)
        {
            let Finding { cause, culprit, effect, notes, advice, .. } = Finding::clone(earlier);
            let diagnosis = Diagnosis::new(finding.verdict, earlier.confidence.min(Confidence::Inferred), culprit);
            finding.replace_cause(cause, Diagnosis { effect, notes, advice, ..diagnosis });
            return finding.into();
        }
        let finding = Arc::new(finding);
        if finding.cause.class == Class::Root {
            if self.0.len() >= MAX_FAILURES {
                self.0.clear();
            }
            self.0.insert(key, (time, finding.clone()));
        }
        finding
    }
}
