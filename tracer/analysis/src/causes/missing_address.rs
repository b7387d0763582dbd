//! A device on the packet's way has lost its address.

use ipnet::IpNet;
use podpath_model::{Link, LinkKind};

use super::{Cause, Class};
use crate::{
    Cni, Culprit, Diagnosis, Edit, Task,
    datapaths::{aws, cni},
    expected::{PodLeg, RemoteLeg, is_same_family},
};

pub static CAUSE: Cause =
    Cause { on_pod_leg: Some(of_pod), on_remote_leg: Some(of_way_out), ..Cause::new("missing-address", Class::Root) };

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
    Some(leg.blame(culprit).quick_fix(leg.in_pod(Edit::AddAddress { address, device: leg.interface.into() })))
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
    let (namespaces, node) = (leg.namespaces, leg.node());
    let is_bare = |link: &&Link, family_of| namespaces.subnets(link.index, family_of).next().is_none();
    let tunnel = leg.peer_routing.and_then(|peers| peers.tunnel);
    let blame = |device: &Link, address, task| {
        Some(
            leg.blame(Culprit::MissingAddress { place: leg.node_name(), device: device.into(), address })
                .quick_fix(task),
        )
    };
    // The tunnel sends from one of the node's addresses.
    if let Some(tunnel) = tunnel
        && let Some(local) = tunnel.local.filter(|&local| !local.is_unspecified() && !node.owns(local))
        && let Some(uplink) = tunnel.parent.and_then(|parent| node.link(parent))
    {
        return blame(uplink, Some(local), Task::RestoreUplink(uplink.into()));
    }
    if let Some(tunnel) = tunnel.filter(|tunnel| leg.lacks_peer_route() && is_bare(tunnel, leg.end.address)) {
        return blame(tunnel, None, Task::RestartCniAgent(cni::recognise(namespaces.state)));
    }
    if let Some(eni) =
        aws::eni_with_empty_table(leg).filter(|eni| is_bare(eni, leg.end.address) && leg.end.address.is_ipv4())
    {
        return blame(eni, None, Task::RestartCniAgent(Some(Cni::Aws)));
    }
    // Spare NICs have no address either, so only the first uplink counts. Many nodes have no IPv6 at all.
    let first = namespaces.uplinks().next().filter(|_| leg.lacks_uplink_route())?;
    let destination = leg.wire_query().key.dst;
    if !first.up || !is_bare(&first, destination) || destination.is_ipv6() {
        return None;
    }
    blame(first, None, Task::RestoreUplink(first.into()))
}
