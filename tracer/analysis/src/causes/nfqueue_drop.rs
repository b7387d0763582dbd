//! A rule handed the packet to a program in user space, which is not there or did not let it pass.

use podpath_model::Action;

use super::{Cause, Class};
use crate::{
    Diagnosis, Note, RuleOwner, Task,
    case::Case,
    datapaths::policy_checks,
    flow::{self, QueueFate},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("nfqueue-drop", Class::Root) };

/// Deleting the rule would let through all that the program is there to judge, so there is no command.
fn explain(case: &Case) -> Option<Diagnosis> {
    let (rule, fate) = (case.firewall().rule()?, flow::queue_fate(case.last())?);
    let &Action::Queue { number, .. } = rule.candidate.action else { return None };
    let diagnosis = rule.blame(case, rule.culprit(case)).note(Note::Queued { number, fate });
    if fate == QueueFate::Judged && rule.candidate.owner() == Some(RuleOwner::PolicyAgent) {
        let diagnosis = diagnosis.quick_fix(super::tc_program_drop::check_policies(case));
        return Some(policy_checks::weigh_drop(case, &policy_checks::BOTH_SIDES, diagnosis));
    }
    Some(diagnosis.quick_fix(Task::CheckQueueReader(number)))
}
