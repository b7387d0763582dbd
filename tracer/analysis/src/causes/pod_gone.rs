//! The pod was deleted while `why` was connecting from it, so what became of the connection says nothing.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Note, Task, case::ProbeCase};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("pod-gone", Class::Consequence) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let ProbeCase::PodGone = case else { return None };
    let diagnosis = Diagnosis::unknown(Culprit::Unknown { place: None, device: None });
    Some(diagnosis.note(Note::PodGone).quick_fix(Task::AskFromAnotherPod))
}
