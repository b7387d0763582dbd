//! FILTER, before its names have been looked up.

use ipnet::IpNet;

use super::{NamePattern, PodSpec, Scope, SpecError, did_you_mean, labels, suggest};
use crate::{Filter, NodeState, PodSelector, Protocol, Restrictions, Selector};

#[derive(Clone, Debug, Default)]
pub struct FilterSpec {
    pub pods: Vec<PodSpec>,
    pub labels: Option<Selector>,
    pub namespaces: Vec<String>,
    pub services: Vec<NamePattern>,
    pub hosts: Vec<IpNet>,
    pub ports: Vec<u16>,
    pub protocols: Vec<Protocol>,
    pub restrictions: Restrictions,
}

impl FilterSpec {
    /// `pods` is what the caller has resolved [`Self::pods`] to.
    ///
    /// A name that matches nothing is an error, since an empty screen would look like a quiet node.
    pub fn resolve(&self, mut pods: Vec<PodSelector>, state: &NodeState, scope: Scope) -> Result<Filter, SpecError> {
        for service in &self.services {
            let names = state.all_services().map(|service| &service.name).collect();
            service.pick_whole("Service", names, scope, "Filter by its ClusterIP with --host instead")?;
        }
        for namespace in &self.namespaces {
            let pod_names = state.all_pods().map(|(name, _)| name);
            let mut names = pod_names.chain(state.all_services().map(|service| &service.name));
            if !names.any(|name| *name.namespace == **namespace) {
                let similar = did_you_mean(namespace, suggest::namespaces(state));
                let advice =
                    similar.as_deref().unwrap_or(scope.advice("Check the name, and that the pod runs on this node"));
                return Err(scope.not_found(&format!("pod or Service in a namespace called {namespace}"), advice));
            }
        }
        if let Some(selector) = &self.labels {
            for (name, pod) in labels::labelled_pods(selector, &self.namespaces, state, scope)? {
                if !pods.iter().any(|chosen| chosen.names(name)) {
                    pods.push(labels::with_successors(name, pod, selector, state));
                }
            }
        }
        Ok(self.with_pods(pods))
    }

    /// For a recording, whose names are known only as it is read. `None` if a pod is given in a form that needs its node.
    pub fn unchecked(&self) -> Option<Filter> {
        let selector = |pod: &PodSpec| match pod {
            PodSpec::Name(pattern) => Some(PodSelector::Name(pattern.clone())),
            PodSpec::Address(address) => Some(PodSelector::Addresses(vec![*address])),
            _ => None,
        };
        Some(self.with_pods(self.pods.iter().map(selector).collect::<Option<_>>()?))
    }

    fn with_pods(&self, pods: Vec<PodSelector>) -> Filter {
        Filter {
            pods,
            namespaces: self.namespaces.clone(),
            services: self.services.clone(),
            hosts: self.hosts.clone(),
            ports: self.ports.clone(),
            protocols: self.protocols.clone(),
            restrictions: self.restrictions.clone(),
        }
    }
}
