//! kube-proxy's rules on the node disagree with the Service's EndpointSlices.

use std::time::Duration;

use podpath_model::ObjectName;

use super::{Cause, Class};
use crate::{
    Culprit, Diagnosis, Effect, Note, Task,
    case::{AskedService, Case},
    datapaths::kube_proxy::{self, Refusal},
};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), misdirects: true, ..Cause::new("stale-service-rules", Class::Root) };

/// kube-proxy may take this long to follow a change.
const RULES_LAG: Duration = Duration::from_secs(10);

fn explain(case: &Case) -> Option<Diagnosis> {
    let service = case.flow.parties.service.as_ref()?;
    let changed = case.state.api_cache.endpoints_changed(service);
    if changed.is_some_and(|time| case.flow.first_seen.since(time) < RULES_LAG) {
        return None;
    }
    let culprit = || Culprit::ServiceRules { service: service.clone() };
    let diagnosis = rejects_despite_endpoints(case, culprit())
        .or_else(|| rejects_known_port(case, culprit()))
        .or_else(|| picks_gone_backend(case, service, culprit()))?;
    Some(diagnosis.quick_fix(Task::RestartKubeProxy))
}

fn rejects_despite_endpoints(case: &Case, culprit: Culprit) -> Option<Diagnosis> {
    let rejection = kube_proxy::without_endpoints(case)?;
    let ready = AskedService::of(case)?.ready_on_port()?;
    // Under IPVS, a traffic policy of Local with no endpoint on this node looks the same.
    let is_ipvs = case.state.is_ipvs_address(case.flow.tuple.dst.address);
    if !ready.iter().any(|endpoint| !is_ipvs || endpoint.node.as_ref() == Some(&case.state.name)) {
        return None;
    }
    let addresses = ready.iter().map(|endpoint| endpoint.address).collect();
    Some(kube_proxy::blame_instead(rejection, culprit).note(Note::Endpoints(addresses)))
}

/// The API has the address and the port, and kube-proxy's rules say that no Service does.
fn rejects_known_port(case: &Case, culprit: Culprit) -> Option<Diagnosis> {
    AskedService::of(case)?.port()?;
    let rule =
        kube_proxy::refused_for(case, Refusal::NoSuchPort).or(kube_proxy::refused_for(case, Refusal::Unallocated))?;
    Some(rule.blame(case, culprit).so(Effect::Rejected { place: case.place() }).note(rule.note()))
}

/// A new connection failed at an address that the Service no longer has.
fn picks_gone_backend(case: &Case, service: &ObjectName, culprit: Culprit) -> Option<Diagnosis> {
    let is_new = case.last().packet.segment().is_some_and(|segment| segment.opens());
    let backend = case.flow.backend.filter(|_| is_new && case.verdict().is_failure())?;
    let endpoints: Vec<_> = case.state.api_cache.endpoints(service)?.iter().map(|endpoint| endpoint.address).collect();
    if endpoints.contains(&backend.address) {
        return None;
    }
    Some(Diagnosis::from_state(case.verdict(), culprit).so(Effect::SentToGoneBackend).note(Note::Endpoints(endpoints)))
}
