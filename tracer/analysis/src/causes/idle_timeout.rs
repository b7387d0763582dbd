//! A connection was idle, and its next packet was reset or got no answer. A NAT or a firewall has forgotten it.

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Note, SymptomNote, SymptomTask, Task, Verdict,
    case::{Case, SymptomCase},
    flow::{Flow, Pause, SymptomKind},
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(of_silence), on_symptom: Some(of_reset), ..Cause::new("idle-timeout", Class::Root) };

fn of_silence(case: &Case) -> Option<Diagnosis> {
    let pause = case.flow.unanswered_pause(case.failure.direction).filter(|_| case.vanished())?;
    // A path that is broken stops new connections too.
    if case.flows.siblings.has_stalled_since(case.flow, pause.start) {
        return None;
    }
    let others_work = case.flows.siblings.successes_since(case.flow, pause.end).is_some();
    let diagnosis = blame(case.flow, Verdict::Lost, pause, others_work);
    Some(diagnosis.note(Note::Symptom(SymptomNote::Idle { time: pause.into(), others_work })))
}

fn of_reset(case: &SymptomCase) -> Option<Diagnosis> {
    let SymptomKind::Reset(reset) = case.symptom else { return None };
    let pause = reset.pause?;
    let ttl = reset.server_ttl.filter(|_| reset.is_foreign()).map(|server| Note::ResetTtl { server, reset: reset.ttl });
    let diagnosis = blame(case.flow, Verdict::Refused, pause, reset.is_foreign());
    Some(diagnosis.note(Note::Symptom(SymptomNote::Idle { time: pause.into(), others_work: false })).note(ttl))
}

fn blame(flow: &Flow, verdict: Verdict, pause: Pause, is_backed: bool) -> Diagnosis {
    let confidence = if is_backed { Confidence::Inferred } else { Confidence::Suspected };
    let culprit = Culprit::IdleTimeout { from: flow.tuple.src.address, to: flow.destination().address };
    Diagnosis::new(verdict, confidence, culprit).quick_fix(Task::Symptom(SymptomTask::SendKeepAlives(pause.into())))
}
