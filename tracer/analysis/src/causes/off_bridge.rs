//! A pod's host veth is not a port of the bridge that its subnet is on.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Edit, expected::PodLeg};

pub static CAUSE: Cause = Cause { on_pod_leg: Some(check), ..Cause::new("off-bridge", Class::Root) };

fn check(leg: &PodLeg) -> Option<Diagnosis> {
    let bridge = leg.bridge().filter(|_| leg.veth.master.is_none())?;
    // A host route to the veth shows that the pod is meant to be routed.
    if leg.inward_route().device.is_some_and(|device| device.index == leg.veth.index) {
        return None;
    }
    let culprit = Culprit::BridgePort { place: leg.node_name(), device: leg.veth.into(), bridge: bridge.into() };
    Some(leg.blame(culprit).quick_fix(leg.on_node(Edit::SetMaster { device: leg.veth.into(), bridge: bridge.into() })))
}
