//! A permanent neighbour entry that the CNI writes is gone, and nothing answers ARP in its place.

use std::net::IpAddr;

use podpath_model::FdbEntry;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Edit, Task,
    datapaths::cni,
    expected::{PodLeg, RemoteLeg},
};

pub static CAUSE: Cause =
    Cause { on_pod_leg: Some(of_pod), on_remote_leg: Some(of_tunnel), ..Cause::new("missing-neighbour", Class::Root) };

/// A routed pod's gateway is an address that nobody has.
fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    let gateway = unanswered_gateway(leg).filter(|_| !cni::uses_proxy_arp(leg.veth))?;
    let culprit = Culprit::MissingNeighbour { place: leg.pod.label(), device: leg.interface.into(), address: gateway };
    let pin = Edit::SetNeighbour { address: gateway, mac: leg.veth.mac?, device: leg.interface.into() };
    Some(leg.blame(culprit).quick_fix(leg.in_pod(pin)))
}

/// The gateway of a routed pod, if the pod has no permanent entry for it and the node will not answer for it.
pub fn unanswered_gateway(leg: &PodLeg) -> Option<IpAddr> {
    leg.routed_by().filter(|device| device.index == leg.veth.index && !leg.has_own_stack())?;
    let gateway = leg.outward_route().next_hop()?;
    let is_pinned = leg.inside.neighbours.iter().any(|entry| entry.permanent && entry.address == gateway);
    let proxy_arp = |device: &str| leg.namespaces.sysctl(&format!("ipv4/conf/{device}/proxy_arp"));
    let is_answered = match gateway {
        _ if leg.node().owns(gateway) => true,
        // Older recordings do not have the setting. The AWS CNI never relies on it.
        IpAddr::V4(_) => {
            proxy_arp(&leg.veth.name).map_or(leg.pod.eni.is_none(), |own| own != 0 || proxy_arp("all") == Some(1))
        }
        IpAddr::V6(_) => leg.pod.eni.is_none() && cni::uses_proxy_arp(leg.veth),
    };
    (!is_pinned && !is_answered).then_some(gateway)
}

/// A CNI's tunnel has no FDB entry for broadcasts, so an ARP request goes nowhere.
fn of_tunnel(leg: &RemoteLeg) -> Option<Diagnosis> {
    let hop = leg.tunnel_hop().filter(|hop| hop.neighbour.is_none())?;
    let mut fdb = leg.node().fdb.as_ref()?.iter().filter(|entry| entry.device == hop.device.index);
    if fdb.any(FdbEntry::is_default) {
        return None;
    }
    let culprit = Culprit::MissingNeighbour { place: leg.node_name(), device: hop.device.into(), address: hop.gateway };
    Some(match leg.only_unused_fdb_entry(hop.device) {
        Some(entry) => {
            let pin = Edit::SetNeighbour { address: hop.gateway, mac: entry.mac, device: hop.device.into() };
            leg.blame(culprit).quick_fix(leg.on_node(pin))
        }
        None => leg.blame(culprit).quick_fix(Task::RestartCniAgent(cni::recognise(leg.namespaces.state))),
    })
}
