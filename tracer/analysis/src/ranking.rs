//! Puts root causes above the failures that follow from them.

use super::{
    Conclusion, Finding, Verdict,
    causes::{api::ENDPOINTS_NOT_READY, service::NO_ENDPOINTS},
    words::shell_word,
};

/// The lowest comes first. A Service loses its endpoints when its pods are cut off, and a failure without a named
/// cause is often another's effect.
pub fn rank(finding: &Finding) -> impl Ord + use<> {
    let (verdict, cause) = (finding.verdict, finding.cause);
    (
        verdict == Verdict::Delivered,
        verdict == Verdict::Unknown,
        [NO_ENDPOINTS, ENDPOINTS_NOT_READY].contains(&cause),
        cause.is_unnamed(),
    )
}

/// Orders a pod's checks together with the faults in the node's state that bear on them.
pub fn with_faults(pod: &str, checks: Vec<Conclusion>, faults: Vec<Finding>) -> Vec<Conclusion> {
    let has_cause = |cause| checks.iter().any(|check| check.finding.cause == cause);
    let if_news = |mut fault: Finding| {
        if fault.source == pod || fault.source == fault.node {
            return (!has_cause(fault.cause)).then_some(fault);
        }
        fault.fix.now.push(format!("podpath why {}", shell_word(&fault.source)));
        (has_cause(NO_ENDPOINTS) || has_cause(ENDPOINTS_NOT_READY)).then_some(fault)
    };
    let mut all: Vec<_> =
        faults.into_iter().filter_map(if_news).map(|finding| Conclusion { flow: None, finding }).collect();
    all.extend(checks);
    all.sort_by_key(|conclusion| rank(&conclusion.finding));
    all
}
