//! A network policy denies the packet: in a pod's chain of Calico's or kube-router's, or in Cilium's program.

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Effect, Task, TrafficSide,
    case::Case,
    datapaths::{calico, cilium, policy},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("network-policy", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let diagnosis = in_chain(case).or_else(|| in_cilium(case))?;
    Some(policy::with_selecting(case, &[TrafficSide::Egress, TrafficSide::Ingress], diagnosis))
}

fn in_chain(case: &Case) -> Option<Diagnosis> {
    let rule = case.firewall().rule().filter(|rule| calico::guard(case, rule).is_none())?;
    let diagnosis = rule.blame(case, policy::enforced_by(case, rule)?);
    Some(diagnosis.so(Effect::Rejected { place: case.place() }).note(rule.note()).quick_fix(Task::AllowInNetworkPolicy))
}

fn in_cilium(case: &Case) -> Option<Diagnosis> {
    let drop = super::tc_program_drop::diagnose(case)?;
    let Culprit::TcProgram { cilium_reason: Some(reason), .. } = drop.culprit else { return None };
    cilium::is_policy(reason).then(|| drop.quick_fix(super::tc_program_drop::check_policies(case)))
}
