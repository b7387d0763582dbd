//! The socket call failed, although the pod has an address and a route.

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Note, Task, Verdict,
    case::{ProbeCase, Unsent},
};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("connect-failed", Class::Unexplained) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let unsent = Unsent::of(case)?;
    let culprit = Culprit::SocketError { place: unsent.attempt.source.clone(), error: unsent.error.to_owned() };
    let diagnosis = Diagnosis::new(Verdict::NoPath, Confidence::Suspected, culprit).note(Note::HasAddressAndRoute);
    Some(diagnosis.quick_fix(Task::LookForSocketFilter))
}
