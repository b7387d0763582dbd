//! A reset ended the connection, and its TTL shows that it did not come from as far as the server.

use podpath_model::{WebFailure, WebStage};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Note, Task, Verdict,
    case::{CheckCase, SymptomCase},
    flow::SymptomKind,
};

pub static CAUSE: Cause =
    Cause { on_check: Some(explain), on_symptom: Some(of_flow), ..Cause::new("reset-on-the-way", Class::Root) };

fn explain(case: &CheckCase) -> Option<Diagnosis> {
    let (stage, WebFailure::Reset) = case.web_failure()? else { return None };
    let landmarks = case.landmarks()?;
    let (server, reset) = (landmarks.reply.as_ref()?.first().packet.ttl, landmarks.reset.as_ref()?.first().packet.ttl);
    let confidence = match server.abs_diff(reset) {
        0 => return None,
        // Two ways from one server can differ by a hop.
        1 => Confidence::Suspected,
        _ => Confidence::Inferred,
    };
    let culprit = Culprit::Middlebox { from: case.flow?.tuple.src.address, to: case.server.address.ip, stage };
    Some(blame(culprit, confidence, server, reset))
}

fn of_flow(case: &SymptomCase) -> Option<Diagnosis> {
    let SymptomKind::Reset(reset) = case.symptom else { return None };
    let server = reset.server_ttl.filter(|_| reset.is_foreign())?;
    let stage = if case.flow.reply.counts.first_data.is_some() { WebStage::Body } else { WebStage::Response };
    let culprit = Culprit::Middlebox { from: case.flow.tuple.src.address, to: case.flow.destination().address, stage };
    Some(blame(culprit, Confidence::Inferred, server, reset.ttl))
}

fn blame(culprit: Culprit, confidence: Confidence, server: u8, reset: u8) -> Diagnosis {
    let diagnosis = Diagnosis::new(Verdict::Refused, confidence, culprit);
    diagnosis.note(Note::ResetTtl { server, reset }).quick_fix(Task::FindMiddlebox)
}
