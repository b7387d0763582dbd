//! A route leads into a WireGuard device that has no peer for the address, or no endpoint for that peer.

use podpath_model::LinkKind;

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Note, Task, Verdict, case::Case, datapaths::cni, expected::RemoteLeg, flow::DropKind};

pub static CAUSE: Cause = Cause {
    on_failure: Some(no_endpoint),
    on_remote_leg: Some(no_peer),
    ..Cause::new("wireguard-no-peer", Class::Root)
};

/// This holds in both directions, since WireGuard takes from a peer only the sources that it would send to it.
fn no_peer(leg: &RemoteLeg) -> Option<Diagnosis> {
    let (node, address) = (leg.node(), leg.end.address);
    let device = leg.exit().filter(|link| link.kind == LinkKind::WireGuard)?;
    let peers = node.wireguard_peers.value()?.iter().filter(|peer| peer.device == device.index).count();
    if node.wireguard_peer(device.index, address).is_some() {
        return None;
    }
    let culprit = Culprit::WireGuardPeer { place: leg.node_name(), device: device.into(), address, has_peer: false };
    let diagnosis = leg
        .blame(culprit)
        .note(Note::AllowedIps { peers })
        .quick_fix(Task::SetWireGuardPeer(cni::recognise(leg.namespaces.state)));
    Some(diagnosis)
}

/// A peer behind NAT may have none for good reason, so it takes a dropped packet to make this a fault.
fn no_endpoint(case: &Case) -> Option<Diagnosis> {
    if case.drop_kind()? != DropKind::WireGuardTransmit || !case.ended_in_node() {
        return None;
    }
    let (device, (_, address)) = (case.device()?, case.last().packet.wire_ends());
    case.state.node.wireguard_peer(device.index, address).filter(|peer| peer.endpoint.is_none())?;
    let culprit = Culprit::WireGuardPeer { place: case.place(), device, address, has_peer: true };
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, culprit)
        .so(case.dropped())
        .quick_fix(Task::SetWireGuardPeer(cni::recognise(case.state)));
    Some(diagnosis)
}
