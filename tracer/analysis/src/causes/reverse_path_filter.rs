//! `rp_filter` dropped the packet, because the way back to its source is not the device that it came in by.

use podpath_model::{IfIndex, RouteKey};

use super::{Cause, Class};
use crate::{
    AddressFamily, Culprit, Diagnosis, Edit, Effect, Note, PermanentFix, QuickFix, Task, Verdict,
    case::{Case, RoutingDrop, on_node},
    names::sysctl_name,
    route::Router,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("reverse-path-filter", Class::Root) };

const STRICT: i64 = 1;
const LOOSE: i64 = 2;

fn explain(case: &Case) -> Option<Diagnosis> {
    let drop = RoutingDrop::of(case).filter(|drop| drop.key.src.is_ipv4())?;
    let path_of = |device: &str| format!("ipv4/conf/{device}/rp_filter");
    // The kernel takes the higher of the two settings, and asks for the way back without the mark.
    let settings = [path_of("all"), path_of(&drop.entry.name)].into_iter();
    let (value, path) =
        settings.filter_map(|path| Some((drop.snapshot.sysctl(&path)?, path))).max_by_key(|(value, _)| *value)?;
    let key = RouteKey { src: drop.key.dst, dst: drop.key.src, mark: 0, ingress: IfIndex::LOOPBACK };
    let back = Router::for_packet(&case.state.node, key, case.last().packet.tuple).inferred();
    let fails = match value {
        STRICT => back.device.as_ref() != Some(&drop.entry),
        LOOSE => back.device.is_none(),
        _ => false,
    };
    if !fails {
        return None;
    }
    // Even a loose filter needs some route back.
    let quick_fix: QuickFix = match back.device {
        Some(_) => {
            on_node(case.state, Edit::SetSysctl { name: sysctl_name(&path_of(&drop.entry.name)), value: LOOSE }).into()
        }
        None => Task::RestoreNodeRoute(AddressFamily::Ipv4).into(),
    };
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, Culprit::Sysctl { name: sysctl_name(&path), value })
        .so(Effect::FailedReversePath { entry: drop.entry })
        .note(Note::RouteBack { source: drop.key.src, route: back })
        .quick_fix(quick_fix)
        .permanent_fix(PermanentFix::KeepLooseReversePath);
    Some(diagnosis)
}
