//! The Service that a client asked for, and the ways in which a node turns one away that has no backend.

use podpath_model::{
    ApiEndpoint, ApiPod, ApiService, ApiSlice, Endpoint, Kind, NodeState, Object, ObjectName, Protocol, Selector,
};

use super::{Case, ProbeCase, Unsent};
use crate::{
    Address, Culprit, Destination, Diagnosis, NamedAddress, Note,
    datapaths::{cilium, kube_proxy},
};

/// An address and port of a Service, with what the API says of it.
#[derive(Clone, Copy)]
pub struct AskedService<'a> {
    state: &'a NodeState,
    pub name: &'a ObjectName,
    protocol: Protocol,
    endpoint: Endpoint,
}

type SelectedPods<'a> = Vec<(&'a ObjectName, &'a ApiPod)>;

impl<'a> AskedService<'a> {
    pub fn of(case: &Case<'a>) -> Option<Self> {
        let (name, tuple) = (case.flow.parties.service.as_ref()?, case.flow.tuple);
        Some(Self { state: case.state, name, protocol: tuple.protocol, endpoint: tuple.dst })
    }

    pub fn of_unsent(unsent: &Unsent<'a>) -> Option<Self> {
        let (state, protocol, endpoint) = (unsent.state, unsent.attempt.protocol, unsent.attempt.target);
        Some(Self { state, name: &state.service_at(protocol, endpoint)?.name, protocol, endpoint })
    }

    /// The pods that its selector matches. `None` unless the API has listed both them and the Service, and the Service
    /// has no ready endpoint of this address family.
    pub fn selected_pods(self) -> Option<(&'a Selector, SelectedPods<'a>)> {
        let (api, namespace) = (&self.state.api_cache, &self.name.namespace);
        if !self.ready_endpoints()?.is_empty() || !api.is_listed(Kind::Pod, namespace) {
            return None;
        }
        let Object::Service(found) = api.get(Kind::Service, self.name)? else { return None };
        let selector = found.selector.as_ref()?;
        Some((selector, api.pods(Some(namespace)).filter(|(_, pod)| selector.matches(&pod.labels)).collect()))
    }

    /// Those of this address family. `None` if the API has not listed them.
    pub fn ready_endpoints(self) -> Option<Vec<&'a ApiEndpoint>> {
        self.ready_in(|_| true)
    }

    /// Those of them that serve this port.
    pub fn ready_on_port(self) -> Option<Vec<&'a ApiEndpoint>> {
        let port_name = self.port().map(|(_, name)| name);
        self.ready_in(|slice| match (&slice.port_names, port_name) {
            (Some(names), Some(name)) => names.iter().any(|listed| listed == name),
            _ => true,
        })
    }

    fn ready_in(self, is_wanted: impl Fn(&ApiSlice) -> bool) -> Option<Vec<&'a ApiEndpoint>> {
        let slices = self.state.api_cache.slices(self.name)?;
        let is_ipv4 = self.endpoint.address.is_ipv4();
        let endpoints = slices.filter(|slice| is_wanted(slice)).flat_map(|slice| &slice.endpoints);
        Some(endpoints.filter(|endpoint| endpoint.is_ready && endpoint.address.is_ipv4() == is_ipv4).collect())
    }

    /// The Service as the API has it, and the name of the port. That is empty for a Service's only port.
    pub fn port(self) -> Option<(&'a ApiService, &'a str)> {
        let asked = self.state.service_at(self.protocol, self.endpoint)?;
        let Object::Service(service) = self.state.api_cache.get(Kind::Service, &asked.name)? else { return None };
        let key = (asked.entry, asked.protocol, asked.port);
        let entry = service.entries.iter().find(|entry| (entry.entry, entry.protocol, entry.port) == key)?;
        Some((service, entry.port_name.as_deref().unwrap_or_default()))
    }
}

/// The node turned a connection away because it has no backend for the Service. The API may know why.
pub struct NoBackend<'a> {
    pub state: &'a NodeState,
    pub rejection: Diagnosis,
    /// `None` if nothing names the Service.
    pub service: Option<AskedService<'a>>,
}

impl<'a> NoBackend<'a> {
    pub fn of(case: &Case<'a>) -> Option<Self> {
        let service = AskedService::of(case);
        let by_cilium = || match service.and_then(AskedService::ready_on_port) {
            Some(ready) if !ready.is_empty() => None,
            Some(_) => cilium::dropped_without_backend(case).or_else(|| cilium::rejected_without_backend(case)),
            // A drop has Cilium's own reason, which says all that is known.
            None => Some(cilium::rejected_without_backend(case)?.note(Note::MayBeLocal)),
        };
        let rejection = kube_proxy::without_endpoints(case).or_else(by_cilium)?;
        Some(Self { state: case.state, rejection, service })
    }

    /// A balancer at the socket fails the call, and no packet is made. Only the API can tell that this is why.
    pub fn at_socket(case: &ProbeCase<'a>) -> Option<Self> {
        let unsent = Unsent::of(case).filter(Unsent::may_be_refused_by_balancer)?;
        let service = AskedService::of_unsent(&unsent)?;
        if !service.ready_on_port()?.is_empty() {
            return None;
        }
        let address = Address::of(service.endpoint, service.protocol);
        let asked = Destination::Address(NamedAddress { address, name: Some(service.name.clone()) });
        let rejection = Diagnosis { effect: None, ..unsent.blame(Culprit::Service { service: asked }) };
        Some(Self { state: unsent.state, rejection, service: Some(service) })
    }
}
