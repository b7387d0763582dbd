//! Nobody answers ARP or neighbour discovery for the next hop.

use super::{Cause, Class, node_address_on_wrong_eni};
use crate::{Confidence, Culprit, Diagnosis, Hop, Note, Task, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("neighbour-does-not-answer", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    // A VPC ignores ARP that comes with the address of another ENI.
    let device = case.device_of_silent_neighbour().filter(|_| node_address_on_wrong_eni::explain(case).is_none())?;
    let route = case.hops.iter().rev().find_map(Hop::route)?;
    if route.device.as_ref() != Some(&device) || route.tables.is_empty() {
        return None;
    }
    let (_, destination) = case.last().packet.wire_ends();
    let address = route.next_hop().unwrap_or(destination);
    let is_backend = case.flow.backend.is_some_and(|backend| backend.address == address);
    let task = if is_backend { Task::CheckEndpointsExist } else { Task::CheckNeighbour(address) };
    let culprit = Culprit::Neighbour { place: case.place(), device, address };
    let diagnosis = match case.drop_kind() {
        Some(_) => Diagnosis::new(Verdict::Dropped, Confidence::Inferred, culprit).so(case.dropped()),
        None => Diagnosis::new(Verdict::Dropped, Confidence::Suspected, culprit).note(Note::AwaitsNeighbour),
    };
    Some(diagnosis.quick_fix(task))
}
