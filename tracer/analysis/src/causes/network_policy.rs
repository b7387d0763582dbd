//! A network policy denies the packet: in a pod's chain of Calico's or kube-router's, or in Cilium's program.

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Effect, TrafficSide,
    case::Case,
    datapaths::{calico, cilium, policy},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("network-policy", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let both_sides = [TrafficSide::Egress, TrafficSide::Ingress];
    in_chain(case).or_else(|| Some(policy::with_selecting(case, &both_sides, in_cilium(case)?)))
}

fn in_chain(case: &Case) -> Option<Diagnosis> {
    let rule = case.firewall().rule().filter(|rule| calico::guard(case, rule).is_none())?;
    Some(policy::diagnose(case, rule)?.so(Effect::Rejected { place: case.place() }))
}

fn in_cilium(case: &Case) -> Option<Diagnosis> {
    let drop = super::tc_program_drop::diagnose(case)?;
    let Culprit::TcProgram { cilium_reason: Some(reason), .. } = drop.culprit else { return None };
    cilium::is_policy(reason).then(|| drop.quick_fix(super::tc_program_drop::check_policies(case)))
}
