//! An encapsulated packet came in, and no tunnel of the node has its kind, port and VNI.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Effect, Note, PermanentFix, Task, Verdict, case::Case, datapaths::tunnel};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("tunnel-mismatch", Class::Root) };

const MAX_TUNNELS_LISTED: usize = 3;

fn explain(case: &Case) -> Option<Diagnosis> {
    let (receiver, outer) = tunnel::undelivered(case)?;
    if outer.encapsulation.is_encrypted() || tunnel::devices(receiver).any(|device| tunnel::takes(device, outer)) {
        return None;
    }
    let (place, peer) = (receiver.name.clone(), outer.src.address);
    let own = tunnel::devices(receiver).take(MAX_TUNNELS_LISTED).map(|device| (device.name.clone(), device.kind));
    let culprit = Culprit::TunnelSettings {
        place: place.clone(),
        peer,
        encapsulation: outer.encapsulation,
        port: outer.port(),
        vni: outer.vni,
    };
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, culprit)
        .so(Effect::Dropped { place })
        .note(Note::OwnTunnels(own.collect()))
        .quick_fix(Task::MatchTunnels { peer })
        .permanent_fix(PermanentFix::SameCniEverywhere);
    Some(diagnosis)
}
