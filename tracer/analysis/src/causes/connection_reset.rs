//! The SYN was answered by a reset.

use podpath_model::SocketOutcome;

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Fact, Task, Verdict,
    case::{Case, ProbeCase},
    names::host_name,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_probe: Some(untraced), ..Cause::new("connection-reset", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let reset = case.refusal().filter(|packet| packet.segment().is_some())?;
    let culprit = Culprit::Refusal { by: host_name(case.state, reset.sender()) };
    let diagnosis = Diagnosis::new(Verdict::Refused, Confidence::Inferred, culprit);
    Some(diagnosis.quick_fix(Task::CheckListener).observed(Fact::ErrorReplyFrom(reset.sender())))
}

fn untraced(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Untraced { attempt, outcome: SocketOutcome::Failed(error), .. } = case else { return None };
    error.was_refused.then(|| super::icmp_error::from_socket(attempt, error))
}
