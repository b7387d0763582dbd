//! A pod's host veth is not a port of the bridge that its subnet is on.

use podpath_model::{Link, Pod};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Task,
    case::NodeCase,
    datapaths::ovn,
    expected::{End, Namespaces, PodLeg, SecondInterface},
};

pub static CAUSE: Cause =
    Cause { on_pod: Some(check_second_interfaces), on_pod_leg: Some(check), ..Cause::new("off-bridge", Class::Root) };

fn check_second_interfaces(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let namespaces = Namespaces::of(node.state);
    let interfaces = SecondInterface::all(node.state, pod);
    interfaces.filter_map(|interface| check(&PodLeg::of(&namespaces, pod, End::anywhere(interface.address))?)).collect()
}

fn check(leg: &PodLeg) -> Option<Diagnosis> {
    let blame = |bridge: &Link| {
        leg.blame(Culprit::BridgePort { place: leg.node_name(), device: leg.veth.into(), bridge: bridge.into() })
    };
    if let Some(bridge) = ovn::lost_port(leg) {
        return Some(blame(bridge).quick_fix(Task::RestoreOvsPort));
    }
    let bridge = leg.bridge().filter(|_| leg.veth.master.is_none())?;
    // A host route to the veth shows that the pod is meant to be routed.
    if leg.inward_route().device.is_some_and(|device| device.index == leg.veth.index) {
        return None;
    }
    let attach = Edit::SetMaster { device: leg.veth.into(), bridge: bridge.into() };
    let diagnosis = blame(bridge).quick_fix(leg.on_node(attach));
    // A port's settings go when it leaves its bridge.
    let needs_hairpin = leg.node().links.iter().any(|port| port.master == Some(bridge.index) && port.hairpin);
    Some(if needs_hairpin {
        diagnosis.quick_fix(leg.on_node(Edit::EnableHairpin { device: leg.veth.into() }))
    } else {
        diagnosis
    })
}
