//! A rule or set member of the CNI's or kube-proxy's is gone, and the packet fell through to a drop that is innocent.

use podpath_model::{Action, FirewallRule};

use super::{Cause, Class};
use crate::{
    CalicoGuard, Culprit, Diagnosis, Note, PermanentFix, RuleOwner, RulePurpose, Task,
    case::{Case, MatchedRule, remedy},
    datapaths::{Gap, calico, kube_proxy, kube_router},
    firewall::{self, owner, trial},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("missing-firewall-rule", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let matched = case.firewall().rule()?;
    let guard = calico::guard(case, matched);
    if let Some(CalicoGuard::UnknownHost { source }) = guard
        && let Some(set) = calico::set_of_hosts(matched)
    {
        let culprit = Culprit::MissingSetMember { place: case.place(), set: set.to_owned(), member: source };
        return Some(blame(case, matched, culprit, guard));
    }
    let gap = if matched.candidate.rule.is_some() {
        calico::gap_before(matched, guard.as_ref()).or_else(|| kube_router::gap_before(matched))?
    } else {
        gap_before_policy(case, matched)?
    };
    let culprit = Culprit::MissingFirewallRule {
        place: case.place(),
        table: matched.candidate.table.name.clone(),
        chain: gap.chain.to_owned(),
        purpose: gap.purpose,
    };
    let is_unprogrammed = guard.is_some();
    let mut diagnosis = blame(case, matched, culprit, guard);
    // With no rule to test it, nothing is known of the set.
    diagnosis.notes.retain(|note| !matches!(note, Note::CalicoGuard(CalicoGuard::UnknownHost { .. })));
    if gap.purpose == RulePurpose::Jump {
        diagnosis = diagnosis.note(owner::target(&gap.rule).map(|chain| Note::NothingJumpsTo(chain.to_owned())));
    }
    // An accept in its place would get round the network policies, so no command is given.
    Some(if is_unprogrammed {
        diagnosis
    } else {
        diagnosis.quick_fix(Task::RestartOwner(gap.owner)).permanent_fix(PermanentFix::FindWhatFlushesRules)
    })
}

fn blame(case: &Case, matched: &MatchedRule, culprit: Culprit, guard: Option<CalicoGuard>) -> Diagnosis {
    let diagnosis = matched.blame(case, culprit).so(case.dropped()).note(matched.note());
    match guard {
        Some(guard) => diagnosis.note(Note::CalicoGuard(guard.clone())).quick_fix(Task::SatisfyCalico(guard)),
        None => diagnosis,
    }
}

/// The absent rule with which the packet would not have reached the chain's policy. If it takes several, the first.
fn gap_before_policy<'a>(case: &Case, policy: &MatchedRule<'a>) -> Option<Gap<'a>> {
    let (ruleset, table) = (case.snapshot()?.ruleset.value()?, policy.candidate.table);
    let mut gaps = missing_jumps(policy);
    gaps.extend(calico::forward_gaps(table).into_iter().chain(kube_proxy::forward_gaps(ruleset, table)));
    let is_enough = |gaps: &[Gap]| {
        let restored =
            gaps.iter().fold((**ruleset).clone(), |rules, gap| trial::with_added(&rules, table, gap.chain, &gap.rule));
        remedy::obstacles(&restored, policy.hook, &policy.fields).iter().all(|obstacle| obstacle.rule.is_some())
    };
    let alone = gaps.iter().position(|gap| is_enough(std::slice::from_ref(gap)));
    let index = alone.or_else(|| (gaps.len() > 1 && is_enough(&gaps)).then_some(0))?;
    Some(gaps.swap_remove(index))
}

/// The cluster's programs name the chain that a built-in chain calls after that chain.
fn missing_jumps<'a>(policy: &MatchedRule<'a>) -> Vec<Gap<'a>> {
    let (table, base) = (policy.candidate.table, policy.candidate.chains[0]);
    let is_named_after = |name: &str| name.ends_with(&base.name) || base.name == "FORWARD" && name.ends_with("-FWD");
    let gap = |chain: &'a podpath_model::Chain| {
        let owner = owner::of_chain(table, chain)
            .filter(|&owner| RuleOwner::is_clusters(owner) && is_named_after(&chain.name))?;
        let rule = FirewallRule { actions: vec![Action::Jump(chain.name.clone())], ..FirewallRule::default() };
        Some(Gap { owner, chain: &base.name, purpose: RulePurpose::Jump, rule })
    };
    firewall::unreached_chains(table).filter_map(gap).collect()
}
