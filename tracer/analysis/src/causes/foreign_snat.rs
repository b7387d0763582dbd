//! An SNAT rule that is not the cluster's gave the packet a source that no answer can get back to.

use super::{Cause, Class};
use crate::{AppliedBy, Confidence, Culprit, Diagnosis, Effect, HopStep, Task, Verdict, case::Case};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("foreign-snat", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    if !case.vanished() || !case.is_request() || case.has_worked() {
        return None;
    }
    let (place, rule, source) = case.hops.iter().rev().find_map(|hop| match (&hop.step, &hop.by) {
        (HopStep::Snat { to, .. }, Some(AppliedBy::NatRule { rule, .. })) => Some((&hop.name, rule, to.ip)),
        _ => None,
    })?;
    if rule.owner.is_some() || case.state.hosts(source) {
        return None;
    }
    // The outside may route a pool of addresses to the node. Other nodes know no such pool.
    let is_for_cluster = super::foreign_dnat::is_spoken_for(case);
    let confidence = if is_for_cluster { Confidence::Inferred } else { Confidence::Suspected };
    let culprit = Culprit::RewritingRule { place: place.clone(), rule: rule.clone() };
    Some(
        Diagnosis::new(Verdict::Lost, confidence, culprit)
            .so(Effect::LeftWithForeignSource { source })
            .quick_fix(Task::ReviewRule(rule.clone())),
    )
}
