//! The packet reached its pod or node, which neither answered nor dropped it.

use super::{Cause, Class};
use crate::{Diagnosis, Note, Task, case::Case, flow::End};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("no-answer", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    (case.unanswered_end()? == End::Arrived).then(|| {
        Diagnosis::unknown(case.last_seen()).note(Note::NeitherAnsweredNorDropped).quick_fix(Task::CheckProcess)
    })
}
