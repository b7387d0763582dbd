//! A pod's own address was on the wire, nothing suggests that the network knows it, and it never reached the next node.

use super::{Cause, Class};
use crate::{Confidence, Culprit, Diagnosis, Note, PermanentFix, Task, Verdict, case::Case, datapaths::cni};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("foreign-source-address", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    if case.has_worked() {
        return None;
    }
    let absence = case.absence().filter(|absence| !absence.others_pass && case.last().packet.tunnel.is_none())?;
    let (state, source, device) = (case.state, case.last().packet.sender(), case.device()?);
    // A bond or a VLAN has the subnet, and the NIC under it has none.
    let was_sent_by =
        |device| case.failure.path.events().any(|event| state.is_at_uplink(event) && event.device == Some(device));
    let is_in_subnet =
        state.node.addresses.iter().any(|held| held.address.contains(&source) && was_sent_by(held.device));
    let is_on_eni = state.pod_at(source).is_some_and(|pod| pod.eni.is_some());
    if state.node.owns(source) || is_on_eni || is_in_subnet {
        return None;
    }
    let diagnosis =
        Diagnosis::new(Verdict::Lost, Confidence::Suspected, Culprit::SourceCheck { source, device: device.clone() })
            .note(Note::OrSourceCheck)
            .note(Note::NeverReached { node: absence.node.to_owned(), device })
            .quick_fix(case.network_task())
            .quick_fix(Task::DisableSourceCheck)
            .permanent_fix(PermanentFix::CniDisablesSourceCheck(cni::recognise(state)));
    Some(diagnosis)
}
