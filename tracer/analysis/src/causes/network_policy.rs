//! A network policy denies the packet. The datapath shows that, or else the API's policies do.

use std::net::IpAddr;

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Effect, Fact, Note, PolicyCheck, PolicySelection, RuleOwner, Task, TrafficSide,
    Verdict,
    case::Case,
    datapaths::{
        calico, cilium, policy,
        policy_checks::{self, BOTH_SIDES},
    },
    flow::DropKind,
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("network-policy", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    [in_chain, in_cilium, in_other_engine, on_far_node].into_iter().find_map(|test| test(case))
}

fn in_chain(case: &Case) -> Option<Diagnosis> {
    let rule = case.firewall().rule().filter(|rule| calico::guard(case, rule).is_none())?;
    Some(policy::diagnose(case, rule)?.so(Effect::Rejected { place: case.place() }))
}

fn in_cilium(case: &Case) -> Option<Diagnosis> {
    let drop = super::tc_program_drop::diagnose(case)?;
    let Culprit::TcProgram { cilium_reason: Some(reason), .. } = drop.culprit else { return None };
    if !cilium::is_policy(reason) {
        return None;
    }
    let drop = drop.quick_fix(super::tc_program_drop::check_policies(case));
    // No NetworkPolicy can override a deny rule of Cilium's own.
    Some(if reason == cilium::DENY_RULE { drop } else { policy_checks::weigh_drop(case, &BOTH_SIDES, drop) })
}

/// The rules of a policy agent and the flows of Open vSwitch name no policy, so the API has to.
fn in_other_engine(case: &Case) -> Option<Diagnosis> {
    let rule = case.firewall().rule().filter(|rule| rule.candidate.owner() == Some(RuleOwner::PolicyAgent));
    if rule.is_none() && case.drop_kind() != Some(DropKind::OpenVswitch) {
        return None;
    }
    // A queue that nobody reads drops everything, whatever the policies say.
    if crate::flow::queue_fate(case.last()).is_some() {
        return None;
    }
    let check = policy_checks::denial_here(case, &BOTH_SIDES)?;
    let culprit = culprit(&check, case.last().packet.tuple.src.address);
    let diagnosis = match rule {
        Some(rule) => rule.blame(case, culprit),
        None => Diagnosis::new(case.verdict(), Confidence::Inferred, culprit),
    };
    Some(policy_checks::weigh_drop(case, &BOTH_SIDES, diagnosis.so(Effect::Rejected { place: case.place() })))
}

/// The server's node was not traced. Its policies deny the request, and this cluster enforces policies.
fn on_far_node(case: &Case) -> Option<Diagnosis> {
    if !case.is_request() || !case.vanished() || case.far_node.is_some() || case.has_worked() {
        return None;
    }
    let checks = policy_checks::of_failure(case);
    let check = checks.into_iter().find(|check| check.side == TrafficSide::Ingress && check.is_denied())?;
    if !policy_checks::are_enforced(case.state) {
        return None;
    }
    let selection = PolicySelection { pod: check.pod.clone(), side: check.side, policies: check.selected_by.clone() };
    let culprit = culprit(&check, case.last().packet.tuple.src.address);
    let diagnosis = Diagnosis::new(Verdict::Lost, Confidence::Suspected, culprit)
        .note(case.device().map(Note::NothingCameBack))
        .note(Note::PoliciesDeny(check.clone().into()))
        .inferred(Fact::SelectedByPolicies(selection));
    let diagnosis = policy_checks::with_openings(&[check], diagnosis).quick_fix(Task::TraceThere(case.network().to));
    Some(policy_checks::with_mesh_port(case, diagnosis))
}

fn culprit(check: &PolicyCheck, source: IpAddr) -> Culprit {
    let PolicyCheck { pod, side, selected_by, .. } = check;
    Culprit::NetworkPolicy { pod: pod.to_string(), side: *side, source, policies: selected_by.clone(), denied_by: None }
}
