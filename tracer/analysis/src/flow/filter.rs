//! A filter holds for a flow as a whole, so NAT and tunnels hide nothing from it.

use ipnet::IpNet;
use podpath_model::{Filter, PodSelector, Tuple};

use super::Flow;

fn any_or_empty<T>(values: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}

impl Flow {
    /// No filter admits podpath's own connections.
    pub fn matches(&self, filter: &Filter) -> bool {
        !self.is_podpaths && (filter.is_empty() || self.meets_conditions(filter))
    }

    fn meets_conditions(&self, filter: &Filter) -> bool {
        let translated = self.request.path.iter().map(|path| path.last().packet.tuple);
        let tuples =
            || [self.tuple, Tuple { dst: self.destination(), ..self.tuple }].into_iter().chain(translated.clone());
        let ends = || tuples().flat_map(|tuple| [tuple.src, tuple.dst]);
        let pods = || self.parties.source.iter().chain(&self.parties.backend);
        let has_port = |&port: &u16| self.tuple.protocol.has_ports() && ends().any(|end| end.port == port);
        let has_host = |hosts: &IpNet| ends().any(|end| hosts.contains(&end.address));
        let more = &filter.restrictions;
        any_or_empty(&filter.protocols, |&protocol| protocol == self.tuple.protocol)
            && any_or_empty(&filter.ports, has_port)
            && any_or_empty(&filter.hosts, has_host)
            && any_or_empty(&more.other_hosts, has_host)
            && !more.excluded_hosts.iter().any(has_host)
            && !more.excluded_ports.iter().any(has_port)
            && any_or_empty(&filter.services, |pattern| {
                self.parties.service.iter().any(|name| pattern.matches_whole(name))
            })
            && any_or_empty(&filter.namespaces, |namespace| {
                pods().chain(&self.parties.service).any(|name| *name.namespace == **namespace)
            })
            && any_or_empty(&filter.pods, |selector| match selector {
                PodSelector::Name(pattern) => pods().any(|name| pattern.matches(name)),
                PodSelector::Addresses(addresses) => ends().any(|end| addresses.contains(&end.address)),
                PodSelector::HostNetwork(pattern, addresses) => {
                    let sides = [(&self.parties.source, self.tuple.src), (&self.parties.backend, self.destination())];
                    sides.into_iter().any(|(pod, end)| {
                        pod.as_ref().map_or_else(|| addresses.contains(&end.address), |pod| pattern.matches(pod))
                    })
                }
            })
    }
}
