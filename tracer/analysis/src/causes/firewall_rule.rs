//! A firewall rule dropped or rejected the packet.

use podpath_model::Action;

use super::{Cause, Class};
use crate::{
    CalicoGuard, Confidence, Culprit, Diagnosis, Fact, NamedRule, Note, Task,
    case::{Case, FirewallDrop, MatchedRule, remedy},
    datapaths::calico,
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), wants_deep_probes: true, ..Cause::new("firewall-rule", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    match case.firewall() {
        // A policy has a cause of its own.
        FirewallDrop::Rule(rule) => rule.candidate.rule.map(|_| one_rule(case, rule)),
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

fn one_rule(case: &Case, rule: &MatchedRule) -> Diagnosis {
    let mut diagnosis = rule.blame(case, rule.culprit(case)).note(case.error_reply());
    if let Action::Tproxy { port } = *rule.candidate.action {
        return diagnosis.note(Note::NoTransparentProxy { port }).quick_fix(Task::StartProxy);
    }
    let Some(guard) = calico::guard(case, rule) else { return remedy::advise(case, rule, diagnosis) };
    // The rule is innocent then, and a cause that names the route should win.
    if matches!(guard, CalicoGuard::NoRouteBack { .. }) {
        diagnosis.confidence = Confidence::Suspected;
    }
    diagnosis.note(Note::CalicoGuard(guard.clone())).quick_fix(Task::SatisfyCalico(guard))
}
