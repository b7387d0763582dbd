//! No answer was seen, but podpath could have missed an answer or a drop.

use super::{Cause, Class};
use crate::{
    Diagnosis, Note, Task,
    case::{Case, Silence},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("incomplete-trace", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let gap = match case.silence()? {
        Silence::EventsLost => Note::LostEvents(case.state.gaps.lost_events),
        Silence::ProbeMissing(probe) => Note::MissingProbe(probe),
        Silence::NotFollowed => {
            return Some(Diagnosis::unknown(case.last_seen()).note(Note::NotFollowed).quick_fix(Task::FollowAlways));
        }
        Silence::Failure | Silence::Allowed => return None,
    };
    Some(Diagnosis::unknown(case.last_seen()).note(gap).quick_fix(Task::TraceLess))
}
