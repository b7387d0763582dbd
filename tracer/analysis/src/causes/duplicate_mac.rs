//! The tunnel devices of two nodes have the same MAC, as they do when udev derives it from a cloned machine ID.

use podpath_model::Neighbour;

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, PermanentFix, Task, expected::RemoteLeg};

pub static CAUSE: Cause = Cause { on_remote_leg: Some(check), ..Cause::new("duplicate-mac", Class::Root) };

fn check(leg: &RemoteLeg) -> Option<Diagnosis> {
    let hop = leg.tunnel_hop()?;
    let mac = hop.neighbour?.mac;
    // An entry that no route uses is left over from a node that has gone.
    let is_twin = |entry: &&Neighbour| {
        let mut next_hops = leg.node().routes.iter().flat_map(|route| &route.next_hops);
        (entry.device, entry.mac) == (hop.device.index, mac)
            && entry.address != hop.gateway
            && next_hops.any(|used| used.gateway == Some(entry.address))
    };
    let twins = leg.node().neighbours.iter().filter(is_twin).count();
    (hop.device.mac == Some(mac) || twins > 0).then(|| {
        let culprit = Culprit::DuplicateMac { place: leg.node_name(), device: hop.device.into(), mac };
        leg.blame(culprit)
            .quick_fix(Task::RenewTunnelMac(hop.device.into()))
            .permanent_fix(PermanentFix::UniqueMachineIds)
    })
}
