//! The forms of TARGET that only the cluster's objects can settle into an address, a Service, a pod or a DNS name.

use std::{fmt, net::IpAddr};

use super::{NamePattern, Scope, SpecError, TargetSpec, WorkloadKind, did_you_mean, misspelt_namespace, parse_port};
use crate::{Endpoint, Kind, NodeState, Object, ObjectName, Protocol, ServiceEntry};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObjectSpec {
    /// A Service, a node, a pod or a DNS name, whichever exists first in that order.
    Any(String),
    Pod(NamePattern),
    Workload(WorkloadKind, NamePattern),
    Node(String),
}

impl fmt::Display for ObjectSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Any(name) => f.write_str(name),
            Self::Pod(name) => name.fmt(f),
            Self::Workload(kind, name) => write!(f, "{}/{name}", kind.name().to_lowercase()),
            Self::Node(name) => write!(f, "node/{name}"),
        }
    }
}

/// What a TARGET is settled by.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub state: &'a NodeState,
    pub scope: Scope,
    /// That of the client, for names that have none.
    pub namespace: Option<&'a str>,
    /// The client's addresses, whose family is preferred.
    pub source: &'a [IpAddr],
}

/// The Service that a DNS name would stand for in a pod of that namespace.
pub fn service_in_dns(host: &str, namespace: Option<&str>) -> Option<NamePattern> {
    match host.trim_end_matches('.').split('.').collect::<Vec<_>>()[..] {
        [name] => Some(NamePattern::from_parts(namespace.map(str::to_owned), name.to_owned())),
        [name, namespace] | [name, namespace, "svc", ..] => Some((&ObjectName::new(namespace, name)).into()),
        _ => None,
    }
}

impl Surroundings<'_> {
    /// Whether the API server's lists could change what the target is taken for.
    pub fn needs_api(&self, target: &TargetSpec) -> bool {
        match self.complete(target) {
            TargetSpec::Service { name, .. } => !self.has_service(&name),
            TargetSpec::Object { object: ObjectSpec::Any(name), .. } => self.service_called(&name).is_none(),
            TargetSpec::Object { .. } => true,
            TargetSpec::Address(_) | TargetSpec::Pod { .. } | TargetSpec::Host { .. } => false,
        }
    }

    /// The result is never a [`TargetSpec::Object`].
    pub fn settle(&self, target: &TargetSpec, protocol: Protocol) -> Result<TargetSpec, SpecError> {
        let target = self.complete(target);
        match &target {
            TargetSpec::Service { name, port } if self.has_service(name) => {
                Ok(self.node_port(name, port.as_deref(), protocol).unwrap_or(target))
            }
            // Findings name a pod as they name a Service. Where no Service is known, it may yet be one.
            TargetSpec::Service { name, port } if self.has_pod(name) && self.state.all_services().next().is_some() => {
                self.pod(name, port.as_deref(), protocol)
            }
            // A node knows too few namespaces to call one misspelt.
            TargetSpec::Service { name, .. } | TargetSpec::Pod { name, .. } if self.scope == Scope::Cluster => {
                misspelt_namespace(name.namespace(), self.state, self.scope).map_or(Ok(target), Err)
            }
            TargetSpec::Object { object, port } => self.object(object, port.as_deref(), protocol),
            _ => Ok(target),
        }
    }

    fn complete(&self, target: &TargetSpec) -> TargetSpec {
        self.namespace.map_or(target.clone(), |namespace| target.clone().within(namespace))
    }

    fn object(&self, object: &ObjectSpec, port: Option<&str>, protocol: Protocol) -> Result<TargetSpec, SpecError> {
        match object {
            ObjectSpec::Any(name) => self.anything(name, port, protocol),
            ObjectSpec::Pod(name) => self.pod(name, port, protocol),
            // A node may not read workloads, so it goes by the names of their pods.
            ObjectSpec::Workload(kind, name) => {
                let mut own = self.state.all_pods().filter(|(pod, _)| kind.names(pod, name));
                let hint = "For a pod on another node, podpath needs the API server";
                let not_found = || self.scope.not_found(&format!("pod of the {} {name}", kind.name()), hint);
                let (pod, _) = own.find(|(_, addresses)| !addresses.is_empty()).ok_or_else(not_found)?;
                self.pod_of_workload(pod, port, protocol)
            }
            ObjectSpec::Node(name) => {
                let hint = did_you_mean(name, self.node_names());
                let hint = hint.as_deref().unwrap_or("Give its address (kubectl get nodes -o wide)");
                let not_found = || self.scope.not_found(&format!("node called {name}"), hint);
                let address = self.node_address(name).ok_or_else(not_found)?;
                Ok(TargetSpec::Address(Endpoint { address, port: port_or_ping(port)? }))
            }
        }
    }

    fn anything(&self, name: &str, port: Option<&str>, protocol: Protocol) -> Result<TargetSpec, SpecError> {
        let service = |name| Ok(TargetSpec::Service { name, port: port.map(str::to_owned) });
        if let Some(name) = self.service_called(name) {
            return service(name);
        }
        if self.node_address(name).is_some() {
            return self.object(&ObjectSpec::Node(name.to_owned()), port, protocol);
        }
        let is_one_label = !name.contains('.') && name != "localhost";
        match service_in_dns(name, self.namespace) {
            Some(pattern) if is_one_label && self.has_pod(&pattern) => self.pod(&pattern, port, protocol),
            // The error about the Service suggests others.
            Some(pattern) if is_one_label || name.split('.').nth(2) == Some("svc") => service(pattern),
            _ => Ok(TargetSpec::Host { name: name.to_owned(), port: port_or_ping(port)? }),
        }
    }

    /// With no port given, a workload is tried on its only one. If it has several or none, it is pinged.
    pub fn pod_of_workload(
        &self,
        pod: &ObjectName,
        port: Option<&str>,
        protocol: Protocol,
    ) -> Result<TargetSpec, SpecError> {
        let declared = self.state.api_cache.pod(pod).map_or(&[][..], |pod| &pod.ports);
        match declared.iter().filter(|declared| declared.protocol == protocol).collect::<Vec<_>>()[..] {
            [only] if port.is_none() => Ok(TargetSpec::Pod { name: pod.into(), port: only.number }),
            _ => self.pod(&pod.into(), port, protocol),
        }
    }

    fn pod(&self, name: &NamePattern, port: Option<&str>, protocol: Protocol) -> Result<TargetSpec, SpecError> {
        let Some(port_name) = port.filter(|port| port.parse::<u16>().is_err()) else {
            return Ok(TargetSpec::Pod { name: name.clone(), port: port_or_ping(port)? });
        };
        let names = self.state.api_cache.pods(None).map(|(name, _)| name).collect();
        let name = name.pick("pod", names, self.scope, "Only the API server knows a pod's ports by name")?;
        let declared = self.state.api_cache.pod(name).map_or(&[][..], |pod| &pod.ports);
        let of_protocol = || declared.iter().filter(|declared| declared.protocol == protocol);
        let Some(found) = of_protocol().find(|declared| declared.name == port_name) else {
            let hint = did_you_mean(port_name, of_protocol().map(|declared| &*declared.name));
            let hint = hint.as_deref().unwrap_or("Give its number");
            return Err(SpecError(format!("{name} has no {protocol} port named {port_name}. {hint}")));
        };
        Ok(TargetSpec::Pod { name: name.into(), port: found.number })
    }

    /// Findings name a NodePort after its Service. It is tried on the client's own node.
    fn node_port(&self, name: &NamePattern, port: Option<&str>, protocol: Protocol) -> Option<TargetSpec> {
        let port = port?.parse().ok()?;
        let entries = self.state.all_services().filter(|service| name.matches_whole(&service.name));
        let with_port: Vec<_> =
            entries.filter(|service| (service.protocol, service.port) == (protocol, port)).collect();
        if with_port.is_empty() || with_port.iter().any(|service| service.entry != ServiceEntry::NodePort) {
            return None;
        }
        Some(TargetSpec::Address(Endpoint { address: self.node_address(self.clients_node()?)?, port }))
    }

    fn clients_node(&self) -> Option<&str> {
        if self.scope == Scope::Node {
            return Some(&self.state.name);
        }
        let api = &self.state.api_cache;
        let pod = self.source.first().and_then(|&address| api.pod(api.holder(Kind::Pod, address)?));
        pod.and_then(|pod| pod.node.as_deref()).or_else(|| self.node_names().next())
    }

    fn service_called(&self, host: &str) -> Option<NamePattern> {
        service_in_dns(host, self.namespace).filter(|name| self.has_service(name))
    }

    fn has_service(&self, name: &NamePattern) -> bool {
        let listed = self.state.api_cache.all(Kind::Service, name.namespace()).map(|(name, _)| name);
        self.state.services.iter().map(|service| &service.name).chain(listed).any(|found| name.matches_whole(found))
    }

    fn has_pod(&self, name: &NamePattern) -> bool {
        self.state.all_pods().any(|(found, _)| name.matches_whole(found))
    }

    fn node_names(&self) -> impl Iterator<Item = &str> {
        let listed = self.state.api_cache.all(Kind::Node, None).map(|(name, _)| &*name.name);
        listed.chain((self.scope == Scope::Node).then_some(&*self.state.name))
    }

    fn node_address(&self, name: &str) -> Option<IpAddr> {
        let own = &self.state.node;
        let addresses = match self.state.api_cache.get(Kind::Node, &ObjectName::new("", name)) {
            Some(Object::Node(node)) => node.addresses.clone(),
            _ if name.eq_ignore_ascii_case(&self.state.name) => {
                let ways_out =
                    || own.routes.iter().filter(|route| route.is_default()).flat_map(|route| &route.next_hops);
                let is_on_uplink = |&address: &IpAddr| ways_out().any(|hop| own.holder_of(address) == Some(hop.device));
                own.reachable_addresses().filter(is_on_uplink).collect()
            }
            _ => return None,
        };
        let is_reachable = |address: &&IpAddr| self.source.iter().any(|own| own.is_ipv4() == address.is_ipv4());
        addresses.iter().find(is_reachable).or(addresses.first()).copied()
    }
}

fn port_or_ping(port: Option<&str>) -> Result<u16, SpecError> {
    port.map_or(Ok(0), parse_port).map_err(|error| SpecError(format!("the target has no port of that name: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ApiChange, ApiNode, ApiPod, ApiService, ContainerPort, Service, Time, testing::ip};

    fn cluster() -> NodeState {
        let pod = |address, ports: &[(&str, u16)]| {
            let port =
                |&(name, number): &(&str, u16)| ContainerPort { name: name.into(), protocol: Protocol::Tcp, number };
            let ports = ports.iter().map(port).collect();
            Object::Pod(ApiPod { node: Some("n2".into()), addresses: vec![ip(address)], ports, ..ApiPod::default() })
        };
        let node =
            |address| Object::Node(ApiNode { addresses: vec![ip("fd00::9"), ip(address)], is_linux: true, zone: None });
        let entry = |entry, port| Service {
            name: ObjectName::new("shop", "orders"),
            port_name: Some("http".into()),
            entry,
            protocol: Protocol::Tcp,
            port,
        };
        let entries = vec![entry(ServiceEntry::ClusterIp(ip("10.96.0.1")), 80), entry(ServiceEntry::NodePort, 30080)];
        let objects = [
            ("shop", "cart", pod("10.0.0.1", &[])),
            ("shop", "orders-7d9f8-x2k4p", pod("10.0.0.2", &[("main", 8080)])),
            ("shop", "orders-db-0", pod("10.0.0.3", &[("sql", 5432), ("metrics", 9187)])),
            ("shop", "orders", Object::Service(ApiService { entries, ..ApiService::default() })),
            ("", "ip-1.internal", node("192.168.0.1")),
            ("", "n2", node("192.168.0.2")),
        ];
        let mut state = NodeState::default();
        for (namespace, name, object) in objects {
            state.api_cache.apply(&ApiChange::Put(ObjectName::new(namespace, name), object.into()), Time(0));
        }
        state.api_cache.apply(&ApiChange::Listed(Kind::Namespace, None), Time(0));
        state
    }

    fn settle(text: &str, namespace: &str) -> String {
        let (state, source) = (&cluster(), &[ip("10.0.0.1")]);
        let around = Surroundings { state, scope: Scope::Cluster, namespace: Some(namespace), source };
        let found = text.parse().and_then(|target| match around.settle(&target, Protocol::Tcp)? {
            TargetSpec::Host { name, port } => Ok(format!("DNS {name} {port}")),
            other => other.resolve(state, Scope::Cluster, Protocol::Tcp, source).map(|endpoint| endpoint.to_string()),
        });
        found.unwrap_or_else(|error| error.0)
    }

    #[test]
    fn each_short_form_finds_its_object() {
        let cases = [
            ("orders", "10.96.0.1:80"),
            ("Orders:HTTP", "10.96.0.1:80"),
            ("orders.shop", "10.96.0.1:80"),
            ("orders.shop.svc.cluster.local.:http", "10.96.0.1:80"),
            ("orders:80", "DNS orders 80"),
            ("example.com", "DNS example.com 0"),
            ("example.com:https", "DNS example.com 443"),
            ("node/n2", "192.168.0.2:0"),
            ("node/n2:10250", "192.168.0.2:10250"),
            ("ip-1.internal", "192.168.0.1:0"),
            ("pod/cart", "10.0.0.1:0"),
            ("pod/orders-db:sql", "10.0.0.3:5432"),
            ("deploy/orders", "10.0.0.2:8080"),
            ("deploy/shop/orders:9", "10.0.0.2:9"),
            ("sts/orders-db", "10.0.0.3:0"),
            // As findings print them.
            ("shop/orders-db-0:5432", "10.0.0.3:5432"),
            ("shop/cart", "10.0.0.1:0"),
            ("shop/orders:30080", "192.168.0.2:30080"),
            ("10.0.0.2:8080 (shop/orders-7d9f8-x2k4p)", "10.0.0.2:8080"),
            ("[fd00::2]:80 (shop/web), at the socket", "[fd00::2]:80"),
        ];
        for (text, expected) in cases {
            assert_eq!(settle(text, "shop"), expected, "{text}");
        }
    }

    #[test]
    fn a_slip_gets_a_suggestion_and_never_another_object() {
        let cases = [
            ("order", "Did you mean shop/orders?"),
            ("shop/order:80", "Did you mean shop/orders?"),
            ("orders:htpp", "Did you mean http?"),
            ("shpo/orders", "no namespace called shpo. Did you mean shop?"),
            ("pod/orders-db-0:metrcs", "Did you mean metrics?"),
            ("node/ip-1.interal", "Did you mean ip-1.internal?"),
            ("ds/orders", "no pod of the DaemonSet shop/orders"),
            ("example.com:grpc", "no port of that name"),
        ];
        for (text, expected) in cases {
            assert!(settle(text, "shop").contains(expected), "{text}: {}", settle(text, "shop"));
        }
        assert!(settle("orders", "blog").ends_with("no Service blog/orders. Did you mean shop/orders?"));
    }
}
