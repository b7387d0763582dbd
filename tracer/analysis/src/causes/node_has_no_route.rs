//! The node has no route to the destination.

use podpath_model::NetnsSnapshot;

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Note, Task, Verdict,
    case::{Case, RoutingDrop},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("node-has-no-route", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let drop = RoutingDrop::of(case).filter(|drop| drop.onward.winner().is_none())?;
    let destination = drop.key.dst;
    let culprit = Culprit::MissingRoute { place: case.place(), destination, device: None };
    let diagnosis =
        Diagnosis::from_state(Verdict::Dropped, culprit).so(case.dropped()).note(Note::RouteTried(drop.onward));
    Some(if destination.is_ipv6() && ignores_advertisements(drop.snapshot) {
        diagnosis.note(Note::AdvertisementsIgnored).quick_fix(Task::AcceptRouterAdvertisements)
    } else {
        diagnosis.quick_fix(Task::RestoreNodeRoute(AddressFamily::of(destination)))
    })
}

/// A node that forwards takes router advertisements only where `accept_ra` is 2.
fn ignores_advertisements(snapshot: &NetnsSnapshot) -> bool {
    let mut sysctls = snapshot.sysctls.value().into_iter().flatten();
    let wants_them = sysctls.any(|(path, &value)| path.ends_with("/accept_ra") && !path.contains("/lo/") && value == 1);
    wants_them && snapshot.sysctl("ipv6/conf/all/forwarding") == Some(1)
}
