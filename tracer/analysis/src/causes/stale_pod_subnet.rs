//! flannel has leased the node another block than its bridge and pods have, as after a node was deleted and joined again.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Task, datapaths::flannel, expected::PodLeg};

pub static CAUSE: Cause = Cause { on_pod_leg: Some(check), ..Cause::new("stale-pod-subnet", Class::Root) };

fn check(leg: &PodLeg) -> Option<Diagnosis> {
    let bridge = leg.bridge().filter(|bridge| bridge.name == flannel::BRIDGE)?;
    let mut subnets = leg.namespaces.subnets(bridge.index, leg.end.address).map(|subnet| subnet.trunc());
    let subnet = subnets.find(|subnet| subnet.contains(&leg.end.address))?;
    let leased = flannel::leased_block(leg.node(), subnet).filter(|&leased| leased != subnet)?;
    // The pods on one bridge still reach each other.
    if subnet.contains(&leg.end.other) {
        return None;
    }
    let culprit = Culprit::PodSubnet { place: leg.node_name(), device: bridge.into(), subnet, leased };
    Some(leg.blame(culprit).quick_fix(Task::RebuildBridge(bridge.into())))
}
