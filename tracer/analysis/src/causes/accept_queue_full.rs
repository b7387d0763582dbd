//! The listener's process does not accept its connections, so the kernel ignores new ones.

use podpath_model::Protocol;

use super::{Cause, Class};
use crate::{
    Address, Confidence, Culprit, Diagnosis, Effect, Fact, Note, PermanentFix, Task, Verdict,
    case::{Case, Listeners},
    flow::End,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("accept-queue-full", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    if case.unanswered_end() != Some(End::Arrived) || case.flow.tuple.protocol != Protocol::Tcp {
        return None;
    }
    let listeners = Listeners::reached_by(case)?;
    // A queue is full when it holds more than its backlog, and any working listener can have one connection waiting.
    let listener = listeners.taking().filter(|listener| listener.queued > 1)?;
    // A full queue counts each SYN that it ignores. The last of them may have come after the counter was read.
    let ignored = u64::from(case.flow.tries(case.failure.direction).saturating_sub(1)).max(1);
    let &overflows = case.snapshot()?.listen_overflows.value().filter(|&&overflows| overflows >= ignored)?;
    let culprit = Culprit::AcceptQueue { place: case.place(), listener: Address::of(listener.endpoint, Protocol::Tcp) };
    let diagnosis = Diagnosis::new(Verdict::Dropped, Confidence::Inferred, culprit)
        .so(Effect::NewConnectionsIgnored)
        .note(Note::WaitingConnections(listener.queued))
        .quick_fix(Task::RestartOrScale)
        .permanent_fix(PermanentFix::RaiseBacklog)
        .inferred(Fact::ListenOverflows(overflows));
    Some(diagnosis)
}
