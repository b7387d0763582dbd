//! FILTER, before its names have been looked up.

use ipnet::IpNet;

use super::{NamePattern, PodSpec, Scope, SpecError};
use crate::{Filter, NodeState, PodSelector, Protocol};

#[derive(Clone, Debug, Default)]
pub struct FilterSpec {
    pub pods: Vec<PodSpec>,
    pub namespaces: Vec<String>,
    pub services: Vec<NamePattern>,
    pub hosts: Vec<IpNet>,
    pub ports: Vec<u16>,
    pub protocols: Vec<Protocol>,
}

impl FilterSpec {
    /// `pods` is what the caller has resolved [`Self::pods`] to.
    ///
    /// A name that matches nothing is an error, since an empty screen would look like a quiet node.
    pub fn resolve(&self, pods: Vec<PodSelector>, state: &NodeState, scope: Scope) -> Result<Filter, SpecError> {
        for service in &self.services {
            let names = state.all_services().map(|service| &service.name).collect();
            service.pick_whole("Service", names, scope, "Filter by its ClusterIP with --host instead")?;
        }
        for namespace in &self.namespaces {
            let pod_names = state.all_pods().map(|(name, _)| name);
            let mut names = pod_names.chain(state.all_services().map(|service| &service.name));
            if !names.any(|name| *name.namespace == **namespace) {
                let advice = scope.advice("Check the name, and that the pod runs on this node");
                return Err(scope.not_found(&format!("pod or Service in a namespace called {namespace}"), advice));
            }
        }
        Ok(Filter {
            pods,
            namespaces: self.namespaces.clone(),
            services: self.services.clone(),
            hosts: self.hosts.clone(),
            ports: self.ports.clone(),
            protocols: self.protocols.clone(),
        })
    }
}
