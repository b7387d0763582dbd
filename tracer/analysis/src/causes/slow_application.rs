//! The server takes long over its responses, while its kernel answers at once.

use super::{Cause, Class};
use crate::{
    ApplicationProblem, Confidence, Diagnosis, Note, SymptomNote, SymptomTask, Task, Verdict, case::SymptomCase,
    flow::SymptomKind,
};

pub static CAUSE: Cause = Cause { on_symptom: Some(explain), ..Cause::new("slow-application", Class::Root) };

fn explain(case: &SymptomCase) -> Option<Diagnosis> {
    let SymptomKind::SlowResponse(_) = case.symptom else { return None };
    // The handshake has taken the same way, so it shows the network's share wherever the server is.
    let diagnosis = Diagnosis {
        confidence: Confidence::Inferred,
        ..case.blame_server(Verdict::Degraded, ApplicationProblem::Slow)
    };
    let round_trip = case.flow.round_trip().map(|time| Note::Symptom(SymptomNote::RoundTrip(time)));
    Some(diagnosis.note(round_trip).quick_fix(Task::Symptom(SymptomTask::FindWhyItIsSlow)))
}
