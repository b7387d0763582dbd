//! The server's kernel has the request, and the process does not answer it.

use podpath_model::WebFailure;

use super::{Cause, Class};
use crate::{
    ApplicationProblem, Diagnosis, Note, SymptomNote, SymptomTask, Task, Verdict,
    case::{CheckCase, SymptomCase},
    flow::SymptomKind,
};

pub static CAUSE: Cause =
    Cause { on_check: Some(explain), on_symptom: Some(of_flow), ..Cause::new("application-hangs", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (stage, WebFailure::Silence { was_acknowledged: true }) = case.web_failure()? else { return None };
    Some(case.blame_server(Verdict::Lost, stage, ApplicationProblem::Hangs).quick_fix(Task::FindWhyItHangs))
}

fn of_flow(case: &SymptomCase) -> Option<Diagnosis> {
    let &SymptomKind::NoResponse { has_answered_others } = case.symptom else { return None };
    let verdict = if has_answered_others { Verdict::Lost } else { Verdict::Unknown };
    let diagnosis = case
        .blame_server(verdict, ApplicationProblem::Hangs)
        .note((!has_answered_others).then_some(Note::Symptom(SymptomNote::MayNeedNoResponse)))
        .note((!case.is_server_here()).then_some(Note::Symptom(SymptomNote::OrRepliesAreLost)));
    Some(diagnosis.quick_fix(Task::Symptom(SymptomTask::FindWhyItIsSlow)))
}
