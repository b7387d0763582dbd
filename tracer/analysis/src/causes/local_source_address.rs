//! A packet came in with one of the receiver's own addresses as its source.

use podpath_model::{IfIndex, PacketEvent, Point};

use super::{Cause, Class};
use crate::{Confidence, Culprit, Device, Diagnosis, Note, Task, Verdict, case::Case, flow::DropKind};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("local-source-address", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    dropped(case).or_else(|| sent_back(case))
}

fn dropped(case: &Case) -> Option<Diagnosis> {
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
    let is_departure = |event: &&PacketEvent| matches!(event.point, Point::Transmit(_)) && state.is_at_uplink(event);
    let departure = case.failure.path.events().find(is_departure);
    Some(
        Diagnosis::new(Verdict::Dropped, confidence, culprit)
            .so(case.dropped())
            .note(departure.map(|event| Note::SentBackBy(event.packet.tuple.dst.address)))
            .quick_fix(Task::ForDrop(DropKind::LocalSource)),
    )
}

/// A load balancer changes the destination, so the packet that it sends back is seldom known to be the same one.
fn sent_back(case: &Case) -> Option<Diagnosis> {
    let sent = case.last().packet.tuple;
    let returned = case.flows.get(case.flows.siblings.returned_from(sent.protocol, sent.src)?)?;
    let failure = returned.failure.as_ref()?;
    let is_same_packet = returned.first_seq == case.flow.first_seq && returned.last_seen >= case.flow.first_seen;
    if !case.vanished() || !is_same_packet {
        return None;
    }
    let diagnosis = dropped(&Case::new(case.state, case.flows, returned, failure))?;
    Some(diagnosis.note(Note::SentBackBy(sent.dst.address)))
}
