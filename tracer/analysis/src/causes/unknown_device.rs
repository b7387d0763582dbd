//! The packet was handed to a device that podpath cannot follow it through, and nothing came back.

use super::{Cause, Class};
use crate::{Diagnosis, Note, Task, case::Case, flow::End};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("unknown-device", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let device = case.device().filter(|_| case.unanswered_end() == Some(End::Unfollowed))?;
    Some(Diagnosis::unknown(case.last_seen()).note(Note::CannotFollow).quick_fix(Task::InspectDevice(device)))
}
