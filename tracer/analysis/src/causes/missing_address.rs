//! A device on the packet's way has lost its address.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{Action, Link, LinkKind, NodeState};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Edit, Effect, Note, Program, Task,
    datapaths::{aws, calico, cilium, cni},
    expected::{End, Namespaces, NodePair, PeerRouting, PodLeg, RemoteLeg, is_same_family},
};

pub static CAUSE: Cause = Cause {
    on_pod_leg: Some(of_pod),
    on_remote_leg: Some(of_way_out),
    on_node_pair: Some(of_pair),
    ..Cause::new("missing-address", Class::Root)
};

fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    own_address(leg)
        .or_else(|| gateway_address(leg))
        .or_else(|| of_cilium(leg.namespaces, |culprit| leg.blame(culprit)))
}

fn of_cilium(namespaces: &Namespaces, blame: impl Fn(Culprit) -> Diagnosis) -> Option<Diagnosis> {
    let (device, gateway) = cilium::lost_gateway(namespaces)?;
    let place = namespaces.state.name.clone();
    let culprit = Culprit::MissingAddress { place, device: device.into(), address: Some(gateway) };
    Some(blame(culprit).quick_fix(Task::RestartCniAgent(Some(Program::Cilium))))
}

fn own_address(leg: &PodLeg) -> Option<Diagnosis> {
    let mut assigned = leg.pod.assigned.iter().map(|assigned| assigned.address);
    let address = assigned.find(|own| is_same_family(own.addr(), leg.end.address) && !leg.inside.owns(own.addr()))?;
    if leg.has_own_stack() {
        return None;
    }
    let culprit =
        Culprit::MissingAddress { place: leg.pod.label(), device: leg.interface.into(), address: Some(address.addr()) };
    let diagnosis =
        leg.blame(culprit).quick_fix(leg.in_pod(Edit::AddAddress { address, device: leg.interface.into() }));
    // The pod would go on sending from the address that took its place, which Services and routes do not know.
    let is_replaced = leg
        .inside
        .reachable_addresses()
        .any(|held| is_same_family(held, address.addr()) && leg.inside.holder_of(held) == Some(leg.interface.index));
    Some(match leg.outward_route().next_hop().filter(|_| is_replaced) {
        Some(gateway) => diagnosis.quick_fix(leg.in_pod(Edit::SendFrom {
            source: address.addr(),
            gateway,
            device: leg.interface.into(),
        })),
        None => diagnosis,
    })
}

/// On a bridge that has only pods on it, the bridge is the gateway.
fn gateway_address(leg: &PodLeg) -> Option<Diagnosis> {
    let bridge = leg.routed_by().filter(|device| device.kind == LinkKind::Bridge)?;
    let gateway = leg.outward_route().next_hop()?;
    let subnet = leg.inside.addresses.iter().map(|held| held.address).find(|subnet| subnet.contains(&gateway))?;
    // Any other next hop is the fault of the pod's own route.
    let is_bare = leg.namespaces.subnets(bridge.index, gateway).next().is_none();
    let is_expected = match leg.assigned().and_then(|assigned| assigned.gateway).or_else(|| leg.siblings_gateway()) {
        Some(expected) => expected == gateway,
        None => is_bare && leg.outward_route().prefix().is_some_and(|prefix| prefix.prefix_len() == 0),
    };
    if !is_expected || leg.node().owns(gateway) || leg.namespaces.pod_with(gateway).is_some() {
        return None;
    }
    let culprit = Culprit::MissingAddress { place: leg.node_name(), device: bridge.into(), address: Some(gateway) };
    let address = IpNet::new(gateway, subnet.prefix_len()).ok()?;
    Some(leg.blame(culprit).quick_fix(leg.on_node(Edit::AddAddress { address, device: bridge.into() })))
}

fn of_way_out(leg: &RemoteLeg) -> Option<Diagnosis> {
    let namespaces = leg.namespaces;
    let is_bare = |link: &&Link, family_of| namespaces.subnets(link.index, family_of).next().is_none();
    let tunnel = leg.peer_routing.and_then(|peers| peers.tunnel);
    let blame = |device: &Link, address, task| {
        Some(
            leg.blame(Culprit::MissingAddress { place: leg.node_name(), device: device.into(), address })
                .quick_fix(task),
        )
    };
    if let Some(diagnosis) = lost_node_address(leg) {
        return Some(diagnosis);
    }
    if let Some(diagnosis) = of_cilium(namespaces, |culprit| leg.blame(culprit)).filter(|_| leg.lacks_peer_route()) {
        return Some(diagnosis);
    }
    if let Some(tunnel) = tunnel.filter(|tunnel| leg.lacks_peer_route() && is_bare(tunnel, leg.end.address)) {
        return blame(tunnel, None, Task::RestartCniAgent(cni::recognise(namespaces.state)));
    }
    if let Some(eni) =
        aws::eni_with_empty_table(leg).filter(|eni| is_bare(eni, leg.end.address) && leg.end.address.is_ipv4())
    {
        return blame(eni, None, Task::RestartCniAgent(Some(Program::AwsCni)));
    }
    // Spare NICs have no address either, so only the first uplink counts. Many nodes have no IPv6 at all.
    let first = namespaces.uplinks().next().filter(|_| leg.lacks_uplink_route())?;
    let destination = leg.wire_query().key.dst;
    if !first.up || !is_bare(&first, destination) || destination.is_ipv6() {
        return None;
    }
    blame(first, None, Task::RestoreUplink(first.into()))
}

/// The CNI was set up with the node's address: its tunnel sends from it, or its SNAT rule translates to it.
fn lost_node_address(leg: &RemoteLeg) -> Option<Diagnosis> {
    let (namespaces, node) = (leg.namespaces, leg.node());
    let of_tunnel = || {
        let tunnel = PeerRouting::of(namespaces, leg.end.address)?.tunnel?;
        let local = tunnel.local.filter(|local| !local.is_unspecified())?;
        let has_subnet = |link: &&Link| namespaces.is_on_link(link.index, local);
        let parent = tunnel.parent.and_then(|parent| node.link(parent));
        Some((local, parent.or_else(|| namespaces.uplinks().find(has_subnet))?))
    };
    let of_snat = || {
        let ruleset = namespaces.state.snapshot(node.id)?.ruleset.value()?;
        let chains = ruleset
            .tables
            .iter()
            .filter(|table| table.family.has(leg.end.address))
            .filter_map(|table| table.chain(aws::SNAT_CHAIN));
        let mut actions = chains.flat_map(|chain| &chain.rules).flat_map(|rule| &rule.actions);
        let address = actions.find_map(|action| if let Action::Snat { address } = *action { address } else { None })?;
        Some((address, namespaces.uplinks().next()?))
    };
    let (address, uplink) = of_tunnel().or_else(of_snat).filter(|(address, _)| !node.owns(*address))?;
    let culprit = Culprit::MissingAddress { place: leg.node_name(), device: uplink.into(), address: Some(address) };
    let diagnosis = leg.blame(culprit).quick_fix(Task::RestoreUplink(uplink.into()));
    // Traffic that does not use the tunnel may work with the node's new address.
    let is_spared = leg.peer_routing.is_none()
        && of_tunnel().is_some()
        && !leg.lacks_uplink_route()
        && !leg.end.address.is_unspecified();
    Some(if is_spared { Diagnosis { confidence: Confidence::Suspected, ..diagnosis } } else { diagnosis })
}

fn of_pair(pair: &NodePair) -> Option<Diagnosis> {
    former_address(pair)
        .or_else(|| unannounced_address(pair.far, pair.end.address, pair.near))
        .or_else(|| unannounced_address(pair.near, pair.end.other, pair.far))
}

/// The holder's tunnel has an address that is not from its blocks, and so the other node has no route to it.
fn unannounced_address(holder: &NodeState, address: IpAddr, other: &NodeState) -> Option<Diagnosis> {
    let tunnel = calico::tunnel_outside_blocks(holder, address)?;
    let namespaces = Namespaces::of(other);
    let leg = RemoteLeg::of(&namespaces, End::anywhere(address)).filter(RemoteLeg::lacks_peer_route)?;
    let culprit = Culprit::WrongAddress { place: holder.name.clone(), device: tunnel.into(), address };
    let effect = Effect::UnknownTo { node: other.name.clone() };
    Some(leg.blame(culprit).so(effect).quick_fix(Task::RestartCniAgent(Some(Program::Calico))))
}

/// The near node knows the far one by an address that it no longer has.
fn former_address(pair: &NodePair) -> Option<Diagnosis> {
    let (device, address) = former_tunnel_address(pair).or_else(|| former_uplink_address(pair))?;
    let culprit =
        Culprit::MissingAddress { place: pair.far.name.clone(), device: device.into(), address: Some(address) };
    let diagnosis = pair.leg.as_ref()?.blame(culprit).note(Note::StillKnownBy { node: pair.near.name.clone() });
    Some(diagnosis.quick_fix(Task::RestartCniAgent(cni::recognise(pair.far))))
}

/// Only the far node's own traffic needs it, since a next hop on a tunnel just stands for a MAC.
fn former_tunnel_address<'a>(pair: &NodePair<'a>) -> Option<(&'a Link, IpAddr)> {
    let (leg, far) = (pair.leg.as_ref()?, &pair.far.node);
    let tunnel = pair
        .far_tunnel
        .filter(|tunnel| far.holder_of(leg.end.address) == Some(tunnel.index) && leg.tunnel_hop().is_none())?;
    let entry = leg.node().neighbours.iter().find(|entry| Some(entry.mac) == tunnel.mac && !far.owns(entry.address))?;
    Some((tunnel, entry.address))
}

fn former_uplink_address<'a>(pair: &NodePair<'a>) -> Option<(&'a Link, IpAddr)> {
    let (leg, far) = (pair.leg.as_ref()?, &pair.far.node);
    // Calico keeps this route behind the one into WireGuard, whose peers follow a node to its new address.
    let by_route = || {
        let block = leg.peer_routing?.block_of(leg.end.address);
        let mut routes = leg.node().routes.iter().filter(|route| route.dst == block);
        routes.find_map(|route| route.next_hops.first()?.gateway)
    };
    let known_as = pair.end.nodes.map(|(far, _)| far).or_else(by_route).or_else(|| Some(leg.outer_query()?.key.dst));
    // With VXLAN, it may be the FDB entry that is out of date.
    let gateway = known_as.filter(|&gateway| !far.owns(gateway) && leg.tunnel_hop().is_none())?;
    // A router is the next hop for more than one node's pods, and it answers ARP.
    let routes =
        leg.node().routes.iter().filter(|route| route.next_hops.iter().any(|hop| hop.gateway == Some(gateway)));
    let is_router = routes.count() > 1 || leg.node().neighbours.iter().any(|entry| entry.address == gateway);
    let on_same_subnet = far.addresses.iter().find(|held| held.address.contains(&gateway) && !is_router)?;
    Some((far.link(on_same_subnet.device)?, gateway))
}
