//! The address is in the Service range, and no Service has it.

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Task,
    case::Case,
    datapaths::kube_proxy::{self, Refusal},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("unallocated-cluster-ip", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let rule = kube_proxy::refused_for(case, Refusal::Unallocated)?;
    // If the API has a Service there, kube-proxy has yet to learn of it.
    if case.flow.parties.service.is_some() {
        return None;
    }
    let culprit = Culprit::UnallocatedAddress { address: case.flow.tuple.dst.address };
    Some(rule.blame(case, culprit).so(case.dropped()).note(rule.note()).quick_fix(Task::ResolveServiceAgain))
}
