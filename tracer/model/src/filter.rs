//! Which flows to show.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use ipnet::IpNet;

use crate::{NodeState, ObjectName, Protocol, spec::NamePattern};

#[derive(Clone, Debug)]
pub enum PodSelector {
    /// Every pod whose name starts with the pattern, including pods that start later.
    Name(NamePattern),
    Addresses(Vec<IpAddr>),
    /// Like `Name`, for pods that have these addresses of their nodes. A flow that may be theirs is taken too: one with
    /// an end there that no pod is known to own.
    HostNetwork(NamePattern, Vec<IpAddr>),
}

impl PodSelector {
    pub fn by_name(pattern: NamePattern, state: &NodeState) -> Self {
        let pods = state.api_cache.pods(None).filter(|(name, pod)| pod.is_on_host_network && pattern.matches(name));
        let mut addresses: BTreeSet<_> = pods.flat_map(|(_, pod)| &pod.addresses).copied().collect();
        // The API gives only a node's first address of each family.
        if addresses.iter().any(|&address| state.node.owns(address)) {
            addresses.extend(state.node.reachable_addresses());
        }
        if addresses.is_empty() { Self::Name(pattern) } else { Self::HostNetwork(pattern, Vec::from_iter(addresses)) }
    }

    pub fn names(&self, pod: &ObjectName) -> bool {
        matches!(self, Self::Name(pattern) | Self::HostNetwork(pattern, _) if pattern.matches(pod))
    }
}

/// A flow must match one value of each list that is not empty.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub pods: Vec<PodSelector>,
    pub namespaces: Vec<String>,
    pub services: Vec<NamePattern>,
    pub hosts: Vec<IpNet>,
    pub ports: Vec<u16>,
    pub protocols: Vec<Protocol>,
    pub restrictions: Restrictions,
}

/// What only an expression can ask for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restrictions {
    /// As in `host X and host Y`: the flow must have one of these too, if any is given.
    pub other_hosts: Vec<IpNet>,
    pub excluded_hosts: Vec<IpNet>,
    pub excluded_ports: Vec<u16>,
}

impl Filter {
    /// Whether it admits all traffic.
    #[inline]
    pub fn is_empty(&self) -> bool {
        let Self { pods, namespaces, services, hosts, ports, protocols, restrictions } = self;
        pods.len() + namespaces.len() + services.len() + hosts.len() + ports.len() + protocols.len() == 0
            && *restrictions == Restrictions::default()
    }

    pub fn selects_pods(&self) -> bool {
        !self.pods.is_empty() || !self.namespaces.is_empty()
    }

    /// Addresses of which every admitted flow has one. `None` if it could have any.
    pub fn addresses(&self, state: &NodeState) -> Option<BTreeSet<IpNet>> {
        let of_pods = |matches: &dyn Fn(&ObjectName) -> bool| state.addresses_of_pods(matches);
        let of_services = |matches: &dyn Fn(&ObjectName) -> bool| -> Vec<IpAddr> {
            let entries =
                state.all_services().filter(|service| matches(&service.name)).map(|service| service.entry.address());
            entries
                .flat_map(|address| {
                    address.map_or_else(|| state.node.reachable_addresses().collect(), |address| vec![address])
                })
                .collect()
        };
        let addresses = if !self.pods.is_empty() {
            let of_selector = |selector: &PodSelector| match selector {
                PodSelector::Name(pattern) => of_pods(&|name| pattern.matches(name)),
                PodSelector::Addresses(addresses) => addresses.clone(),
                PodSelector::HostNetwork(pattern, addresses) => {
                    [&of_pods(&|name| pattern.matches(name))[..], addresses].concat()
                }
            };
            self.pods.iter().flat_map(of_selector).collect()
        } else if !self.services.is_empty() {
            of_services(&|name| self.services.iter().any(|pattern| pattern.matches_whole(name)))
        } else if !self.namespaces.is_empty() {
            let is_inside = |name: &ObjectName| self.namespaces.iter().any(|namespace| **namespace == *name.namespace);
            [of_pods(&is_inside), of_services(&is_inside)].concat()
        } else {
            return (!self.hosts.is_empty()).then(|| self.hosts.iter().copied().collect());
        };
        Some(addresses.into_iter().map(IpNet::from).collect())
    }
}

/// As the arguments that make this filter.
impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fn texts(values: &[impl ToString]) -> Vec<String> {
            values.iter().map(|value| value.to_string().to_lowercase()).collect()
        }
        let pods = self.pods.iter().flat_map(|selector| match selector {
            PodSelector::Name(pattern) | PodSelector::HostNetwork(pattern, _) => vec![pattern.to_string()],
            PodSelector::Addresses(addresses) => texts(addresses),
        });
        let lists = [
            ("pod", pods.collect()),
            ("namespace", texts(&self.namespaces)),
            ("service", texts(&self.services)),
            ("host", texts(&self.hosts)),
            ("port", texts(&self.ports)),
            ("proto", texts(&self.protocols)),
        ];
        let given = lists.iter().filter(|(_, values)| !values.is_empty());
        let mut options: Vec<_> = given.map(|(name, values)| format!("--{name} {}", values.join(","))).collect();
        let Restrictions { other_hosts, excluded_hosts, excluded_ports } = &self.restrictions;
        let lists =
            [("net", texts(other_hosts)), ("not net", texts(excluded_hosts)), ("not port", texts(excluded_ports))];
        let given = lists.iter().filter(|(_, values)| !values.is_empty());
        let conditions: Vec<_> = given.map(|(start, values)| format!("{start} ({})", values.join(" or "))).collect();
        options.extend((!conditions.is_empty()).then(|| conditions.join(" and ")));
        if options.is_empty() { f.write_str("all traffic") } else { f.write_str(&options.join(" ")) }
    }
}
