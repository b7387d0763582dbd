//! Puts root causes above the failures that follow from them.

use super::{Finding, Verdict, causes::service::NO_ENDPOINTS};

/// Orders a pod's checks together with the faults in the node's state that bear on them.
pub fn rank(pod: &str, checks: Vec<Finding>, faults: Vec<Finding>) -> Vec<Finding> {
    // A Service loses its endpoints when its pods are cut off, and those may be on this node.
    let lacks_endpoints = checks.iter().any(|check| check.cause == NO_ENDPOINTS);
    let is_news = |fault: &Finding| {
        let is_own = fault.source == pod || fault.source == fault.node;
        if is_own { checks.iter().all(|check| check.cause != fault.cause) } else { lacks_endpoints }
    };
    let mut findings: Vec<_> = faults.into_iter().filter(is_news).collect();
    for fault in findings.iter_mut().filter(|fault| fault.source != pod && fault.source != fault.node) {
        fault.fix.now.push(format!("podpath why {}", super::words::shell_word(&fault.source)));
    }
    findings.extend(checks);
    findings.sort_by_key(|finding| {
        (finding.verdict == Verdict::Delivered, finding.verdict == Verdict::Unknown, finding.cause == NO_ENDPOINTS)
    });
    findings
}
