//! What the Kubernetes API says of the cluster, as far as podpath may and can ask.

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc, time::Duration};

use foldhash::HashMap;
use ipnet::IpNet;
use serde::Serialize;

use super::{ApiPolicy, Endpoint, ObjectName, Protocol, Service, Time};

/// A finding waits for the API until this long after it was first asked.
const PATIENCE: Duration = Duration::from_secs(1);

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Node,
    Pod,
    Service,
    EndpointSlice,
    NetworkPolicy,
    Namespace,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ApiChange {
    Asked,
    /// The name of a node or a namespace has no namespace.
    Put(ObjectName, Arc<Object>),
    Gone(Kind, ObjectName),
    /// All of that kind have been put: those of one namespace, or of every one.
    Listed(Kind, Option<String>),
    /// Each kind has been listed, or cannot be.
    Settled,
    /// When a Service's endpoints really last changed. A recording leaves EndpointSlices out until a flow needs them,
    /// so the time of a `Put` does not tell.
    EndpointsChanged(ObjectName, Option<Time>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Object {
    Node(ApiNode),
    Pod(ApiPod),
    Service(ApiService),
    EndpointSlice(ApiSlice),
    NetworkPolicy(ApiPolicy),
    Namespace(Labels),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApiNode {
    pub addresses: Vec<IpAddr>,
    pub is_linux: bool,
    pub zone: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApiPod {
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub is_on_host_network: bool,
    pub is_ready: bool,
    /// The reason that a container gives for not running, such as `CrashLoopBackOff`.
    pub waiting: Option<String>,
    pub labels: Labels,
    /// The labels that say what the pod is, and that its replicas and successors have too.
    pub identity: Labels,
    /// The ports that its containers declare.
    pub ports: Vec<ContainerPort>,
    /// The mesh whose proxy takes its connections.
    pub mesh: Option<Mesh>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mesh {
    Istio,
    Linkerd,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ContainerPort {
    /// Empty if it has none.
    pub name: String,
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ApiService {
    pub entries: Vec<Service>,
    /// `None` if its endpoints are kept by hand.
    pub selector: Option<Selector>,
    /// Each `targetPort` that is a name, by the name of the Service's port.
    pub named_target_ports: BTreeMap<String, String>,
    /// It has `externalTrafficPolicy: Local`.
    pub is_external_local: bool,
    /// Its `loadBalancerSourceRanges`. Empty if any client may use the load balancer.
    pub source_ranges: Vec<IpNet>,
    /// The DNS name of a load balancer that has no fixed address.
    pub balancer_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApiSlice {
    pub service: String,
    pub endpoints: Vec<ApiEndpoint>,
    /// An unnamed port has an empty name. `None` in a recording from before these were kept.
    pub port_names: Option<Vec<String>>,
    /// The backends' port for each of those names.
    pub port_numbers: Vec<u16>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApiEndpoint {
    pub address: IpAddr,
    pub is_ready: bool,
    pub node: Option<String>,
    pub zone: Option<String>,
}

/// Each requirement must hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requirement {
    pub key: String,
    /// `None` matches any value of the key.
    pub values: Option<Vec<String>>,
    pub negated: bool,
}

impl Requirement {
    pub fn holds_for(&self, labels: &Labels) -> bool {
        let has_value = |value| self.values.as_ref().is_none_or(|values| values.contains(value));
        labels.get(&self.key).is_some_and(has_value) != self.negated
    }
}

impl Selector {
    /// The selector that asks for just these labels.
    pub fn of(labels: &Labels) -> Self {
        let equality = |(key, value): (&String, &String)| Requirement {
            key: key.clone(),
            values: Some(vec![value.clone()]),
            negated: false,
        };
        Self(labels.iter().map(equality).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.holds_for(labels))
    }
}

/// As `kubectl get -l` takes it.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let spell = |Requirement { key, values, negated }: &Requirement| match (values.as_deref(), negated) {
            (None, _) => format!("{}{key}", if *negated { "!" } else { "" }),
            (Some([value]), false) => format!("{key}={value}"),
            (Some(values), _) => format!("{key} {} ({})", if *negated { "notin" } else { "in" }, values.join(",")),
        };
        f.write_str(&self.0.iter().map(spell).collect::<Vec<_>>().join(","))
    }
}

impl Object {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Node(_) => Kind::Node,
            Self::Pod(_) => Kind::Pod,
            Self::Service(_) => Kind::Service,
            Self::EndpointSlice(_) => Kind::EndpointSlice,
            Self::NetworkPolicy(_) => Kind::NetworkPolicy,
            Self::Namespace(_) => Kind::Namespace,
        }
    }

    /// A pod on the host network has none: its addresses are its node's.
    pub fn own_addresses(&self) -> &[IpAddr] {
        match self {
            Self::Node(node) => &node.addresses,
            Self::Pod(pod) if !pod.is_on_host_network => &pod.addresses,
            _ => &[],
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ApiCache {
    objects: BTreeMap<(Kind, ObjectName), Arc<Object>>,
    /// The pod or node that got each address last.
    holders: HashMap<IpAddr, (Kind, ObjectName)>,
    entries: HashMap<(Protocol, Option<IpAddr>, u16), Service>,
    listed: Vec<(Kind, Option<String>)>,
    awaited_since: Option<Time>,
    /// When each Service's endpoints last changed, if that was after they were listed.
    endpoint_changes: HashMap<ObjectName, Time>,
}

impl ApiCache {
    pub fn apply(&mut self, change: &ApiChange, now: Time) {
        match change {
            ApiChange::Asked => self.awaited_since = Some(now),
            ApiChange::Settled => self.awaited_since = None,
            ApiChange::Listed(kind, namespace) if self.is_listed(*kind, namespace.as_deref().unwrap_or_default()) => {}
            ApiChange::Listed(kind, namespace) => self.listed.push((*kind, namespace.clone())),
            ApiChange::EndpointsChanged(service, Some(time)) => {
                _ = self.endpoint_changes.insert(service.clone(), *time)
            }
            ApiChange::EndpointsChanged(service, None) => _ = self.endpoint_changes.remove(service),
            ApiChange::Gone(kind, name) => self.replace((*kind, name.clone()), None, now),
            ApiChange::Put(name, object) => self.replace((object.kind(), name.clone()), Some(object.clone()), now),
        }
    }

    fn replace(&mut self, key: (Kind, ObjectName), new: Option<Arc<Object>>, now: Time) {
        let old = self.objects.remove(&key);
        let [had, has] = [&old, &new].map(|object| object.as_deref().map_or(&[][..], Object::own_addresses));
        for address in had.iter().filter(|address| !has.contains(address)) {
            if self.holders.get(address) == Some(&key) {
                self.holders.remove(address);
            }
        }
        self.holders.extend(has.iter().filter(|address| !had.contains(address)).map(|&address| (address, key.clone())));
        for (object, is_new) in [(&old, false), (&new, true)] {
            match object.as_deref() {
                Some(Object::Service(service)) if is_new => {
                    self.entries.extend(service.entries.iter().map(|entry| (entry.key(), entry.clone())))
                }
                Some(Object::Service(service)) => {
                    service.entries.iter().for_each(|entry| _ = self.entries.remove(&entry.key()))
                }
                Some(Object::EndpointSlice(slice)) if self.is_listed(Kind::EndpointSlice, &key.1.namespace) => {
                    self.endpoint_changes.retain(|_, time| now.since(*time) < Duration::from_secs(60));
                    self.endpoint_changes.insert(ObjectName::new(key.1.namespace.clone(), &*slice.service), now);
                }
                _ => {}
            }
        }
        self.objects.extend(new.map(|new| (key, new)));
    }

    /// The changes that rebuild this cache from nothing.
    pub fn changes(&self) -> Arc<[ApiChange]> {
        let puts = self.objects.iter().map(|((_, name), object)| ApiChange::Put(name.clone(), object.clone()));
        puts.chain(self.listed.iter().cloned().map(|(kind, namespace)| ApiChange::Listed(kind, namespace))).collect()
    }

    pub fn is_settled(&self) -> bool {
        self.awaited_since.is_none()
    }

    pub fn is_worth_waiting_for(&self, now: Time) -> bool {
        self.awaited_since.is_some_and(|since| now.since(since) < PATIENCE)
    }

    /// Whether an object that is not here does not exist.
    pub fn is_listed(&self, kind: Kind, namespace: &str) -> bool {
        self.listed
            .iter()
            .any(|(listed, within)| *listed == kind && within.as_deref().is_none_or(|within| within == namespace))
    }

    pub fn get(&self, kind: Kind, name: &ObjectName) -> Option<&Object> {
        self.objects.get(&(kind, name.clone())).map(Arc::as_ref)
    }

    /// In one namespace, or in all.
    pub fn all<'a>(
        &'a self,
        kind: Kind,
        namespace: Option<&'a str>,
    ) -> impl Iterator<Item = (&'a ObjectName, &'a Object)> {
        let from_there = self.objects.range((kind, ObjectName::new(namespace.unwrap_or_default(), ""))..);
        from_there
            .take_while(move |((found, name), _)| {
                *found == kind && namespace.is_none_or(|namespace| *name.namespace == *namespace)
            })
            .map(|((_, name), object)| (name, &**object))
    }

    pub fn pods<'a>(&'a self, namespace: Option<&'a str>) -> impl Iterator<Item = (&'a ObjectName, &'a ApiPod)> {
        self.all(Kind::Pod, namespace)
            .filter_map(|(name, object)| if let Object::Pod(pod) = object { Some((name, pod)) } else { None })
    }

    pub fn policies<'a>(&'a self, namespace: Option<&'a str>) -> impl Iterator<Item = (&'a ObjectName, &'a ApiPolicy)> {
        self.all(Kind::NetworkPolicy, namespace).filter_map(|(name, object)| match object {
            Object::NetworkPolicy(policy) => Some((name, policy)),
            _ => None,
        })
    }

    pub fn pod(&self, name: &ObjectName) -> Option<&ApiPod> {
        self.get(Kind::Pod, name).and_then(|object| if let Object::Pod(pod) = object { Some(pod) } else { None })
    }

    /// The pod or the node.
    pub fn holder(&self, kind: Kind, address: IpAddr) -> Option<&ObjectName> {
        self.holders.get(&address).filter(|(found, _)| *found == kind).map(|(_, name)| name)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.entries.values()
    }

    pub(super) fn entry(&self, protocol: Protocol, address: Option<IpAddr>, port: u16) -> Option<&Service> {
        self.entries.get(&(protocol, address, port))
    }

    /// `None` if they are not known.
    pub fn endpoints<'a>(&'a self, service: &'a ObjectName) -> Option<Vec<&'a ApiEndpoint>> {
        Some(self.slices(service)?.flat_map(|slice| &slice.endpoints).collect())
    }

    /// `None` if they are not known.
    pub fn slices<'a>(&'a self, service: &'a ObjectName) -> Option<impl Iterator<Item = &'a ApiSlice>> {
        let of_service =
            self.all(Kind::EndpointSlice, Some(&service.namespace)).filter_map(|(_, object)| match object {
                Object::EndpointSlice(slice) if *slice.service == *service.name => Some(slice),
                _ => None,
            });
        self.is_listed(Kind::EndpointSlice, &service.namespace).then_some(of_service)
    }

    /// The ready endpoints of one port of a Service, each with its node.
    pub fn backends(&self, service: &Service, is_ipv4: bool) -> Vec<(Endpoint, Option<String>)> {
        let mut backends = BTreeMap::new();
        for slice in self.slices(&service.name).into_iter().flatten() {
            let mut ports = slice.port_names.iter().flatten().zip(&slice.port_numbers);
            let Some((_, &port)) = ports.find(|(name, _)| *name == service.port_name.as_deref().unwrap_or_default())
            else {
                continue;
            };
            let ready = slice.endpoints.iter().filter(|listed| listed.is_ready && listed.address.is_ipv4() == is_ipv4);
            backends.extend(ready.map(|listed| (Endpoint { address: listed.address, port }, listed.node.clone())));
        }
        backends.into_iter().collect()
    }

    /// The zone of each endpoint that has one.
    pub fn zones(&self) -> HashMap<IpAddr, &str> {
        let slices = self.all(Kind::EndpointSlice, None);
        let slices =
            slices.filter_map(|(_, object)| if let Object::EndpointSlice(slice) = object { Some(slice) } else { None });
        let endpoints = slices.flat_map(|slice| &slice.endpoints);
        endpoints.filter_map(|endpoint| Some((endpoint.address, endpoint.zone.as_deref()?))).collect()
    }

    pub fn endpoints_changed(&self, service: &ObjectName) -> Option<Time> {
        self.endpoint_changes.get(service).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ip;

    #[test]
    fn an_address_stays_with_its_latest_pod_whatever_the_order_of_the_news() {
        let (mut api_cache, address) = (ApiCache::default(), ip("10.0.2.7"));
        let put = |name, is_ready| {
            ApiChange::Put(
                ObjectName::new("shop", name),
                Object::Pod(ApiPod { addresses: vec![address], is_ready, ..ApiPod::default() }).into(),
            )
        };
        let gone = |name| ApiChange::Gone(Kind::Pod, ObjectName::new("shop", name));
        let holders = [put("old", true), put("new", true), put("old", false), gone("old"), gone("new")].map(|change| {
            api_cache.apply(&change, Time(0));
            api_cache.holder(Kind::Pod, address).map_or(String::new(), |pod| pod.name.to_string())
        });
        assert_eq!(holders, ["old", "new", "new", "new", ""]);
    }
}
