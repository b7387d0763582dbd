//! TARGET: where a connection goes.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use url::Url;

use super::{
    NamePattern, ObjectSpec, PodSpec, Scope, SpecError, Surroundings, did_you_mean, service_in_dns, strip_any_prefix,
    tidy,
};
use crate::{Endpoint, NodeState, Protocol, Service, ServiceEntry};

const FORMS: &str = "Give ADDRESS:PORT, [V6]:PORT, [NAMESPACE/]SERVICE[:PORT], pod/NAME:PORT, node/NAME or a URL";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetSpec {
    /// Port 0 stands for a ping.
    Address(Endpoint),
    /// The port is a number or a name.
    Service {
        name: NamePattern,
        port: Option<String>,
    },
    Pod {
        name: NamePattern,
        port: u16,
    },
    Host {
        name: String,
        port: u16,
    },
    /// [`Surroundings::settle`] turns it into one of the others. The port is a number or a name.
    Object {
        object: ObjectSpec,
        port: Option<String>,
    },
}

impl FromStr for TargetSpec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let text = tidy(text)?;
        if text.contains("://") {
            let url = Url::parse(text).map_err(|error| SpecError(format!("the URL is not valid: {error}")))?;
            let host = url.host_str().ok_or_else(|| SpecError("the URL has no host".to_owned()))?;
            let port = url.port_or_known_default().ok_or_else(|| needs_port(&format!("{}://{host}", url.scheme())))?;
            return format!("{host}:{port}").parse();
        }
        // A finding puts the pod's name in brackets after a backend's address.
        let text = text.split_once(" (").map_or(text, |(address, _)| address.trim());
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return unicast(Endpoint { address: address.to_canonical(), port: 0 });
        }
        let (host, port) = text.rsplit_once(':').map_or((text, None), |(host, port)| (host.trim(), Some(port.trim())));
        let number = || port_number(port.ok_or_else(|| needs_port(host))?);
        if let Ok(address) = format!("{host}:1").parse::<SocketAddr>() {
            return unicast(Endpoint { address: address.ip().to_canonical(), port: number()? });
        }
        let host = host.to_lowercase();
        let is_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '/');
        let looks_numeric = host.chars().all(|c| !c.is_ascii_alphabetic());
        if !host.chars().all(is_name) || looks_numeric {
            return Err(SpecError(format!("it is neither an address nor a name. {FORMS}")));
        }
        let is_port_name = |port: &&str| port.chars().all(is_name) && port.contains(char::is_alphabetic);
        let number = port.filter(|port| !is_port_name(port)).map(port_number).transpose()?;
        let port = port.map(str::to_lowercase);
        if let Some(name) = strip_any_prefix(&host, &["svc/", "service/", "services/"]) {
            return Ok(Self::Service { name: name.parse()?, port });
        }
        if !host.contains('/') {
            return Ok(match number {
                Some(port) => Self::Host { name: host, port },
                None => Self::Object { object: ObjectSpec::Any(host), port },
            });
        }
        let object = match (host.parse(), strip_any_prefix(&host, &["pod/", "pods/"])) {
            (Ok(PodSpec::Workload(kind, name)), _) => ObjectSpec::Workload(kind, name),
            (Ok(PodSpec::Node(Some(name))), _) => ObjectSpec::Node(name),
            (_, Some(name)) if number.is_none() && port.is_some() => ObjectSpec::Pod(name.parse()?),
            (_, Some(name)) => return Ok(Self::Pod { name: name.parse()?, port: number.unwrap_or(0) }),
            (_, None) => return Ok(Self::Service { name: host.parse()?, port }),
        };
        Ok(Self::Object { object, port })
    }
}

impl fmt::Display for TargetSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(Endpoint { address, port: 0 }) => address.fmt(f),
            Self::Address(endpoint) => endpoint.fmt(f),
            Self::Service { name, port: None } => name.fmt(f),
            Self::Service { name, port: Some(port) } => write!(f, "{name}:{port}"),
            Self::Object { object, port: None } => object.fmt(f),
            Self::Object { object, port: Some(port) } => write!(f, "{object}:{port}"),
            Self::Pod { name, port: 0 } => name.fmt(f),
            Self::Host { name, port: 0 } => name.fmt(f),
            Self::Pod { name, port } => write!(f, "{name}:{port}"),
            Self::Host { name, port } => write!(f, "{name}:{port}"),
        }
    }
}

fn needs_port(host: &str) -> SpecError {
    SpecError(format!("it needs a port, as in {host}:80"))
}

fn port_number(text: &str) -> Result<u16, SpecError> {
    text.parse()
        .ok()
        .filter(|&port| port != 0)
        .ok_or_else(|| SpecError("its port must be a number from 1 to 65535".to_owned()))
}

fn unicast(endpoint: Endpoint) -> Result<TargetSpec, SpecError> {
    let address = endpoint.address;
    if address.is_unspecified() || address.is_multicast() || address == IpAddr::from([255; 4]) {
        return Err(SpecError(format!("{address} is not one host's address")));
    }
    Ok(TargetSpec::Address(endpoint))
}

impl TargetSpec {
    pub fn is_ping(&self) -> bool {
        matches!(self, Self::Address(Endpoint { port: 0, .. }) | Self::Pod { port: 0, .. } | Self::Host { port: 0, .. })
    }

    /// Puts a name that has no namespace into this one.
    pub fn within(self, namespace: &str) -> Self {
        match self {
            Self::Service { name, port } => Self::Service { name: name.within(namespace), port },
            Self::Pod { name, port } => Self::Pod { name: name.within(namespace), port },
            Self::Object { object: ObjectSpec::Pod(name), port } => {
                Self::Object { object: ObjectSpec::Pod(name.within(namespace)), port }
            }
            Self::Object { object: ObjectSpec::Workload(kind, name), port } => {
                Self::Object { object: ObjectSpec::Workload(kind, name.within(namespace)), port }
            }
            // It stays open whether the name is a Service's, so the namespace comes from the client.
            Self::Address(_) | Self::Host { .. } | Self::Object { .. } => self,
        }
    }

    /// The namespace that was written, or the part of a DNS name that may be one.
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Service { name, .. }
            | Self::Pod { name, .. }
            | Self::Object { object: ObjectSpec::Pod(name) | ObjectSpec::Workload(_, name), .. } => name.namespace(),
            Self::Host { name, .. } | Self::Object { object: ObjectSpec::Any(name), .. } => name.split('.').nth(1),
            Self::Address(_) | Self::Object { object: ObjectSpec::Node(_), .. } => None,
        }
    }

    /// For when DNS is not asked: spells a name of one label out, as the search domain of that namespace would.
    pub fn spelt_out(&self, namespace: Option<&str>) -> Self {
        match (self, namespace) {
            (Self::Host { name, port }, Some(namespace)) if !name.contains('.') && name != "localhost" => {
                Self::Host { name: format!("{name}.{namespace}.svc"), port: *port }
            }
            _ => self.clone(),
        }
    }

    /// Of several addresses, one in a family that `source` has is preferred.
    pub fn resolve(
        &self,
        state: &NodeState,
        scope: Scope,
        protocol: Protocol,
        source: &[IpAddr],
    ) -> Result<Endpoint, SpecError> {
        let candidates = match self {
            Self::Address(endpoint) => vec![*endpoint],
            Self::Service { name, port } => service_endpoints(state, scope, name, port.as_deref(), protocol)?,
            Self::Pod { name, port } => {
                let names = state.all_pods().map(|(name, _)| name).collect();
                let name = name.pick(
                    "pod",
                    names,
                    scope,
                    "For a pod on another node, give its address (kubectl get pod -o wide)",
                )?;
                let addresses = state.addresses_of_pods(|other| other == name).into_iter();
                let inbound = addresses.filter(|&address| !crate::is_egress_only(address));
                inbound.map(|address| Endpoint { address, port: *port }).collect()
            }
            Self::Host { name, port } => {
                service_endpoints(state, scope, &service_named_by(name, state)?, Some(&port.to_string()), protocol)?
            }
            Self::Object { .. } => {
                let settled = Surroundings { state, scope, namespace: None, source }.settle(self, protocol)?;
                return settled.resolve(state, scope, protocol, source);
            }
        };
        let reachable = |endpoint: &&Endpoint| source.iter().any(|own| own.is_ipv4() == endpoint.address.is_ipv4());
        let chosen = candidates.iter().find(reachable).or(candidates.first());
        chosen.copied().ok_or_else(|| {
            SpecError("the target pod has no address. Run `why` from that pod to see the reason".to_owned())
        })
    }

    /// The DNS name and the port of a Service that is not among the known ones, such as a headless Service.
    pub fn in_dns(&self, state: &NodeState) -> Option<(String, u16)> {
        let Self::Service { name, port } = self else { return None };
        let is_listed = state.all_services().any(|service| name.matches_whole(&service.name));
        if is_listed {
            return None;
        }
        Some((format!("{}.{}.svc", name.name(), name.namespace()?), port_number(port.as_ref()?).ok()?))
    }
}

/// The Service in `NAME.NAMESPACE.svc`, with or without the cluster's domain, or a known one in `NAME.NAMESPACE`.
fn service_named_by(host: &str, state: &NodeState) -> Result<NamePattern, SpecError> {
    let is_known = |name: &NamePattern| state.all_services().any(|service| name.matches_whole(&service.name));
    match service_in_dns(host, None) {
        Some(name) if host.split('.').nth(2) == Some("svc") || name.namespace().is_some() && is_known(&name) => {
            Ok(name)
        }
        _ => Err(SpecError(format!(
            "the pod's DNS settings were not found, so {host} cannot be looked up. Give its address, or a Service as NAMESPACE/NAME:PORT"
        ))),
    }
}

fn service_endpoints(
    state: &NodeState,
    scope: Scope,
    name: &NamePattern,
    port: Option<&str>,
    protocol: Protocol,
) -> Result<Vec<Endpoint>, SpecError> {
    let advice = if state.all_services().next().is_none() {
        "No kube-proxy rule here names a Service, so give the ClusterIP and port (kubectl get service)"
    } else {
        "kube-proxy has no rule for it here; a headless Service has none. Give an address and port instead"
    };
    let name =
        name.pick_whole("Service", state.all_services().map(|service| &service.name).collect(), scope, advice)?;
    let all: Vec<(&Service, IpAddr)> = state
        .all_services()
        .filter_map(|service| match service.entry {
            ServiceEntry::ClusterIp(address) if service.name == *name => Some((service, address)),
            _ => None,
        })
        .collect();
    let is_asked_for = |service: &Service| {
        service.protocol == protocol
            && port.is_none_or(|port| port.parse() == Ok(service.port) || service.port_name.as_deref() == Some(port))
    };
    let asked_for = all.iter().filter(|(service, _)| is_asked_for(service));
    let endpoints: Vec<_> = asked_for.map(|&(service, address)| Endpoint { address, port: service.port }).collect();
    if endpoints.first().is_some_and(|first| endpoints.iter().all(|other| other.port == first.port)) {
        return Ok(endpoints);
    }
    let mut ports: Vec<_> = all.iter().map(|(service, _)| describe_port(service)).collect();
    ports.sort();
    ports.dedup();
    let problem = match port {
        None if !endpoints.is_empty() => "has several ports".to_owned(),
        None => format!("has no {protocol} port"),
        Some(port) => format!("has no {protocol} port {port}"),
    };
    let port_names = all.iter().filter_map(|(service, _)| service.port_name.as_deref());
    let hint = port.and_then(|port| did_you_mean(port, port_names)).map_or(String::new(), |hint| hint + " ");
    Err(SpecError(format!("Service {name} {problem}. {hint}Choose from: {}", ports.join(", "))))
}

fn describe_port(service: &Service) -> String {
    let name = service.port_name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    format!("{}{name}{}", service.port, if service.protocol == Protocol::Udp { " with --udp" } else { "" })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{ObjectName, Record, testing::ip};

    fn resolve(text: &str, protocol: Protocol, source: &str) -> Result<String, String> {
        let service = |name: &str, port_name: &str, address, protocol, port| Service {
            name: ObjectName::new("shop", name),
            port_name: Some(port_name.to_owned()),
            entry: ServiceEntry::ClusterIp(ip(address)),
            protocol,
            port,
        };
        let mut state = NodeState::default();
        state.apply(&Record::Services(
            [
                service("orders", "http", "10.96.0.1", Protocol::Tcp, 80),
                service("orders", "http", "fd00::1", Protocol::Tcp, 80),
                service("dns", "dns", "10.96.0.2", Protocol::Udp, 53),
                service("dns", "tcp", "10.96.0.2", Protocol::Tcp, 53),
                service("dns", "metrics", "10.96.0.2", Protocol::Tcp, 9153),
            ]
            .into(),
        ));
        let endpoint =
            text.parse::<TargetSpec>().and_then(|target| target.resolve(&state, Scope::Node, protocol, &[ip(source)]));
        endpoint.map(|endpoint| endpoint.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn every_spelling_of_a_service_resolves() {
        let spellings = [
            "shop/orders",
            " Shop/Orders:HTTP\r\n",
            "svc/shop/orders:80",
            "\"http://orders.shop.svc.cluster.local/api?x=1\",",
            "orders.shop.svc.:80",
            "HTTP://user:secret@10.96.0.1/",
            "tcp://10.96.0.1:80",
            "[::ffff:10.96.0.1]:80",
        ];
        for text in spellings {
            assert_eq!(resolve(text, Protocol::Tcp, "10.0.0.1").as_deref(), Ok("10.96.0.1:80"), "{text}");
        }
        assert_eq!(resolve("shop/orders", Protocol::Tcp, "fd01::5").unwrap(), "[fd00::1]:80");
        assert_eq!(resolve("[fd00::1:80]", Protocol::Icmp, "fd01::5").unwrap(), "[fd00::1:80]:0");
        assert_eq!(resolve("shop/dns", Protocol::Udp, "10.0.0.1").unwrap(), "10.96.0.2:53");
    }

    #[test]
    fn a_bad_target_is_told_what_to_give() {
        let cases = [
            ("10.0.0.1:70000", "from 1 to 65535"),
            ("10.0.0.300:80", "neither an address nor a name"),
            ("224.0.0.1:80", "not one host's address"),
            ("redis://cache", "as in redis://cache:80"),
            ("shop/dns", "several ports. Choose from: 53 (dns) with --udp, 53 (tcp), 9153 (metrics)"),
            ("shop/orders:81", "no TCP port 81"),
            ("shop/order:80", "Did you mean shop/orders?"),
        ];
        for (text, message) in cases {
            let error = resolve(text, Protocol::Tcp, "10.0.0.1").unwrap_err();
            assert!(error.contains(message), "{text}: {error}");
        }
    }

    #[test]
    fn a_pod_is_reached_at_its_assigned_address_and_never_at_its_egress_only_one() {
        let mut state = NodeState::default();
        crate::testing::node_records("web").iter().for_each(|record| state.apply(record));
        let assigned =
            vec![crate::AssignedAddress { address: "fd00:1::11/128".parse().unwrap(), gateway: None, eni: None }];
        let pod = crate::Pod { addresses: vec![ip("169.254.172.2")], assigned, ..state.pods[0].clone() };
        state.apply(&Record::Pods([pod].into()));

        let target: TargetSpec = "pod/shop/web:80".parse().unwrap();
        let source = [ip("169.254.172.3"), ip("fd00:1::21")];
        let endpoint = target.resolve(&state, Scope::Node, Protocol::Tcp, &source).unwrap();
        assert_eq!(endpoint.address, ip("fd00:1::11"));
        assert_eq!(state.pod_name(endpoint.address), state.pods[0].name.as_ref());
    }

    #[test]
    fn the_plugin_gets_no_advice_about_one_nodes_rules() {
        for text in ["shop/orders:80", "pod/shop/web:80"] {
            let target: TargetSpec = text.parse().unwrap();
            let error = target.resolve(&NodeState::default(), Scope::Cluster, Protocol::Tcp, &[]).unwrap_err();
            let message = error.to_string();
            assert!(message.starts_with("the cluster has no") && message.ends_with("the context"), "{message}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded!())]

        #[test]
        fn an_address_reads_back_bare_or_in_a_url(address: IpAddr, port in 1..=u16::MAX) {
            let endpoint = Endpoint { address, port };
            let expected = unicast(Endpoint { address: address.to_canonical(), port });
            prop_assert_eq!(&endpoint.to_string().parse(), &expected);
            prop_assert_eq!(&format!("https://{endpoint}/x").parse(), &expected);
        }

        #[test]
        fn any_text_gives_a_target_or_a_message(text in "\\PC{0,30}|[a-z0-9:/.\\[\\]]{0,20}") {
            prop_assert!(text.parse::<TargetSpec>().err().is_none_or(|error| !error.to_string().is_empty()));
        }
    }
}
