//! One end has stopped reading, so its kernel tells the other to stop sending.

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Note, SymptomTask, Task, Verdict,
    case::SymptomCase,
    flow::{Direction, SymptomKind},
};

pub static CAUSE: Cause = Cause { on_symptom: Some(explain), ..Cause::new("zero-window", Class::Root) };

fn explain(case: &SymptomCase) -> Option<Diagnosis> {
    let receiver = match case.symptom {
        SymptomKind::ZeroWindow(Direction::Request) => case.flow.source_name(case.state),
        SymptomKind::ZeroWindow(Direction::Reply) => case.flow.server().to_string(),
        _ => return None,
    };
    let diagnosis = Diagnosis::new(Verdict::Degraded, Confidence::Proven, Culprit::ReceiveWindow { receiver });
    Some(diagnosis.note(Note::NetworkIsFine).quick_fix(Task::Symptom(SymptomTask::FindWhyItDoesNotRead)))
}
