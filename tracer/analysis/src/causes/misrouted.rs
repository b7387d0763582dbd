//! A route or rule that does not belong to the CNI takes the packet off its way.

use podpath_model::{IfIndex, LinkKind, Route, TableId};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Effect, Note, RouteDecision, RouteResult, author,
    case::Case,
    datapaths::{cilium, cni},
    expected::{Detour, Namespaces, PeerRouting, PodLeg, RemoteLeg},
    flow::DropKind,
};

pub static CAUSE: Cause = Cause {
    on_failure: Some(without_gateway),
    on_pod_leg: Some(of_pod),
    on_remote_leg: Some(of_way_out),
    ..Cause::new("misrouted", Class::Root)
};

fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    pod_detour(leg).filter(|diagnosis| !is_rejection(diagnosis)).map(author::with_route_owner)
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    remote_detour(leg).filter(|diagnosis| !is_rejection(diagnosis)).map(author::with_route_owner)
}

/// A route without a gateway works for any address where a router answers ARP in its place. So it is wrong only once
/// nobody has answered for an address that is not on the link.
fn without_gateway(case: &Case) -> Option<Diagnosis> {
    if case.drop_kind()? != DropKind::NeighbourUnresolved || !case.ended_in_node() {
        return None;
    }
    let (namespaces, [_, receiver]) = (Namespaces::of(case.state), case.ends());
    let leg = RemoteLeg::of(&namespaces, receiver)?;
    let device = case.device().filter(|device| leg.route.leaves_by(device.index))?;
    if namespaces.is_on_link(device.index, leg.end.address) {
        return None;
    }
    let detour = Detour::find(leg.node(), leg.query, &leg.route, |route| route.next_hop().is_some())?;
    Some(author::with_route_owner(blame(&leg, &leg.route, detour)))
}

pub fn is_rejection(diagnosis: &Diagnosis) -> bool {
    matches!(diagnosis.culprit, Culprit::Route { result: Some(RouteResult::Reject { .. }), .. })
}

/// In the pod on its way out, or on the node on its way in.
pub fn pod_detour(leg: &PodLeg) -> Option<Diagnosis> {
    outward_detour(leg).or_else(|| inward_detour(leg))
}

fn inward_detour(leg: &PodLeg) -> Option<Diagnosis> {
    let entry = leg.way_in()?;
    let inward = leg.inward_route();
    let leads_to_pod = |route: &RouteDecision| {
        route.leaves_by(entry.index) && route.next_hop().is_none()
            || cilium::is_own_veth(leg.node(), leg.veth) && route.leaves_by(leg.veth.index)
            || cilium::takes_over(leg.node(), route)
    };
    let detour = Detour::find(leg.node(), leg.inward_query(), &inward, leads_to_pod)?;
    let diagnosis = leg.blame(Culprit::route(leg.node_name(), &inward));
    Some(diagnosis.note(Note::Otherwise(detour.otherwise)).quick_fix(leg.on_node(detour.edit)))
}

fn outward_detour(leg: &PodLeg) -> Option<Diagnosis> {
    // A pod may have other networks, and routes to them.
    let (outward, gateway) = (leg.outward_route(), leg.expected_gateway()?);
    let is_right = |route: &RouteDecision| match &route.device {
        Some(device) if device.index == leg.interface.index => match route.next_hop() {
            Some(next_hop) => next_hop == gateway,
            None => {
                leg.end.dialled == gateway
                    || leg.inside.addresses.iter().any(|held| held.address.contains(&leg.end.dialled))
                    || cni::uses_proxy_arp(leg.veth)
            }
        },
        Some(device) => device.index != IfIndex::LOOPBACK || leg.inside.owns(leg.end.dialled),
        None => false,
    };
    let detour = Detour::find(leg.inside, leg.outward_query(), &outward, is_right)?;
    let diagnosis =
        leg.blame(Culprit::route(leg.pod.label(), &outward)).so(Effect::CannotReach { address: leg.end.dialled });
    let marked_by = leg.outward_mark().map(|(_, rule)| Note::MarkedBy(Box::new((&rule).into())));
    Some(diagnosis.note(marked_by).note(Note::Otherwise(detour.otherwise)).quick_fix(leg.in_pod(detour.edit)))
}

pub fn remote_detour(leg: &RemoteLeg) -> Option<Diagnosis> {
    let (taken, detour) = if leg.peer_routing.is_some() { off_the_way_to_peer(leg)? } else { into_dead_end(leg)? };
    Some(blame(leg, &taken, detour))
}

fn blame(leg: &RemoteLeg, taken: &RouteDecision, detour: Detour) -> Diagnosis {
    let diagnosis = leg.blame(Culprit::route(leg.node_name(), taken));
    diagnosis.note(Note::Otherwise(detour.otherwise)).quick_fix(leg.on_node(detour.edit))
}

/// Nothing says which way is right for an address outside the pod network. But a rejection is not, and nor is a link
/// on which there are only pods that do not have the address.
fn into_dead_end(leg: &RemoteLeg) -> Option<(RouteDecision, Detour)> {
    let state = leg.namespaces.state;
    // A route to a pod's link is what gives that pod a further address. Without the CNI's list, the pod may have lost it.
    let may_have_it = |veth: IfIndex| {
        let inside = state
            .pod_behind(veth)
            .filter(|pod| !pod.assigned.is_empty())
            .and_then(|pod| leg.namespaces.get(pod.netns?));
        inside.is_none_or(|inside| inside.owns(leg.end.address))
    };
    let tunnel = PeerRouting::of(leg.namespaces, leg.end.address).and_then(|peers| peers.tunnel);
    let is_open = |route: &RouteDecision| {
        let Some(device) = &route.device else { return cilium::takes_over(leg.node(), route) };
        // What goes out by the other end of `cilium_host` only comes back to the node.
        let cilium_net = cilium::host_device(leg.node()).and_then(|host| leg.node().other_end(host));
        if cilium_net.is_some_and(|link| link.index == device.index) {
            return false;
        }
        // Cilium takes only the pods' blocks from the node, and those are in the main table.
        let is_by_foreign_table = route.winner().and_then(|winner| winner.table) != Some(TableId::MAIN);
        let is_to_cilium = cilium::host_device(leg.node()).is_some_and(|host| host.index == device.index);
        if is_to_cilium && is_by_foreign_table && !cilium::is_by_own_table(route) {
            return false;
        }
        let mut ports = leg.node().links.iter().filter(|link| link.master == Some(device.index)).peekable();
        let is_on_link = leg.namespaces.is_on_link(device.index, leg.end.address);
        // Nothing answers ARP on the CNI's tunnel.
        let is_tunnel =
            tunnel.is_some_and(|tunnel| tunnel.index == device.index && matches!(tunnel.kind, LinkKind::Vxlan { .. }));
        route.next_hop().is_some()
            || is_on_link
            || !is_tunnel
                && may_have_it(device.index)
                && (ports.peek().is_none() || ports.any(|port| may_have_it(port.index)))
    };
    Some((leg.route.clone(), Detour::find(leg.node(), leg.query, &leg.route, is_open)?))
}

/// For the packet itself, or for the tunnel's outer packet.
fn off_the_way_to_peer(leg: &RemoteLeg) -> Option<(RouteDecision, Detour)> {
    let (peers, node) = (leg.peer_routing?, leg.node());
    let block = peers.block_of(leg.end.address);
    // A pod that borrows an address from another node's block has a host route like its node's block's.
    let is_a_peers = |route: &RouteDecision| {
        let is_same_hop = |other: &Route| {
            other.dst.prefix_len() == block.prefix_len()
                && other.next_hops.iter().any(|hop| route.leaves_by(hop.device) && hop.gateway == route.next_hop())
        };
        if cilium::takes_over(node, route) {
            return true;
        }
        // Calico's routes into WireGuard have no gateway, and come before those into its other tunnel.
        let exit = route.device.as_ref().and_then(|device| node.link(device.index));
        if exit.is_some_and(|link| link.kind == LinkKind::WireGuard) {
            return route.prefix().is_some_and(|prefix| block.contains(&prefix));
        }
        route.next_hop().is_some()
            && route.prefix().is_some_and(|prefix| prefix.prefix_len() > 0)
            && node.routes.iter().filter(|other| other.table == TableId::MAIN).any(is_same_hop)
    };
    let is_on_uplink = |route: &RouteDecision| leg.namespaces.uplinks().any(|link| route.leaves_by(link.index));
    if let Some(detour) = Detour::find(node, leg.query, &leg.route, is_a_peers) {
        return Some((leg.route.clone(), detour));
    }
    let wire = leg.outer_query().map(|_| leg.wire_route())?;
    let detour = Detour::find(node, leg.wire_query(), &wire, is_on_uplink)?;
    Some((wire, detour))
}
