//! The encrypted packets reached the next node, and no packet came out of them there.

use std::net::IpAddr;

use podpath_model::Encapsulation;

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Task, Verdict,
    case::{Case, FarNode},
    datapaths::encryption,
    flow::DropKind,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("not-decrypted", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    by_far_node(case).or_else(|| by_drop(case))
}

fn by_far_node(case: &Case) -> Option<Diagnosis> {
    let Some(FarNode::DecryptedNothing(node)) = case.far_node else { return None };
    let outer = encryption::outer_packet(case).filter(|_| !case.has_worked())?;
    Some(suspect_keys(Verdict::Lost, node.to_owned(), outer.src.address, outer.encapsulation))
}

/// `ipsec-no-state` is the surer cause, if the node has no state at all for that peer.
fn by_drop(case: &Case) -> Option<Diagnosis> {
    let (peer, _) = case.last().packet.wire_ends();
    (case.drop_kind()? == DropKind::IpsecReceive)
        .then(|| suspect_keys(Verdict::Dropped, case.place(), peer, Encapsulation::Esp))
}

fn suspect_keys(verdict: Verdict, place: String, peer: IpAddr, encapsulation: Encapsulation) -> Diagnosis {
    Diagnosis::new(verdict, Confidence::Suspected, Culprit::Decryption { place, peer, encapsulation })
        .quick_fix(Task::CompareKeys(encapsulation))
}
