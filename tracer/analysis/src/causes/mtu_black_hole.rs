//! A packet vanished that was larger than any that got through: on its connection, or to the next node.

use podpath_model::{NEARLY_ALWAYS_FITS, WayBack};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Fact, Note, PermanentFix, SymptomNote, SymptomTask, Task, Verdict,
    case::{Case, CheckCase},
    names::host_name,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_check: Some(of_way_back), ..Cause::new("mtu-black-hole", Class::Root) };

/// Every link carries packets of this length.
const ALWAYS_FITS: u32 = 576;

fn explain(case: &Case) -> Option<Diagnosis> {
    measured(case).or_else(|| between_nodes(case)).or_else(|| of_first_large_packet(case))
}

/// `why` has searched for the largest size that passes.
fn measured(case: &Case) -> Option<Diagnosis> {
    let (fits, device) = (case.largest_passed.filter(|_| case.vanished())?, case.device()?);
    let packet = &case.last().packet;
    let (_, far_end) = packet.wire_ends();
    let (mtu, overhead) =
        (case.state.link(case.netns(), device.index)?.mtu, packet.wire_length().saturating_sub(packet.length));
    let largest_passed = fits.saturating_add(overhead);
    let culprit = Culprit::PathMtu { to: host_name(case.state, far_end), device, mtu };
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Inferred, culprit)
        .note(Note::Sizes { largest_passed, smallest_lost: largest_passed.saturating_add(1) })
        .quick_fix(Task::FitPathMtu(fits))
        .quick_fix(Task::TraceThere(far_end))
        .permanent_fix(PermanentFix::SameMtuEverywhere);
    Some(diagnosis)
}

fn of_way_back(case: &CheckCase) -> Option<Diagnosis> {
    let (size, WayBack::EchoLost) = case.checks.size?.way_back? else { return None };
    let reply = case.landmarks()?.reply.as_ref()?.first();
    let (uplink, (far_end, _)) = (case.state.link(reply.netns?, reply.device?)?, reply.packet.wire_ends());
    let culprit = Culprit::PathMtu { to: host_name(case.state, far_end), device: uplink.into(), mtu: uplink.mtu };
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Inferred, culprit).note(Note::EchoLost(size));
    Some(diagnosis.quick_fix(Task::CheckMtuBack).permanent_fix(PermanentFix::SameMtuEverywhere))
}

fn between_nodes(case: &Case) -> Option<Diagnosis> {
    let (absence, device) = (case.absence()?, case.device()?);
    let mtu = case.state.link(case.netns(), device.index)?.mtu;
    let smallest_lost = case.last().packet.wire_length().min(mtu);
    let largest_passed =
        absence.largest_passed.filter(|&passed| passed < smallest_lost && smallest_lost > ALWAYS_FITS)?;
    // A network that was cut after the handshake also passes small packets first and loses larger ones later.
    let is_large = smallest_lost > NEARLY_ALWAYS_FITS;
    if !is_large && !absence.others_pass {
        return None;
    }
    let confidence = if is_large { Confidence::Inferred } else { Confidence::Suspected };
    let to = absence.node.to_owned();
    let diagnosis =
        Diagnosis::new(Verdict::Lost, confidence, Culprit::PathMtu { to: to.clone(), device: device.clone(), mtu })
            .note(Note::Sizes { largest_passed, smallest_lost })
            .note((!absence.others_pass).then_some(Note::MayBeCut))
            .observed(Fact::LargestArrival { node: to.clone(), bytes: largest_passed })
            .quick_fix(Task::FindPathMtu { device, to, largest_passed, smallest_lost })
            .permanent_fix(PermanentFix::SameMtuEverywhere);
    Some(diagnosis)
}

/// A connection has stalled at its first large packet. Loss by chance would let one of the retransmissions through.
fn of_first_large_packet(case: &Case) -> Option<Diagnosis> {
    let (flow, packet, direction) = (case.flow, &case.last().packet, case.failure.direction);
    let first_large =
        flow.side(direction).first_large_seq.filter(|_| flow.first_seq.is_some() && flow.landmarks.is_none())?;
    let device = case.device().filter(|_| case.vanished() && case.far_node.is_none())?;
    let mtu = case.state.link(case.netns(), device.index)?.mtu;
    let size = packet.wire_length().min(mtu);
    if packet.segment()?.seq != first_large
        || size <= NEARLY_ALWAYS_FITS
        || case.flows.siblings.has_stalled_since(flow, flow.first_seen)
    {
        return None;
    }
    let is_heard_since = flow.side(direction.opposite()).last_packet > Some(case.failure.path.first().time);
    let small_ones_pass = is_heard_since || case.others_answered().is_some();
    let confidence = if small_ones_pass { Confidence::Inferred } else { Confidence::Suspected };
    let culprit = Culprit::PathMtu { to: host_name(case.state, packet.wire_ends().1), device, mtu };
    let diagnosis = Diagnosis::new(Verdict::Lost, confidence, culprit)
        .note(Note::Symptom(SymptomNote::OnlyLargeStalls(size)))
        .note((!small_ones_pass).then_some(Note::MayBeCut))
        .quick_fix(Task::Symptom(SymptomTask::MeasurePathMtu));
    Some(diagnosis.permanent_fix(PermanentFix::SameMtuEverywhere))
}
