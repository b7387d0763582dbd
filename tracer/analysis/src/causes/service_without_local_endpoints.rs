//! A Service's traffic policy is `Local`, and the node has none of its endpoints.

use podpath_model::ServiceEntry;

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Effect, Task, TrafficPolicyField, case::Case, datapaths::kube_proxy};

pub static CAUSE: Cause =
    Cause { on_failure: Some(explain), ..Cause::new("service-without-local-endpoints", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let rule = kube_proxy::refused_for(case, kube_proxy::Refusal::NoLocalEndpoints)?;
    let field =
        case.state.service_at(case.flow.tuple.protocol, case.flow.tuple.dst).map(|service| match service.entry {
            ServiceEntry::ClusterIp(_) => TrafficPolicyField::Internal,
            ServiceEntry::External(_) | ServiceEntry::NodePort => TrafficPolicyField::External,
        });
    let diagnosis = rule.blame(case, Culprit::TrafficPolicy { service: case.flow.asked_for(), field });
    Some(diagnosis.so(Effect::Rejected { place: case.place() }).note(rule.note()).quick_fix(Task::RunLocalEndpoint))
}
