//! The node has no route to the pods of another node, which its CNI should have installed.

use podpath_model::{Neighbour, TableId};

use super::{Cause, Class};
use crate::{
    Culprit, Device, Diagnosis, Edit, Effect, Note, PermanentFix, Program, Task, datapaths::cni, expected::RemoteLeg,
};

pub static CAUSE: Cause = Cause { on_remote_leg: Some(check), ..Cause::new("missing-peer-route", Class::Root) };

fn check(leg: &RemoteLeg) -> Option<Diagnosis> {
    let peers = leg.peer_routing.filter(|_| leg.lacks_peer_route())?;
    let (destination, cni) = (leg.end.address, cni::recognise(leg.namespaces.state));
    let block = peers.block_of(destination);
    let culprit = Culprit::MissingRoute { place: leg.node_name(), destination, device: peers.tunnel.map(Device::from) };
    let diagnosis = leg.blame(culprit).so(Effect::NoWayToPeer { block }).note(Note::InstalledBy(cni)).permanent_fix(
        PermanentFix::KeepCniAgentRunning { may_use_bgp: peers.tunnel.is_none() && cni != Some(Program::Flannel) },
    );
    // The far end of the tunnel has an address in its node's block, and its neighbour entry outlives the route.
    let is_far_end = |entry: &&Neighbour| {
        peers.tunnel.is_some_and(|tunnel| tunnel.index == entry.device) && block.contains(&entry.address)
    };
    Some(match leg.node().neighbours.iter().find(is_far_end).zip(peers.tunnel) {
        Some((far_end, tunnel)) => {
            let edit = Edit::AddRoute {
                prefix: block,
                gateway: Some(far_end.address),
                device: tunnel.into(),
                table: TableId::MAIN,
            };
            diagnosis.quick_fix(leg.on_node(edit))
        }
        None => diagnosis.quick_fix(Task::RestartCniAgent(cni)),
    })
}
