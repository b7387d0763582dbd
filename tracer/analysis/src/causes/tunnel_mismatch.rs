//! An encapsulated packet came in, and no tunnel of the node has its kind, port and VNI.

use podpath_model::{Encapsulation, Endpoint, NodeState, Tunnel};

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Effect, Note, PermanentFix, Task, Verdict, case::Case, datapaths::tunnel, expected::NodePair,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), on_node_pair: Some(of_pair), ..Cause::new("tunnel-mismatch", Class::Root) };

const MAX_TUNNELS_LISTED: usize = 3;

fn explain(case: &Case) -> Option<Diagnosis> {
    let (receiver, outer) = tunnel::undelivered(case)?;
    diagnose(receiver, outer)
}

/// The near node's VXLAN device would send what the far one's does not take.
fn of_pair(pair: &NodePair) -> Option<Diagnosis> {
    let leg = pair.leg.as_ref().filter(|_| pair.far_tunnel.is_some_and(|tunnel| tunnel.up))?;
    let (port, vni) = leg.tunnel_hop()?.device.kind.port_and_vni()?;
    let key = leg.outer_query()?.key;
    let [src, dst] = [key.src, key.dst].map(|address| Endpoint { address, port });
    diagnose(pair.far, Tunnel { vni, ..Tunnel::new(Encapsulation::Vxlan, src, dst) })
}

fn diagnose(receiver: &NodeState, outer: Tunnel) -> Option<Diagnosis> {
    if outer.encapsulation.is_encrypted() || tunnel::devices(receiver).any(|device| tunnel::takes(device, outer)) {
        return None;
    }
    let (place, peer) = (receiver.name.clone(), outer.src.address);
    let own = tunnel::devices(receiver).take(MAX_TUNNELS_LISTED).map(|device| (device.name.clone(), device.kind));
    let culprit = Culprit::TunnelSettings {
        place: place.clone(),
        peer,
        encapsulation: outer.encapsulation,
        port: outer.port(),
        vni: outer.vni,
    };
    let diagnosis = Diagnosis::from_state(Verdict::Dropped, culprit)
        .so(Effect::Dropped { place })
        .note(Note::OwnTunnels(own.collect()))
        .quick_fix(Task::MatchTunnels { peer })
        .permanent_fix(PermanentFix::SameCniEverywhere);
    Some(diagnosis)
}
