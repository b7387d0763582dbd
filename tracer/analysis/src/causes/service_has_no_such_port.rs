//! The address is a Service's, and the port is not one of that Service's ports.

use podpath_model::{Protocol, Service, ServiceEntry};

use super::{Cause, Class};
use crate::{
    Address, Culprit, Diagnosis, Effect, Note, Task,
    case::Case,
    datapaths::kube_proxy::{self, Refusal},
};

pub static CAUSE: Cause = Cause { on_failure: Some(explain), ..Cause::new("service-has-no-such-port", Class::Root) };

fn explain(case: &Case) -> Option<Diagnosis> {
    let (state, protocol, asked) = (case.state, case.flow.tuple.protocol, case.flow.tuple.dst);
    if !case.is_request() || case.flow.backend.is_some() || state.service_at(protocol, asked).is_some() {
        return None;
    }
    let mut entries: Vec<&Service> = Vec::new();
    if state.cluster_ips.contains(&asked.address) {
        // A recording lists some ClusterIPs without their Service, and gives them port 0.
        let has_address = |entry: &&Service| entry.entry == ServiceEntry::ClusterIp(asked.address) && entry.port != 0;
        entries.extend(state.all_services().filter(has_address));
    }
    let virtual_services = case.node_snapshot().into_iter().flat_map(|snapshot| snapshot.virtual_services.items());
    let mut ports: Vec<_> = virtual_services
        .filter(|service| service.endpoint.address == asked.address)
        .map(|service| (service.protocol, service.endpoint.port))
        .chain(entries.iter().map(|entry| (entry.protocol, entry.port)))
        .collect();
    ports.sort();
    ports.dedup();

    let service = entries.first().map(|entry| entry.name.clone());
    let culprit = Culprit::ServicePort { service, protocol, address: Address::of(asked, protocol) };
    let diagnosis = match case.firewall().rule() {
        Some(rule) if kube_proxy::refusal(rule) == Some(Refusal::NoSuchPort) => {
            rule.blame(case, culprit).so(Effect::Rejected { place: case.place() })
        }
        // In iptables mode nothing stops such a packet, and it leaves as it is.
        _ if case.vanished() && !entries.is_empty() => {
            Diagnosis::from_state(case.verdict(), culprit).so(Effect::LeftUntranslated { device: case.device()? })
        }
        _ => return None,
    };
    let task = if protocol == Protocol::Icmp { Task::ConnectInsteadOfPing } else { Task::UseServicePort };
    Some(diagnosis.note((!ports.is_empty()).then_some(Note::ServicePorts(ports))).quick_fix(task))
}
