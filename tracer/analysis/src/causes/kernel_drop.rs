//! The kernel freed the packet, and no other cause says why.

use podpath_model::Point;

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Task,
    case::Case,
    flow::{DropDetails, DropKind, FailureKind},
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), wants_deep_probes: true, ..Cause::new("kernel-drop", Class::Unexplained) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let Point::Drop(site) = &case.last().point else { return None };
    if case.failure.kind != FailureKind::Dropped {
        return None;
    }
    let mut details = DropDetails::of(site);
    // A TTL that ran out has a cause of its own. The kernel gives the same reason for a header that it cannot parse.
    if details.kind == DropKind::Forwarding && site.reason.is_some() && case.last().packet.tunnel.is_none() {
        details.kind = DropKind::Malformed;
    }
    let culprit = Culprit::DropSite {
        place: case.place(),
        device: case.device(),
        drop_kind: details.kind,
        reason: details.reason.as_deref().map(str::to_owned),
        function: details.function.as_deref().map(str::to_owned),
    };
    let diagnosis = Diagnosis::new(case.verdict(), Confidence::Suspected, culprit);
    Some(diagnosis.note(case.error_reply()).quick_fix(Task::ForDrop(details.kind)))
}
