//! A blackhole, unreachable or prohibit route or rule won.

use super::{Cause, Class, misrouted, no_such_pod};
use crate::{
    AddressFamily, Culprit, Diagnosis, Task, Verdict,
    case::{Case, RoutingDrop},
    expected::{PodLeg, RemoteLeg},
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_pod_leg: Some(of_pod),
    on_remote_leg: Some(of_way_out),
    ..Cause::new("route-rejects", Class::Root)
};

fn explain(case: &Case) -> Option<Diagnosis> {
    let drop = RoutingDrop::of(case).filter(|drop| drop.onward.device.is_none() && drop.onward.winner().is_some())?;
    if no_such_pod::explain(case).is_some() {
        return None;
    }
    let diagnosis =
        Diagnosis::from_state(Verdict::Dropped, Culprit::route(case.place(), &drop.onward)).so(case.dropped());
    Some(diagnosis.quick_fix(Task::DeleteRejectingRoute(AddressFamily::of(drop.key.dst))))
}

fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    misrouted::pod_detour(leg).filter(misrouted::is_rejection)
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    misrouted::remote_detour(leg).filter(misrouted::is_rejection)
}
