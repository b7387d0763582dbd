//! No rule accepted the packet, and its chain's policy is DROP.

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Note, PermanentFix, RulePurpose, Task,
    case::{Case, MatchedRule, remedy},
    datapaths::cni,
    firewall::owner,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("firewall-policy", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let policy = case.firewall().rule().filter(|matched| matched.candidate.rule.is_none())?;
    let by_policy =
        || remedy::advise(case, policy, policy.blame(case, policy.culprit(case)).note(Note::NoRuleAccepted));
    Some(missing_jump(case, policy).unwrap_or_else(by_policy))
}

/// The CNI would have accepted the packet. An accept in its place would get round the network policies.
fn missing_jump(case: &Case, policy: &MatchedRule) -> Option<Diagnosis> {
    let (table, base) =
        (policy.candidate.table, policy.candidate.chains.first().filter(|base| base.name == "FORWARD")?);
    let is_left_out = |name: &str| {
        let is_called =
            table.chains.iter().flat_map(|chain| &chain.rules).any(|rule| owner::target(rule) == Some(name));
        table.chain(name).is_some_and(|chain| !chain.rules.is_empty()) && !is_called
    };
    let (_, cni) = cni::FORWARD_CHAINS.into_iter().find(|(name, _)| is_left_out(name))?;
    let culprit = Culprit::MissingFirewallRule {
        place: case.place(),
        table: table.name.clone(),
        chain: base.name.clone(),
        purpose: RulePurpose::CniJump,
    };
    let diagnosis = Diagnosis::from_state(case.verdict(), culprit).so(case.dropped()).note(policy.note());
    Some(diagnosis.quick_fix(Task::RestartCniAgent(Some(cni))).permanent_fix(PermanentFix::FindWhatFlushesRules))
}
