//! A Service has ready pods, and its EndpointSlices lack the port, as when no container declares a named `targetPort`.

use super::{Cause, Class};
use crate::{Culprit, Diagnosis, Note, Task, case::NoBackend, datapaths::kube_proxy};

pub static CAUSE: Cause = Cause {
    on_failure: Some(|case| explain(NoBackend::of(case)?)),
    on_probe: Some(|case| explain(NoBackend::at_socket(case)?)),
    ..Cause::new("target-port-not-found", Class::Root)
};

fn explain(NoBackend { rejection, service, .. }: NoBackend) -> Option<Diagnosis> {
    let service = service?;
    let ready = service.ready_endpoints().filter(|ready| !ready.is_empty())?;
    let (api_service, port_name) = service.port()?;
    if !service.ready_on_port()?.is_empty() {
        return None;
    }
    // Without a selector the slices are written by hand, and `targetPort` is ignored.
    let target_port = api_service.named_target_ports.get(port_name).filter(|_| api_service.selector.is_some());
    let culprit = Culprit::TargetPort {
        service: service.name.clone(),
        port_name: port_name.to_owned(),
        target_port: target_port.cloned(),
    };
    let task = if target_port.is_some() { Task::NameContainerPort } else { Task::NameSlicePort };
    let addresses = ready.iter().map(|endpoint| endpoint.address).collect();
    Some(kube_proxy::blame_instead(rejection, culprit).note(Note::Endpoints(addresses)).quick_fix(task))
}
