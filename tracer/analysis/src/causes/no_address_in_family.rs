//! The pod has no address of the target's family.

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Task,
    case::{ProbeCase, Unsent},
};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("no-address-in-family", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let unsent = Unsent::of(case).filter(|unsent| unsent.route.is_none())?;
    let family = AddressFamily::of(unsent.attempt.target.address);
    let culprit = Culprit::AddressFamily { pod: unsent.attempt.source.clone(), family };
    Some(unsent.blame(culprit).quick_fix(Task::UseOtherFamily(family)))
}
