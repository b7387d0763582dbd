//! The pod has no usable route to the target.

use ipnet::IpNet;
use podpath_model::TableId;

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Edit, Note, Task,
    case::{ProbeCase, Unsent},
    expected::PodLeg,
};

pub static CAUSE: Cause =
    Cause { on_probe: Some(explain), on_pod_leg: Some(check), ..Cause::new("no-route", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let unsent = Unsent::of(case)?;
    let route = unsent.route.clone().filter(|route| route.winner().is_none())?;
    let destination = unsent.attempt.target.address;
    let culprit = Culprit::MissingRoute { place: unsent.attempt.source.clone(), destination, device: None };
    Some(
        unsent
            .blame(culprit)
            .note(Note::RouteTried(route))
            .quick_fix(Task::RestorePodRoute(AddressFamily::of(destination))),
    )
}

fn check(leg: &PodLeg) -> Option<Diagnosis> {
    let gateway = leg.expected_gateway().filter(|_| leg.outward_route().winner().is_none() && !leg.has_own_stack())?;
    let prefix = IpNet::new_assert(AddressFamily::of(gateway).anywhere(), 0);
    let restore = Edit::AddRoute { prefix, gateway: Some(gateway), device: leg.interface.into(), table: TableId::MAIN };
    let culprit = Culprit::MissingRoute { place: leg.pod.label(), destination: leg.end.dialled, device: None };
    Some(leg.blame(culprit).quick_fix(leg.in_pod(restore)))
}
