//! The pod has no usable route to the target.

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Note, Task,
    case::{ProbeCase, Unsent},
};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("no-route", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let unsent = Unsent::of(case)?;
    let route = unsent.route.clone().filter(|route| route.device.is_none())?;
    let destination = unsent.attempt.target.address;
    let culprit = Culprit::MissingRoute { place: unsent.attempt.source.clone(), destination, device: None };
    Some(
        unsent
            .blame(culprit)
            .note(Note::RouteTried(route))
            .quick_fix(Task::RestorePodRoute(AddressFamily::of(destination))),
    )
}
