//! One DNS query got no answer, while another to the same server did. The resolver waits out its timeout.

use super::{Cause, Class};
use crate::{
    Address, Confidence, Culprit, Diagnosis, Note, SymptomNote, SymptomTask, Task, Verdict, case::Case, flow::End,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("dns-query-lost", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (flow, path) = (case.flow, &case.failure.path);
    let end = case.unanswered_end().filter(|_| case.has_answers_beside())?;
    let server = Address::of(flow.tuple.dst, flow.tuple.protocol);
    let culprit = Culprit::DnsQuery { server, replica: flow.server(), record_type: path.dns()?.record_type };
    let diagnosis = Diagnosis::new(Verdict::Degraded, Confidence::Inferred, culprit)
        .note(Note::Symptom(SymptomNote::ResolverStalls));
    let diagnosis = match end {
        End::Arrived => {
            diagnosis.note(Note::Symptom(SymptomNote::QueryReachedServer)).quick_fix(Task::CheckDnsUpstream)
        }
        _ => diagnosis.quick_fix(Task::TraceThere(flow.destination().address)),
    };
    Some(diagnosis.quick_fix(Task::Symptom(SymptomTask::AskOneAtATime)))
}
