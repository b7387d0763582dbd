//! The headers of a file's nodes, as the line of JSON that every format has.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use podpath_model::{self as model, Time, spec};
use serde::{Deserialize, Serialize, de::IgnoredAny};

/// An object, and the names of its fields that only a newer podpath knows.
#[derive(Default, Serialize, Deserialize)]
struct Open<T> {
    #[serde(flatten)]
    known: T,
    #[serde(flatten, skip_serializing)]
    unknown: BTreeMap<String, IgnoredAny>,
}

impl<T> Open<T> {
    fn new(known: T) -> Self {
        Self { known, unknown: BTreeMap::new() }
    }

    fn into_known(self, skipped: &mut u64) -> T {
        *skipped += self.unknown.len() as u64;
        self.known
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Header {
    node: String,
    versions: Open<Versions>,
    clock: Open<Clock>,
    filter: Open<Filter>,
    redacted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    thinned: Option<Open<Thinned>>,
    /// The first node's header holds those of the others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    others: Vec<Open<Header>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Versions {
    podpath: String,
    kernel: String,
    architecture: String,
    os_image: Option<String>,
    systemd: Option<String>,
    cni: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Clock {
    unix_nanoseconds: u64,
    max_error_milliseconds: Option<u32>,
    uptime_nanoseconds: u64,
    boot: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Thinned {
    all_flows_from: u64,
    failures_from: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Filter {
    pods: Vec<PodSelector>,
    namespaces: Vec<String>,
    services: Vec<NamePattern>,
    hosts: Vec<IpNet>,
    ports: Vec<u16>,
    protocols: Vec<Protocol>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_hosts: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    excluded_hosts: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    excluded_ports: Vec<u16>,
}

#[derive(Serialize, Deserialize)]
struct NamePattern {
    namespace: Option<String>,
    prefix: String,
}

#[derive(Serialize, Deserialize)]
enum PodSelector {
    Name(NamePattern),
    Addresses(Vec<IpAddr>),
    HostNetwork(NamePattern, Vec<IpAddr>),
    #[serde(untagged, skip_serializing)]
    Unknown(IgnoredAny),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Protocol {
    Tcp,
    Udp,
    Icmp,
    #[serde(other)]
    Unknown,
}

pub fn to_json(headers: &[model::Header]) -> String {
    let mut first = Header::from_model(headers[0].clone());
    first.others = headers[1..].iter().cloned().map(Header::from_model).map(Open::new).collect();
    serde_json::to_string(&first).expect("a header has only text keys")
}

/// Adds what it does not understand to `skipped`.
pub fn from_json(json: &[u8], skipped: &mut u64) -> Option<Vec<model::Header>> {
    let mut first: Open<Header> = serde_json::from_slice(json).ok()?;
    let others = std::mem::take(&mut first.known.others);
    Some([first].into_iter().chain(others).map(|header| header.into_known(skipped).into_model(skipped)).collect())
}

impl Header {
    fn from_model(model::Header { node, versions, clock, filter, redacted, thinned }: model::Header) -> Self {
        let model::Versions { podpath, kernel, architecture, os_image, systemd, cni } = versions;
        let model::Clock { unix_nanoseconds, max_error_milliseconds, uptime_nanoseconds, boot } = clock;
        Self {
            node,
            versions: Open::new(Versions { podpath, kernel, architecture, os_image, systemd, cni }),
            clock: Open::new(Clock { unix_nanoseconds, max_error_milliseconds, uptime_nanoseconds, boot }),
            filter: Open::new(Filter::from_model(filter)),
            redacted,
            thinned: thinned.map(|model::Thinned { all_flows_from, failures_from }| {
                Open::new(Thinned { all_flows_from: all_flows_from.0, failures_from: failures_from.0 })
            }),
            others: Vec::new(),
        }
    }

    fn into_model(self, skipped: &mut u64) -> model::Header {
        let Versions { podpath, kernel, architecture, os_image, systemd, cni } = self.versions.into_known(skipped);
        let Clock { unix_nanoseconds, max_error_milliseconds, uptime_nanoseconds, boot } =
            self.clock.into_known(skipped);
        model::Header {
            node: self.node,
            versions: model::Versions { podpath, kernel, architecture, os_image, systemd, cni },
            clock: model::Clock { unix_nanoseconds, max_error_milliseconds, uptime_nanoseconds, boot },
            filter: self.filter.into_known(skipped).into_model(skipped),
            redacted: self.redacted,
            thinned: self.thinned.map(|thinned| {
                let Thinned { all_flows_from, failures_from } = thinned.into_known(skipped);
                model::Thinned { all_flows_from: Time(all_flows_from), failures_from: Time(failures_from) }
            }),
        }
    }
}

impl Filter {
    fn from_model(
        model::Filter { pods, namespaces, services, hosts, ports, protocols, restrictions }: model::Filter,
    ) -> Self {
        let model::Restrictions { other_hosts, excluded_hosts, excluded_ports } = restrictions;
        let selector = |selector| match selector {
            model::PodSelector::Name(pattern) => PodSelector::Name(NamePattern::from_model(pattern)),
            model::PodSelector::Addresses(addresses) => PodSelector::Addresses(addresses),
            model::PodSelector::HostNetwork(pattern, addresses) => {
                PodSelector::HostNetwork(NamePattern::from_model(pattern), addresses)
            }
        };
        let protocol = |protocol| match protocol {
            model::Protocol::Tcp => Protocol::Tcp,
            model::Protocol::Udp => Protocol::Udp,
            model::Protocol::Icmp => Protocol::Icmp,
            // No filter can ask for these.
            model::Protocol::Ipip | model::Protocol::Ipv6InIp | model::Protocol::Esp => Protocol::Unknown,
        };
        Self {
            pods: pods.into_iter().map(selector).collect(),
            namespaces,
            services: services.into_iter().map(NamePattern::from_model).collect(),
            hosts,
            ports,
            protocols: protocols.into_iter().map(protocol).collect(),
            other_hosts,
            excluded_hosts,
            excluded_ports,
        }
    }

    fn into_model(self, skipped: &mut u64) -> model::Filter {
        let selector = |selector| match selector {
            PodSelector::Name(pattern) => Some(model::PodSelector::Name(pattern.into_model())),
            PodSelector::Addresses(addresses) => Some(model::PodSelector::Addresses(addresses)),
            PodSelector::HostNetwork(pattern, addresses) => {
                Some(model::PodSelector::HostNetwork(pattern.into_model(), addresses))
            }
            PodSelector::Unknown(_) => None,
        };
        let protocol = |protocol| match protocol {
            Protocol::Tcp => Some(model::Protocol::Tcp),
            Protocol::Udp => Some(model::Protocol::Udp),
            Protocol::Icmp => Some(model::Protocol::Icmp),
            Protocol::Unknown => None,
        };
        let written = self.pods.len() + self.protocols.len();
        let filter = model::Filter {
            pods: self.pods.into_iter().filter_map(selector).collect(),
            namespaces: self.namespaces,
            services: self.services.into_iter().map(NamePattern::into_model).collect(),
            hosts: self.hosts,
            ports: self.ports,
            protocols: self.protocols.into_iter().filter_map(protocol).collect(),
            restrictions: model::Restrictions {
                other_hosts: self.other_hosts,
                excluded_hosts: self.excluded_hosts,
                excluded_ports: self.excluded_ports,
            },
        };
        *skipped += (written - filter.pods.len() - filter.protocols.len()) as u64;
        filter
    }
}

impl NamePattern {
    fn from_model(pattern: spec::NamePattern) -> Self {
        let (namespace, prefix) = pattern.into_parts();
        Self { namespace, prefix }
    }

    fn into_model(self) -> spec::NamePattern {
        spec::NamePattern::from_parts(self.namespace, self.prefix)
    }
}
