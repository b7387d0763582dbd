//! No rule accepted the packet, and its chain's policy is DROP.

use super::{Cause, Class, missing_snat};
use crate::{
    Diagnosis, Note,
    case::{Case, remedy},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("firewall-policy", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    // kube-proxy accepts an outside client's connection by the mark that also has it masqueraded.
    let policy = case
        .firewall()
        .rule()
        .filter(|matched| matched.candidate.rule.is_none() && missing_snat::for_service(case).is_none())?;
    Some(remedy::advise(case, policy, policy.blame(case, policy.culprit(case)).note(Note::NoRuleAccepted)))
}
