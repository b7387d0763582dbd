//! A permanent neighbour entry has a MAC that its address does not, and ARP never corrects such an entry.

use std::net::IpAddr;

use podpath_model::{Link, Mac, Neighbour, Netns, NodeState, Role};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Device, Diagnosis, Edit, Hop, Note, Task, Verdict,
    case::{Case, on_node},
    datapaths::cni,
    expected::{NodePair, PodLeg, RemoteLeg},
};

pub static CAUSE: Cause = Cause {
    on_pod_leg: Some(of_pod),
    on_remote_leg: Some(of_tunnel),
    on_node_pair: Some(of_pair),
    on_failure: Some(of_uplink),
    ..Cause::new("stale-neighbour-entry", Class::Root)
};

/// The node's entry for the pod, or the pod's for its next hop on a bridge. `stale-gateway-mac` has a routed pod's.
fn of_pod(leg: &PodLeg) -> Option<Diagnosis> {
    let entry_device = leg.routed_by()?;
    let stale = |netns: &Netns, place, device: &Link, address, actual: Option<Mac>| {
        let (entry, mac) = (pinned(netns, device, address)?, actual?);
        let pin = Edit::SetNeighbour { address, mac, device: device.into() };
        (entry.mac != mac).then(|| (leg.blame(culprit(place, device.into(), entry, actual)), pin))
    };
    if let Some((diagnosis, pin)) = stale(leg.node(), leg.node_name(), entry_device, leg.end.address, leg.interface.mac)
    {
        return Some(diagnosis.quick_fix(leg.on_node(pin)));
    }
    let bridge = leg.bridge()?;
    let next_hop = leg.outward_route().next_hop().unwrap_or(leg.end.dialled);
    let mac = match leg.namespaces.pod_with(next_hop) {
        Some(pod) => leg.namespaces.get(pod.netns?).and_then(|inside| inside.link(inside.holder_of(next_hop)?))?.mac,
        None => bridge.mac.filter(|_| leg.node().holder_of(next_hop) == Some(bridge.index)),
    };
    let (diagnosis, pin) = stale(leg.inside, leg.pod.label(), leg.interface, next_hop, mac)?;
    Some(diagnosis.quick_fix(leg.in_pod(pin)))
}

/// The next hop's MAC has no FDB entry, and the FDB has one that no next hop uses. Only the other node knows which of
/// the two is out of date, so no command is given.
fn of_tunnel(leg: &RemoteLeg) -> Option<Diagnosis> {
    let hop = leg.tunnel_hop().filter(|hop| hop.fdb_entry.is_none())?;
    let (entry, unused) = (hop.neighbour?, leg.only_unused_fdb_entry(hop.device)?);
    let diagnosis = Diagnosis {
        confidence: Confidence::Suspected,
        ..leg.blame(culprit(leg.node_name(), hop.device.into(), entry, None))
    };
    Some(
        diagnosis
            .note(Note::UnusedFdbEntry { mac: unused.mac, remote: unused.remote })
            .quick_fix(Task::RestartCniAgent(cni::recognise(leg.namespaces.state))),
    )
}

fn of_pair(pair: &NodePair) -> Option<Diagnosis> {
    let leg = pair.leg.as_ref()?;
    let hop = leg.tunnel_hop()?;
    let (entry, mac) = hop.neighbour.zip(pair.far_tunnel?.mac).filter(|(entry, mac)| entry.mac != *mac)?;
    let pin = Edit::SetNeighbour { address: entry.address, mac, device: hop.device.into() };
    let forward = hop.fdb_entry.map(|old| Edit::SetFdbEntry { mac, device: hop.device.into(), remote: old.remote });
    let diagnosis = leg.blame(culprit(leg.node_name(), hop.device.into(), entry, Some(mac)));
    Some([pin].into_iter().chain(forward).fold(diagnosis, |diagnosis, edit| diagnosis.quick_fix(leg.on_node(edit))))
}

/// `receiver` has turned a frame away for this MAC, and `sender` has it pinned for one of the receiver's addresses.
///
/// A cloud may want its gateway's MAC for every address, so an uplink's entry is wrong only if a frame shows it.
pub fn behind_refusal(sender: &NodeState, receiver: &NodeState, refused: Mac) -> Option<Diagnosis> {
    sender.node.neighbours.iter().filter(|entry| entry.permanent && entry.mac == refused).find_map(|entry| {
        let mac = receiver.node.link(receiver.node.holder_of(entry.address)?)?.mac.filter(|&mac| mac != refused)?;
        let device: Device = sender.node.link(entry.device)?.into();
        let pin = on_node(sender, Edit::SetNeighbour { address: entry.address, mac, device: device.clone() });
        Some(
            Diagnosis::from_state(Verdict::Dropped, culprit(sender.name.clone(), device, entry, Some(mac)))
                .quick_fix(pin),
        )
    })
}

/// Few networks pin the next hop of an uplink, and a wrong MAC there loses every packet without a trace.
fn of_uplink(case: &Case) -> Option<Diagnosis> {
    let (state, device) = (case.state, case.device().filter(|_| case.vanished() && !case.has_worked())?);
    let is_uplink = state.role(state.node.id, device.index) == Some(Role::Uplink);
    if !is_uplink || case.absence().is_some_and(|absence| absence.others_pass) {
        return None;
    }
    let route = case.hops.iter().rev().find_map(Hop::route)?;
    let next_hop = route.next_hop().unwrap_or(case.last().packet.wire_ends().1);
    let entry = pinned(&state.node, state.node.link(device.index)?, next_hop)?;
    let diagnosis =
        Diagnosis::new(Verdict::Lost, Confidence::Suspected, culprit(state.name.clone(), device.clone(), entry, None));
    Some(
        diagnosis
            .note(Note::NothingCameBack(device.clone()))
            .quick_fix(Task::CompareMac { address: next_hop, device })
            .quick_fix(case.network_task()),
    )
}

fn pinned<'a>(netns: &'a Netns, device: &Link, address: IpAddr) -> Option<&'a Neighbour> {
    netns.neighbours.iter().find(|entry| entry.permanent && (entry.device, entry.address) == (device.index, address))
}

fn culprit(place: String, device: Device, entry: &Neighbour, actual_mac: Option<Mac>) -> Culprit {
    Culprit::NeighbourEntry { place, device, address: entry.address, entry_mac: entry.mac, actual_mac }
}
