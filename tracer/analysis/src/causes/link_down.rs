//! A device on the packet's way is down, or has no carrier.

use podpath_model::{Link, LinkKind, NodeState, Pod, Protocol, SocketOutcome};

use super::{Cause, Class};
use crate::{
    Basis, Culprit, Diagnosis, Edit, Effect, Task, Verdict,
    case::{Case, NodeCase, ProbeCase, on_node},
    datapaths::{aws, calico, cilium, ovn, tunnel},
    expected::{PodLeg, RemoteLeg, SecondInterface},
    flow::DropKind,
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(explain),
    on_probe: Some(untraced),
    on_node: Some(check_tunnel),
    on_pod: Some(check_second_interfaces),
    on_pod_leg: Some(of_pod),
    on_remote_leg: Some(of_way_out),
    ..Cause::new("link-down", Class::Root)
};

fn explain(case: &Case) -> Option<Diagnosis> {
    let each = [where_dropped, behind_switch, receiving_tunnel, behind_closed_port, of_second_network];
    each.into_iter().find_map(|test| test(case))
}

/// No route leads into a device that is down, but a program can still send a packet there.
fn where_dropped(case: &Case) -> Option<Diagnosis> {
    let device = case.link().filter(|link| case.ended_in_node() && !link.up)?;
    case.drop_kind().filter(|&kind| kind == DropKind::Qdisc || case.drop_basis() == Basis::Inferred)?;
    Some(set_up(case.state, device).so(case.dropped()))
}

/// Open vSwitch drops a packet for a port that is down at the port that it came in by.
fn behind_switch(case: &Case) -> Option<Diagnosis> {
    let tunnel =
        ovn::tunnel(case.state).filter(|tunnel| !tunnel.up && case.drop_kind() == Some(DropKind::DeviceNotReady))?;
    let [_, receiver] = case.ends();
    (!case.state.hosts(receiver.address)).then(|| set_up(case.state, tunnel).so(case.dropped()))
}

fn receiving_tunnel(case: &Case) -> Option<Diagnosis> {
    let (receiver, outer) = tunnel::undelivered(case)?;
    let down = driven_tunnel(receiver).filter(|device| !device.up && tunnel::takes(device, outer))?;
    Some(set_up(receiver, down).so(Effect::Dropped { place: receiver.name.clone() }))
}

/// A WireGuard device has its socket only while it is up.
fn behind_closed_port(case: &Case) -> Option<Diagnosis> {
    let (node, to) = (&case.state.node, case.flow.tuple.dst);
    let is_at_node = case.ended_in_node() && case.drop_kind() == Some(DropKind::NoSocket);
    let peer = node.wireguard_peers.items().find(|peer| is_at_node && peer.listen_port == to.port)?;
    let device = node.link(peer.device).filter(|link| !link.up && case.flow.tuple.protocol == Protocol::Udp)?;
    Some(set_up(case.state, device).so(case.dropped()))
}

/// No route leads into Cilium's or OVN's tunnel, so no leg has it.
fn driven_tunnel(state: &NodeState) -> Option<&Link> {
    cilium::tunnel(&state.node).or(ovn::tunnel(state))
}

fn check_tunnel(node: NodeCase) -> Vec<Diagnosis> {
    let down = driven_tunnel(node.state).filter(|tunnel| !tunnel.up);
    down.map(|tunnel| set_up(node.state, tunnel).so(Effect::DropsForwardedTraffic)).into_iter().collect()
}

fn set_up(state: &NodeState, device: &Link) -> Diagnosis {
    Diagnosis::from_state(Verdict::Dropped, culprit(state.name.clone(), device))
        .quick_fix(on_node(state, Edit::SetLinkUp { device: device.into() }))
}

/// No leg covers a second network's way off the node, or a packet that took the pod network for want of it.
fn of_second_network(case: &Case) -> Option<Diagnosis> {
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
    let way_in = leg.way_in();
    // A veth or a bridge lacks a carrier only because another device is down, so that is no fault of its own.
    let down = [Some(leg.veth), leg.bridge(), way_in, way_in.and_then(|link| leg.node().other_end(link))]
        .into_iter()
        .flatten()
        .find(|link| !link.up)?;
    Some(leg.blame(culprit(leg.node_name(), down)).quick_fix(leg.on_node(Edit::SetLinkUp { device: down.into() })))
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    let is_down =
        |link: &&Link| !link.up || !link.has_carrier && !matches!(link.kind, LinkKind::Bridge | LinkKind::Vxlan { .. });
    let tunnel = leg.peer_routing.and_then(|peers| peers.tunnel);
    let wire_exit = leg.wire_route().device.and_then(|device| leg.node().link(device.index));
    // The other node goes on encrypting, even if this one has another route to fall back on.
    let wireguard = leg.node().links.iter().find(|link| calico::encrypts_for(leg.node(), link, leg.end.address));
    let in_use =
        [leg.exit(), tunnel.filter(|_| leg.lacks_peer_route()), wire_exit, aws::eni_with_empty_table(leg), wireguard];
    let down = in_use.into_iter().flatten().find(is_down).or_else(|| former_uplink(leg, tunnel))?;
    let down = leg.node().other_end(down).filter(|end| down.up && !end.up).unwrap_or(down);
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
