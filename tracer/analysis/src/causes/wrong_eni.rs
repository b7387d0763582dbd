//! Another rule or route sent the pod's packet out by an ENI that does not have its address.

use super::{Cause, Class};
use crate::{
    AppliedBy, Confidence, Culprit, Diagnosis, Program, RulePurpose, Task, author, case::Case, datapaths::aws,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("wrong-eni", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let exit = aws::WrongExit::of(case).filter(|exit| !exit.missed_its_table() && !exit.path.lacks_rule())?;
    let marked_by = case.hops.iter().find_map(|hop| match &hop.by {
        Some(AppliedBy::MarkRule { rule, .. }) if exit.is_due_to_mark() => Some(rule),
        _ => None,
    });
    let place = case.place();
    Some(match marked_by {
        // The CNI marks the packet and does not translate it, so its two chains disagree on what is in the VPC.
        Some(rule) if aws::is_own_chain(rule.chain()) => {
            let (table, chain) = (rule.table.clone(), rule.chain().to_owned());
            let diagnosis =
                exit.blame(Culprit::MissingFirewallRule { place, table, chain, purpose: RulePurpose::VpcExemption });
            Diagnosis { confidence: Confidence::Inferred, ..diagnosis }
                .quick_fix(Task::RestartCniAgent(Some(Program::AwsCni)))
        }
        Some(rule) => {
            exit.blame(Culprit::RewritingRule { place, rule: rule.clone() }).quick_fix(Task::ReviewRule(rule.clone()))
        }
        None => exit.complete(author::with_route_owner(exit.blame(Culprit::route(place, exit.route)))),
    })
}
