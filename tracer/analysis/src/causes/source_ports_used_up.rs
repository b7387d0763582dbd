//! The pod has no free source port for another connection to this target.

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, PermanentFix, Task,
    case::{ProbeCase, Unsent},
};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("source-ports-used-up", Class::Root) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    // Neither `bind` nor `connect` has found a port, and the pod has an address to send from.
    let unsent = Unsent::of(case).filter(|unsent| unsent.attempt.local_port == 0 && unsent.route.is_some())?;
    let diagnosis = unsent.blame(Culprit::SourcePorts { place: unsent.attempt.source.clone() });
    Some(diagnosis.quick_fix(Task::FreeSourcePorts).permanent_fix(PermanentFix::ReuseConnections))
}
