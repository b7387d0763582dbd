//! The packet is for an address in the node's own block that no pod has, and the block's blackhole route took it.

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Task, Verdict,
    case::{Case, RoutingDrop},
    expected::{Namespaces, PeerRouting},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("no-such-pod", Class::Consequence) };

pub fn explain(case: &Case) -> Option<Diagnosis> {
    let (drop, namespaces) = (RoutingDrop::of(case)?, Namespaces::of(case.state));
    let address = drop.key.dst;
    let block = PeerRouting::of(&namespaces, address)?.own_block;
    if drop.onward.device.is_some() || drop.onward.prefix() != Some(block) || namespaces.pod_with(address).is_some() {
        return None;
    }
    let task = if case.flow.backend.is_some() { Task::CheckEndpointsExist } else { Task::UseCurrentAddress };
    let culprit = Culprit::UnusedAddress { place: case.place(), address };
    Some(Diagnosis::from_state(Verdict::Dropped, culprit).so(case.dropped()).quick_fix(task))
}
