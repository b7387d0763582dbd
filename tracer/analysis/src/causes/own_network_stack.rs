//! The CNI gave the pod an address, and its interface no longer has any. That is how a sandbox such as gVisor looks.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Note, Task, case::ProbeCase};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("own-network-stack", Class::Consequence) };

pub(super) fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let &ProbeCase::NoAddress { state, pod, has_namespace: true, .. } = case else { return None };
    let pod = state.pods.iter().find(|known| known.label() == pod && !known.devices.is_empty())?;
    let address = pod.assigned.first()?.address.addr();
    let diagnosis = Diagnosis::unknown(Culprit::Unknown { place: None, device: None });
    Some(diagnosis.note(Note::OwnNetworkStack(address)).quick_fix(Task::RecordOrRecreate))
}
