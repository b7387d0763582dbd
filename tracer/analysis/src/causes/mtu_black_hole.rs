//! The packet never reached the next node, and was larger than any that did.

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Fact, Note, PermanentFix, Task, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("mtu-black-hole", Class::Root) };

/// Every link carries packets of this length.
const ALWAYS_FITS: u32 = 576;
/// IPv6 needs this much of every link, so few paths carry less.
const NEARLY_ALWAYS_FITS: u32 = 1280;

fn explain(case: &Case) -> Option<Diagnosis> {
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
