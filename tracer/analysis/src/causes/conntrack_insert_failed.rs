//! A new connection that no rule drops was lost at the hook where conntrack confirms its entry.

use podpath_model::{NetfilterHook, connection_state};

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Fact, Note, Task, Verdict,
    case::{Case, FirewallDrop},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("conntrack-insert-failed", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let FirewallDrop::NoRule(hooks) = case.firewall() else { return None };
    let last = case.last();
    let entry = last.conntrack?;
    let is_new_and_translated = last.connection_state == connection_state::NEW && entry.has_nat();
    let is_at_postrouting =
        hooks.iter().any(|hook| hook.number == NetfilterHook::POSTROUTING) && last.device == last.routed_to;
    if !is_new_and_translated || !is_at_postrouting {
        return None;
    }
    let culprit = Culprit::ConntrackClash { place: case.place(), source: entry.reply.dst.address };
    let diagnosis = Diagnosis::new(Verdict::Dropped, Confidence::Inferred, culprit)
        .so(case.dropped())
        .note(Note::ClashCauses)
        .quick_fix(Task::WidenSnat)
        .observed(Fact::ConntrackExpectsReply(entry.reply))
        .inferred(Fact::NoRuleMatches);
    Some(diagnosis)
}
