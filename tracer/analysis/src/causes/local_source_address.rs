//! A packet came in with one of the receiver's own addresses as its source.

use podpath_model::IfIndex;

use super::{Cause, Class};
use crate::{Confidence, Culprit, Device, Diagnosis, Task, Verdict, case::Case, flow::DropKind};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("local-source-address", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (state, last) = (case.state, case.last());
    let (source, _) = last.packet.wire_ends();
    let confidence = match case.drop_kind()? {
        DropKind::LocalSource => Confidence::Proven,
        // Older kernels have no reason for it. They test this before the reverse path.
        DropKind::InputRouting if source.is_ipv4() && state.netns(case.netns())?.owns(source) => Confidence::Inferred,
        _ => return None,
    };
    // A Service that has picked its caller should have masqueraded it.
    if case.flow.backend.is_some_and(|backend| backend.address == source) && case.flow.parties.service.is_some() {
        return None;
    }
    let ingress = last.ingress.filter(|&device| device != IfIndex::LOOPBACK)?;
    let device = Device::of(state, case.netns(), ingress);
    let culprit = Culprit::LocalSource { place: case.place(), source, device };
    Some(
        Diagnosis::new(Verdict::Dropped, confidence, culprit)
            .so(case.dropped())
            .quick_fix(Task::ForDrop(DropKind::LocalSource)),
    )
}
