//! A frame was sent to a MAC that the receiving device does not have.

use podpath_model::Mac;

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Device, Diagnosis, Fact, NeighbourEntry, Task, Verdict, case::Case, flow::DropKind,
    names::netns_name,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("wrong-mac", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    if case.drop_kind()? != DropKind::OtherHost {
        return None;
    }
    let (frame, device) = (case.last().frame?, case.device()?);
    let seen = Fact::FrameAddressedTo { sent_to: frame.dst, device: device.clone(), device_mac: frame.device };
    let culprit = Culprit::WrongMac { place: case.place(), device, device_mac: frame.device, sent_to: frame.dst };
    let diagnosis = Diagnosis::new(Verdict::Dropped, Confidence::Proven, culprit).so(case.dropped()).observed(seen);
    Some(match entry_behind(case, frame.dst) {
        Some(entry) => {
            diagnosis.quick_fix(Task::CorrectNeighbourEntry(entry.clone())).inferred(Fact::NeighbourEntry(entry))
        }
        None => diagnosis.quick_fix(Task::CorrectSendersNeighbourEntry { sender: frame.src, sent_to: frame.dst }),
    })
}

/// The entry that gave the frame its MAC, in the sending pod or on the node.
fn entry_behind(case: &Case, mac: Mac) -> Option<NeighbourEntry> {
    let (state, sender) = (case.state, case.last().packet.sender());
    let pod = state.pod_at(sender).and_then(|pod| pod.netns).filter(|&pod| Some(pod) != case.last().netns);
    pod.into_iter().chain([state.node.id]).find_map(|netns| {
        let entry = super::stale_gateway_mac::entry_with(state.netns(netns)?, mac, sender)?;
        Some(NeighbourEntry {
            place: netns_name(state, netns),
            device: Device::of(state, netns, entry.device),
            address: entry.address,
            mac,
            is_permanent: entry.permanent,
        })
    })
}
