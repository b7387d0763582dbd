//! kube-proxy's rules, IPVS or an eBPF balancer turn away a Service that has no ready endpoint.

use super::{Cause, Class};
use crate::{Diagnosis, Task, case::NoBackend, datapaths::kube_proxy};

pub static CAUSE: Cause = Cause {
    on_failure: Some(|case| explain(NoBackend::of(case)?)),
    on_probe: Some(|case| explain(NoBackend::at_socket(case)?)),
    ..Cause::new("service-without-endpoints", Class::Consequence)
};

fn explain(NoBackend { state, rejection, service }: NoBackend) -> Option<Diagnosis> {
    let rejection = rejection.quick_fix(Task::CheckSelectorAndReadiness);
    Some(match service {
        Some(service) => kube_proxy::point_to_cut_off_pods(state, service.name, rejection),
        None => rejection,
    })
}
