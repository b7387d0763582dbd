//! A blackhole, unreachable or prohibit route or rule won.

use super::{Cause, Class, misrouted, no_such_pod};
use crate::{
    AddressFamily, Culprit, Diagnosis, Task, Verdict,
    case::{Case, ProbeCase, RoutingDrop, Unsent},
    expected::{PodLeg, RemoteLeg},
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_probe: Some(of_call),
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

fn of_call(case: &ProbeCase) -> Option<Diagnosis> {
    let unsent = Unsent::of(case)?;
    let route = unsent.route.as_ref().filter(|route| route.device.is_none() && route.winner().is_some())?;
    let family = AddressFamily::of(unsent.attempt.target.address);
    Some(
        unsent
            .blame(Culprit::route(unsent.attempt.source.clone(), route))
            .quick_fix(Task::DeleteRejectingRoute(family)),
    )
}

fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    misrouted::pod_detour(leg).filter(misrouted::is_rejection)
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    misrouted::remote_detour(leg).filter(misrouted::is_rejection)
}
