//! The socket call failed, although the pod has an address and a route.

use super::{Cause, Class};
use crate::{
    Confidence, Culprit, Diagnosis, Note, Task, Verdict,
    case::{AskedService, ProbeCase, Unsent},
    datapaths::cilium,
};

pub static CAUSE: Cause = Cause { on_probe: Some(explain), ..Cause::new("connect-failed", Class::Unexplained) };

fn explain(case: &ProbeCase) -> Option<Diagnosis> {
    let unsent = Unsent::of(case)?;
    let culprit = Culprit::SocketError { place: unsent.attempt.source.clone(), error: unsent.error.to_owned() };
    let diagnosis = Diagnosis::new(Verdict::NoPath, Confidence::Suspected, culprit);
    let (state, target) = (unsent.state, unsent.attempt.target.address);
    let service = AskedService::of_unsent(&unsent);
    // kube-proxy's rules name every Service, and it turns away packets, not calls.
    let may_be_balanced = state.services.is_empty() && (service.is_some() || cilium::has_programs(state));
    if !may_be_balanced || !unsent.may_be_refused_by_balancer() || state.hosts(target) {
        return Some(diagnosis.note(Note::HasAddressAndRoute).quick_fix(Task::LookForSocketFilter));
    }
    let diagnosis = match service.and_then(AskedService::ready_on_port) {
        Some(ready) => diagnosis
            .note(Note::Endpoints(ready.iter().map(|endpoint| endpoint.address).collect()))
            .quick_fix(Task::CompareBalancer),
        None => diagnosis.note(Note::MayHaveNoBackend).quick_fix(Task::CheckSelectorAndReadiness),
    };
    Some(diagnosis.quick_fix(Task::LookForSocketFilter))
}
