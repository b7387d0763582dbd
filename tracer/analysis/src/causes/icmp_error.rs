//! An ICMP error came back.

use podpath_model::{AttemptStart, SocketError, SocketOutcome};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Fact, Note, Task, Verdict,
    case::{Case, ProbeCase},
    names::host_name,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_probe: Some(untraced), ..Cause::new("icmp-error", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let error = case.refusal().filter(|packet| packet.segment().is_none())?;
    let culprit = Culprit::Refusal { by: host_name(case.state, error.sender()) };
    let diagnosis = Diagnosis::new(Verdict::Refused, Confidence::Inferred, culprit);
    Some(diagnosis.quick_fix(Task::CheckRefusingHost).observed(Fact::ErrorReplyFrom(error.sender())))
}

fn untraced(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::Untraced { attempt, outcome: SocketOutcome::Failed(error), .. } = case else { return None };
    (!error.was_refused).then(|| from_socket(attempt, error))
}

/// The socket got an error, and podpath did not see the packet that brought it.
pub fn from_socket(attempt: &AttemptStart, error: &SocketError) -> Diagnosis {
    let culprit = Culprit::SocketError { place: attempt.source.clone(), error: error.message.clone() };
    Diagnosis::new(Verdict::Refused, Confidence::Suspected, culprit)
        .note(Note::NoErrorReplySeen)
        .quick_fix(if error.was_refused { Task::CheckListener } else { Task::LookForInterceptorInPod })
}
