//! A route sent the packet to a dummy device, which discards it without a trace.

use podpath_model::Role;

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Note, Task, Verdict, case::Case, flow::End};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("routed-to-dummy", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let device = case.device().filter(|_| case.failure.path.end == End::Unfollowed)?;
    if case.state.role(case.netns(), device.index)? != Role::Dummy {
        return None;
    }
    let route = case.hops.iter().rev().find_map(|hop| hop.route()).filter(|route| route.leaves_by(device.index))?;
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, Culprit::route(case.place(), route))
        .note(Note::DummyDiscards(device.clone()))
        .quick_fix(Task::RouteAwayFrom(device));
    Some(diagnosis)
}
