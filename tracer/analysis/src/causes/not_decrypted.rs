//! The encrypted packets reached the next node, and no packet came out of them there.

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Task, Verdict,
    case::{Case, FarNode},
    datapaths::encryption,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("not-decrypted", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let Some(FarNode::DecryptedNothing(node)) = case.far_node else { return None };
    let outer = encryption::outer_packet(case).filter(|_| !case.has_worked())?;
    let culprit =
        Culprit::Decryption { place: node.to_owned(), peer: outer.src.address, encapsulation: outer.encapsulation };
    Some(
        Diagnosis::new(Verdict::Lost, Confidence::Suspected, culprit).quick_fix(Task::CompareKeys(outer.encapsulation)),
    )
}
