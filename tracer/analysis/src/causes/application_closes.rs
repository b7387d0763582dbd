//! The server has accepted the connection, and ends it without a whole answer.

use podpath_model::WebFailure;

use super::{Cause, Class};
use crate::{
    ApplicationProblem, Confidence, Diagnosis, Note, Task, Verdict,
    case::{CheckCase, SymptomCase},
    flow::SymptomKind,
};

pub static CAUSE: Cause =
    Cause { on_check: Some(explain), on_symptom: Some(of_flow), ..Cause::new("application-closes", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (stage, problem) = match case.web_failure()? {
        (stage, WebFailure::Reset) => (stage, ApplicationProblem::Resets),
        (stage, WebFailure::Closed) => (stage, ApplicationProblem::Closes),
        _ => return None,
    };
    let mut diagnosis = case.blame_server(Verdict::Refused, stage, problem);
    // A reset that the trace lacks may have come from anywhere on the way.
    if problem == ApplicationProblem::Resets && case.landmarks().is_none_or(|landmarks| landmarks.reset.is_none()) {
        diagnosis.confidence = Confidence::Suspected;
        diagnosis.notes.retain(|note| !matches!(note, Note::NetworkIsFine));
    }
    Some(diagnosis.quick_fix(Task::ReadServerLog).quick_fix(Task::JoinMesh))
}

fn of_flow(case: &SymptomCase) -> Option<Diagnosis> {
    let SymptomKind::Reset(_) = case.symptom else { return None };
    let diagnosis = case.blame_server(Verdict::Refused, ApplicationProblem::Resets);
    Some(diagnosis.quick_fix(Task::ReadServerLog).quick_fix(Task::JoinMesh))
}
