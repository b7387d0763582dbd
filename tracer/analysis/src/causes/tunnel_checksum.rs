//! A VXLAN or Geneve packet came in with a bad UDP checksum.

use super::{Cause, Class};
use crate::{
    Basis, Command, Culprit, Diagnosis, Edit, Note, PermanentFix, Site, Task, Verdict, case::Case, datapaths::tunnel,
    flow::DropKind, names::host_name,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("tunnel-checksum", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let outer = tunnel::turned_away(case).filter(|outer| outer.port().is_some())?;
    let is_checksum = match case.drop_kind()? {
        DropKind::UdpChecksum => true,
        DropKind::TunnelReceive => false,
        // With a socket and a device to take the packet, the checksum is UDP's one remaining reason to free it.
        _ => {
            case.drop_basis() == Basis::Inferred
                && tunnel::devices(case.state).any(|device| tunnel::takes(device, outer))
        }
    };
    let own = tunnel::devices(case.state).find(|device| tunnel::listens_for(device, outer)).filter(|_| is_checksum)?;
    let peer = outer.src.address;
    let command = Command {
        site: Site::Node(host_name(case.state, peer)),
        edit: Edit::DisableChecksumOffload { device: own.name.clone() },
    };
    let diagnosis = Diagnosis::new(Verdict::Dropped, case.drop_confidence(), Culprit::TunnelChecksum { peer })
        .so(case.dropped())
        .note(Note::ChecksumSuspects)
        .quick_fix(command)
        .quick_fix(Task::CheckPeersTunnelName)
        .permanent_fix(PermanentFix::UpgradeDriver);
    Some(diagnosis)
}
