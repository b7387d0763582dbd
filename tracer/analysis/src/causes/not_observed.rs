//! The packet was last seen on its way, or not at all, and no drop followed. This fits any failure, so it comes last.

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Note, Task,
    case::{Case, ProbeCase},
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_probe: Some(untraced),
    wants_deep_probes: true,
    ..Cause::new("not-observed", Class::Unexplained)
};

fn explain(case: &Case) -> Option<Diagnosis> {
    Some(Diagnosis::unknown(case.last_seen()).note(Note::NoDropFollowed).quick_fix(Task::LookForInterceptor))
}

fn untraced(_: &ProbeCase) -> Option<Diagnosis> {
    let diagnosis = Diagnosis::unknown(Culprit::Unknown { place: None, device: None });
    Some(diagnosis.note(Note::NoPacketSeen).quick_fix(Task::LookForInterceptorInPod))
}
