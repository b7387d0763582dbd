//! No UDP reply came, and none had to.

use super::{Cause, Class};
use crate::{
    Diagnosis, Note, Task,
    case::{Case, Silence},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("udp-silence", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    (case.silence()? == Silence::Allowed)
        .then(|| Diagnosis::unknown(case.last_seen()).note(Note::UdpMayNeverReply).quick_fix(Task::CheckReceiver))
}
