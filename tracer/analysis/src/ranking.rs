//! Puts root causes above the failures that follow from them.

use crate::{Class, Conclusion, Finding, NextCheck, Verdict};

/// The lowest comes first.
pub fn rank(finding: &Finding) -> impl Ord + use<> {
    (finding.verdict == Verdict::Delivered, finding.verdict == Verdict::Unknown, finding.cause.class)
}

/// Orders a pod's checks together with the faults in the node's state that bear on them.
pub fn with_faults(pod: &str, checks: Vec<Conclusion>, faults: Vec<Finding>) -> Vec<Conclusion> {
    // Another pod's fault matters if a Service has lost its endpoints, since that pod may be one of them.
    let others_matter = checks.iter().any(|check| check.finding.cause.class == Class::Consequence);
    let mut all = Vec::new();
    for mut fault in faults {
        let is_own = fault.source == pod || fault.source == fault.node;
        let is_news =
            if is_own { checks.iter().all(|check| check.finding.cause != fault.cause) } else { others_matter };
        if !is_own {
            fault.advice.quick.push(NextCheck::Why { pod: fault.source.clone() }.into());
        }
        if is_news {
            all.push(Conclusion { flow: None, finding: fault });
        }
    }
    all.extend(checks);
    all.sort_by_key(|conclusion| rank(&conclusion.finding));
    all
}
