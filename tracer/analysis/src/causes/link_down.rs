//! A device on the packet's way is down, or has no carrier.

use podpath_model::{Link, LinkKind, Pod, SocketOutcome};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Task, Verdict,
    case::{Case, NodeCase, ProbeCase},
    datapaths::aws,
    expected::{PodLeg, RemoteLeg, SecondInterface},
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_probe: Some(untraced),
    on_pod: Some(check_second_interfaces),
    on_pod_leg: Some(of_pod),
    on_remote_leg: Some(of_way_out),
    ..Cause::new("link-down", Class::Root)
};

/// No leg covers a second network's way off the node, or a packet that took the pod network for want of it.
fn explain(case: &Case) -> Option<Diagnosis> {
    if !case.is_request() || case.verdict() == Verdict::Refused || case.has_worked() {
        return None;
    }
    let tuple = case.flow.tuple;
    SecondInterface::down_towards(case.state, case.state.pod_at(tuple.src.address)?, tuple.dst.address)
}

fn untraced(case: &ProbeCase) -> Option<Diagnosis> {
    let &ProbeCase::Untraced { state, attempt, outcome } = case else { return None };
    let pod = state.pod_in(attempt.netns).filter(|_| *outcome != SocketOutcome::Answered)?;
    SecondInterface::down_towards(state, pod, attempt.target.address)
}

fn check_second_interfaces(node: NodeCase, pod: &Pod) -> Vec<Diagnosis> {
    let interfaces = SecondInterface::all(node.state, pod);
    interfaces.filter_map(|interface| interface.down_link().or_else(|| interface.down_uplink())).collect()
}

fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    if !leg.interface.up {
        let diagnosis = leg.blame(culprit(leg.pod.label(), leg.interface));
        return Some(diagnosis.quick_fix(leg.in_pod(Edit::SetLinkUp { device: leg.interface.into() })));
    }
    // A veth or a bridge lacks a carrier only because another device is down, so that is no fault of its own.
    let down = [Some(leg.veth), leg.bridge()].into_iter().flatten().find(|link| !link.up)?;
    Some(leg.blame(culprit(leg.node_name(), down)).quick_fix(leg.on_node(Edit::SetLinkUp { device: down.into() })))
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    let is_down =
        |link: &&Link| !link.up || !link.has_carrier && !matches!(link.kind, LinkKind::Bridge | LinkKind::Vxlan { .. });
    let tunnel = leg.peer_routing.and_then(|peers| peers.tunnel);
    let wire_exit = leg.wire_route().device.and_then(|device| leg.node().link(device.index));
    let in_use = [leg.exit(), tunnel.filter(|_| leg.lacks_peer_route()), wire_exit, aws::eni_with_empty_table(leg)];
    let down = in_use.into_iter().flatten().find(is_down).or_else(|| former_uplink(leg, tunnel))?;
    let diagnosis = leg.blame(culprit(leg.node_name(), down));
    if !down.up {
        return Some(diagnosis.quick_fix(leg.on_node(Edit::SetLinkUp { device: down.into() })));
    }
    // A bond has a carrier as soon as one of its members does.
    let member = leg.node().links.iter().find(|link| link.master == Some(down.index) && !link.up);
    Some(match member {
        Some(member) => diagnosis.quick_fix(leg.on_node(Edit::SetLinkUp { device: member.into() })),
        None => diagnosis.quick_fix(Task::RestoreCarrier(down.into())),
    })
}

/// The uplink that took the missing route with it when it went down. It keeps its IPv4 address, which a spare NIC lacks.
fn former_uplink<'a>(leg: &RemoteLeg<'a>, tunnel: Option<&Link>) -> Option<&'a Link> {
    let was_in_use = |link: &&Link| {
        let has_address = leg.node().addresses.iter().any(|held| held.device == link.index);
        has_address || tunnel.is_some_and(|tunnel| tunnel.parent == Some(link.index))
    };
    leg.namespaces.uplinks().filter(|link| !link.up && leg.lacks_uplink_route()).find(was_in_use)
}

fn culprit(place: String, link: &Link) -> Culprit {
    Culprit::LinkDown { place, device: link.into(), is_up: link.up }
}
