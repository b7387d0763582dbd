//! A blackhole, unreachable or prohibit route or rule won.

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Task, Verdict,
    case::{Case, RoutingDrop},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("route-rejects", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let drop = RoutingDrop::of(case).filter(|drop| drop.onward.device.is_none() && drop.onward.winner().is_some())?;
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, Culprit::route(&drop.onward)).so(case.dropped());
    Some(diagnosis.quick_fix(Task::DeleteRejectingRoute(AddressFamily::of(drop.key.dst))))
}
