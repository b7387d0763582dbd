//! The client is outside the `loadBalancerSourceRanges` of the Service.

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Task,
    case::Case,
    datapaths::kube_proxy::{self, Refusal},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("load-balancer-source-ranges", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let rule = kube_proxy::refused_for(case, Refusal::SourceRanges)?;
    let culprit = Culprit::SourceRanges { service: case.flow.asked_for(), source: case.last().packet.sender() };
    Some(rule.blame(case, culprit).so(case.dropped()).note(rule.note()).quick_fix(Task::WidenSourceRanges))
}
