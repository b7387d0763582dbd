//! The tunnel's forwarding entry for another node has an address that this node does not have.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Edit, PermanentFix, expected::NodePair};

pub static CAUSE: Cause = Cause { on_node_pair: Some(check), ..Cause::new("stale-fdb-entry", Class::Root) };

fn check(pair: &NodePair) -> Option<Diagnosis> {
    let (leg, far) = (pair.leg.as_ref()?, &pair.far.node);
    let hop = leg.tunnel_hop()?;
    let entry = hop.fdb_entry.filter(|entry| !far.owns(entry.remote))?;
    let actual = pair.far_tunnel?.local.filter(|&local| far.owns(local))?;
    // Anywhere but on the nodes' own subnet, the entry may rightly have the address of a NAT in front of that node.
    let mut subnets = leg.namespaces.uplinks().flat_map(|link| leg.namespaces.subnets(link.index, actual));
    subnets.find(|subnet| subnet.contains(&entry.remote) && subnet.contains(&actual))?;
    let culprit = Culprit::StaleFdbEntry {
        place: leg.node_name(),
        device: hop.device.into(),
        mac: entry.mac,
        remote: entry.remote,
        node: pair.far.name.clone(),
        actual,
    };
    let correct = Edit::SetFdbEntry { mac: entry.mac, device: hop.device.into(), remote: actual };
    Some(
        leg.blame(culprit)
            .quick_fix(leg.on_node(correct))
            .permanent_fix(PermanentFix::KeepCniAgentRunning { may_use_bgp: false }),
    )
}
