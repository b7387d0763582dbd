//! `rp_filter` dropped the packet, because the way back to its source is not the device that it came in by.

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Edit, Effect, Note, PermanentFix, QuickFix, Task, Verdict,
    case::{Case, RoutingDrop, on_node},
    names::sysctl_name,
    route::{self, FailedReversePath, LOOSE_REVERSE_PATH},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("reverse-path-filter", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let drop = RoutingDrop::of(case)?;
    let FailedReversePath { path, value, way_back } =
        route::failed_reverse_path(&case.state.node, drop.snapshot, drop.key, case.last().packet.tuple)?;
    // Even a loose filter needs some route back.
    let quick_fix: QuickFix = match way_back.device {
        Some(_) => {
            let name = sysctl_name(&format!("ipv4/conf/{}/rp_filter", drop.entry));
            on_node(case.state, Edit::SetSysctl { name, value: LOOSE_REVERSE_PATH }).into()
        }
        None => Task::RestoreNodeRoute(AddressFamily::Ipv4).into(),
    };
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, Culprit::Sysctl { name: sysctl_name(&path), value })
        .so(Effect::FailedReversePath { entry: drop.entry })
        .note(Note::RouteBack { source: drop.key.src, route: way_back })
        .quick_fix(quick_fix)
        .permanent_fix(PermanentFix::KeepLooseReversePath);
    Some(diagnosis)
}
