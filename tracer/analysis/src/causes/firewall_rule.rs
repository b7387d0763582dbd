//! A firewall rule dropped or rejected the packet.

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Fact, NamedRule, Task,
    case::{Case, FirewallDrop},
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), wants_deep_probes: true, ..Cause::new("firewall-rule", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    match case.firewall() {
        FirewallDrop::Rule(rule) => {
            let diagnosis = rule.blame(case, rule.culprit(case)).note(case.error_reply());
            Some(diagnosis.quick_fix(Task::DeleteOrPrecedeRule(rule.named())))
        }
        FirewallDrop::OneOf(candidates) => {
            let rules: Vec<_> = candidates.iter().map(NamedRule::from).collect();
            let culprit = Culprit::FirewallRules { place: case.place(), rules: rules.clone() };
            let mut diagnosis = Diagnosis::new(case.verdict(), Confidence::Suspected, culprit)
                .quick_fix(Task::WatchCounters(rules.first()?.clone().into()));
            for rule in rules {
                diagnosis = diagnosis.inferred(Fact::RuleMatches(rule.into()));
            }
            Some(diagnosis)
        }
        FirewallDrop::Undetermined | FirewallDrop::NoRule(_) => None,
    }
}
