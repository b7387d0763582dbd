//! An encapsulated packet never reached the next node, and nothing else came through that tunnel either.

use super::{Cause, Class};
use crate::{Confidence, Diagnosis, Note, PermanentFix, Task, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("tunnel-blocked", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    if case.has_worked() {
        return None;
    }
    let absence = case.absence().filter(|absence| !absence.others_pass)?;
    let outer = case.last().packet.tunnel?;
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Inferred, case.network().culprit())
        .note(Note::NeverReached { node: absence.node.to_owned(), device: case.device()? })
        .note(case.encapsulated(outer))
        .quick_fix(Task::AllowTunnel(outer))
        .permanent_fix(PermanentFix::OpenTunnel(outer.protocol(), outer.port()));
    Some(diagnosis)
}
