//! The tunnel has no forwarding entry that says which node has the next hop's MAC.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Task, datapaths::cni, expected::RemoteLeg};

pub static CAUSE: Cause = Cause { on_remote_leg: Some(check), ..Cause::new("missing-fdb-entry", Class::Root) };

fn check(leg: &RemoteLeg) -> Option<Diagnosis> {
    let hop = leg.tunnel_hop().filter(|hop| hop.fdb_entry.is_none())?;
    let (neighbour, fdb) = (hop.neighbour?, leg.node().fdb.as_ref()?);
    if fdb.iter().any(|entry| entry.device == hop.device.index && entry.is_default()) {
        return None;
    }
    let culprit = Culprit::FdbEntry {
        place: leg.node_name(),
        device: hop.device.into(),
        mac: neighbour.mac,
        next_hop: hop.gateway,
    };
    Some(leg.blame(culprit).quick_fix(Task::RestartCniAgent(cni::recognise(leg.namespaces.state))))
}
