//! A device on the packet's way has lost its address.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{Action, Link, LinkKind};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Edit, Note, Program, Task,
    datapaths::{aws, cni},
    expected::{NodePair, PeerRouting, PodLeg, RemoteLeg, is_same_family},
};

pub static CAUSE: Cause = Cause {
    on_pod_leg: Some(of_pod),
    on_remote_leg: Some(of_way_out),
    on_node_pair: Some(of_pair),
    ..Cause::new("missing-address", Class::Root)
};

fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    own_address(leg).or_else(|| gateway_address(leg))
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
        Some((tunnel.local.filter(|local| !local.is_unspecified())?, node.link(tunnel.parent?)?))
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

/// The near node knows the far one by an address that it no longer has.
fn of_pair(pair: &NodePair) -> Option<Diagnosis> {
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
    let block = leg.peer_routing.filter(|peers| peers.tunnel.is_none())?.block_of(leg.end.address);
    let gateway = leg.route.next_hop().filter(|&gateway| !far.owns(gateway) && leg.route.prefix() == Some(block))?;
    // A router is the next hop for more than one node's pods, and it answers ARP.
    let routes =
        leg.node().routes.iter().filter(|route| route.next_hops.iter().any(|hop| hop.gateway == Some(gateway)));
    let is_router = routes.count() > 1 || leg.node().neighbours.iter().any(|entry| entry.address == gateway);
    let on_same_subnet = far.addresses.iter().find(|held| held.address.contains(&gateway) && !is_router)?;
    Some((far.link(on_same_subnet.device)?, gateway))
}
