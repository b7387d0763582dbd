//! The packet left one node, and the other's records prove that it never arrived.

use super::{Cause, Class};
use crate::{Confidence, Diagnosis, Note, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("lost-between-nodes", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (absence, network) = (case.absence()?, case.network());
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Inferred, network.culprit())
        .note(Note::NeverReached { node: absence.node.to_owned(), device: case.device()? })
        .note(absence.others_pass.then_some(Note::OtherPacketsArrive))
        .quick_fix(case.network_task());
    Some(diagnosis)
}
