//! The little that podpath keeps of an API object. Specs, annotations and all else are dropped here.
//!
//! Every kind is watched as a `DynamicObject`, and only the parts that are needed are parsed into k8s-openapi's types.
//! A watcher and a whole parser for each kind would make the binary much larger.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{
    api::{
        core::v1::{NodeAddress, PodSpec, PodStatus, ServiceSpec, ServiceStatus},
        discovery::v1::{Endpoint, EndpointPort},
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
    serde::de::DeserializeOwned,
};
use kube::api::DynamicObject;
use podpath_model::{
    ApiEndpoint, ApiNode, ApiPod, ApiService, ApiSlice, ContainerPort, Kind, Labels, Mesh, Object, ObjectName,
    Protocol, Requirement, Selector, Service, ServiceEntry,
};

use super::policies;

/// Takes the part at a JSON pointer out of the object. `None` if it is not there.
fn part<T: DeserializeOwned>(object: &mut DynamicObject, pointer: &str) -> Option<T> {
    let value = object.data.pointer_mut(pointer)?.take();
    serde_json::from_value(value).inspect_err(|error| log::debug!("reading {pointer} of an API object: {error}")).ok()
}

fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

/// A node's name has an empty namespace.
pub fn name_of(object: &DynamicObject) -> ObjectName {
    let metadata = &object.metadata;
    ObjectName::new(metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
}

/// `None` for an object that no finding can use.
pub fn reduce(kind: Kind, mut object: DynamicObject) -> Option<Object> {
    let object = &mut object;
    let mut labels = object.metadata.labels.take().unwrap_or_default();
    Some(match kind {
        Kind::Node => {
            let addresses: Vec<NodeAddress> = part(object, "/status/addresses").unwrap_or_default();
            let system: Option<String> = part(object, "/status/nodeInfo/operatingSystem");
            Object::Node(ApiNode {
                addresses: addresses.iter().filter_map(|entry| entry.address.parse().ok()).collect(),
                is_linux: system.as_deref() != Some("windows"),
                zone: labels.remove("topology.kubernetes.io/zone"),
            })
        }
        Kind::Pod => {
            let spec = part(object, "/spec")?;
            let mesh = mesh(&spec, object);
            Object::Pod(ApiPod { mesh, ..pod(spec, part(object, "/status").unwrap_or_default(), labels)? })
        }
        Kind::Service => {
            let spec = part(object, "/spec")?;
            let status = part(object, "/status").unwrap_or_default();
            Object::Service(service(&name_of(object), spec, status))
        }
        Kind::EndpointSlice => {
            let endpoints: Option<Vec<Endpoint>> = part(object, "/endpoints").flatten();
            let ports: Option<Vec<EndpointPort>> = part(object, "/ports").flatten();
            Object::EndpointSlice(ApiSlice {
                service: labels.remove("kubernetes.io/service-name")?,
                endpoints: endpoints.into_iter().flatten().filter_map(endpoint).collect(),
                port_numbers: ports.iter().flatten().map(|port| port.port.unwrap_or_default() as u16).collect(),
                port_names: Some(ports.into_iter().flatten().map(|port| port.name.unwrap_or_default()).collect()),
            })
        }
        Kind::NetworkPolicy => Object::NetworkPolicy(policies::reduce(part(object, "/spec")?)),
        Kind::Namespace => Object::Namespace(labels),
    })
}

/// The selector of a Deployment, StatefulSet or DaemonSet.
pub fn workload_selector(mut workload: DynamicObject) -> Option<Selector> {
    part(&mut workload, "/spec/selector").map(selector)
}

/// `None` for a pod that has finished, whose address may be another's by now.
fn pod(spec: PodSpec, status: PodStatus, labels: Labels) -> Option<ApiPod> {
    if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
        return None;
    }
    let mut conditions = status.conditions.iter().flatten();
    let mut containers = status.init_container_statuses.into_iter().chain(status.container_statuses).flatten();
    let waiting_reason = containers.find_map(|container| non_empty(container.state?.waiting?.reason));
    // A sidecar can be an init container that keeps running.
    let sidecars =
        spec.init_containers.into_iter().flatten().filter(|one| one.restart_policy.as_deref() == Some("Always"));
    let declared =
        spec.containers.into_iter().chain(sidecars).flat_map(|container| container.ports.unwrap_or_default());
    let ports = declared.filter_map(|port| {
        let protocol = protocol(port.protocol.as_deref())?;
        Some(ContainerPort {
            name: port.name.unwrap_or_default(),
            protocol,
            number: port.container_port.try_into().ok()?,
        })
    });
    Some(ApiPod {
        node: non_empty(spec.node_name),
        addresses: status.pod_ips.iter().flatten().filter_map(|entry| entry.ip.parse().ok()).collect(),
        is_on_host_network: spec.host_network == Some(true),
        is_ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        waiting: waiting_reason.or(non_empty(status.phase).filter(|phase| phase != "Running")),
        identity: policies::identity(&labels),
        labels,
        ports: ports.collect(),
        mesh: None,
    })
}

/// By the container that the mesh injects. In Istio's ambient mode there is none, and its CNI plugin annotates the pod.
fn mesh(spec: &PodSpec, object: &DynamicObject) -> Option<Mesh> {
    let annotations = object.metadata.annotations.as_ref();
    if annotations.and_then(|all| all.get("ambient.istio.io/redirection")).is_some_and(|value| value == "enabled") {
        return Some(Mesh::Istio);
    }
    // An Istio gateway is a proxy and nothing else.
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let has_application = spec.containers.iter().any(|container| container.name != "istio-proxy");
    containers.filter(|_| has_application).find_map(|container| match container.name.as_str() {
        "istio-proxy" => Some(Mesh::Istio),
        "linkerd-proxy" => Some(Mesh::Linkerd),
        _ => None,
    })
}

/// `None` for SCTP.
pub fn protocol(name: Option<&str>) -> Option<Protocol> {
    match name {
        None | Some("TCP") => Some(Protocol::Tcp),
        Some("UDP") => Some(Protocol::Udp),
        Some(_) => None,
    }
}

fn endpoint(endpoint: Endpoint) -> Option<ApiEndpoint> {
    Some(ApiEndpoint {
        zone: endpoint.zone,
        address: endpoint.addresses.first()?.parse().ok()?,
        // The API defines a condition that is not given as true.
        is_ready: endpoint.conditions.and_then(|conditions| conditions.ready).unwrap_or(true),
        node: non_empty(endpoint.node_name),
    })
}

fn service(name: &ObjectName, spec: ServiceSpec, status: ServiceStatus) -> ApiService {
    let parse = |text: String| text.parse::<IpAddr>().ok();
    let balancers = status.load_balancer.and_then(|balancer| balancer.ingress).unwrap_or_default();
    let balancer_name = balancers.iter().find_map(|one| non_empty(one.hostname.clone()));
    let external = spec.external_ips.into_iter().flatten().chain(balancers.into_iter().filter_map(|one| one.ip));
    let cluster_ips = spec.cluster_ips.into_iter().flatten().filter_map(parse).map(ServiceEntry::ClusterIp);
    let addresses: Vec<_> = cluster_ips.chain(external.filter_map(parse).map(ServiceEntry::External)).collect();

    let mut entries = Vec::new();
    let mut named_target_ports = BTreeMap::new();
    for port in spec.ports.into_iter().flatten() {
        let Some(protocol) = protocol(port.protocol.as_deref()) else { continue };
        let port_name = non_empty(port.name);
        if let Some(IntOrString::String(target)) = port.target_port {
            named_target_ports.insert(port_name.clone().unwrap_or_default(), target);
        }
        let node_port = port.node_port.map(|number| (ServiceEntry::NodePort, number));
        for (entry, number) in addresses.iter().map(|&entry| (entry, port.port)).chain(node_port) {
            if let Ok(port) = number.try_into() {
                entries.push(Service { name: name.clone(), port_name: port_name.clone(), entry, protocol, port });
            }
        }
    }
    ApiService {
        entries,
        selector: spec.selector.filter(|labels| !labels.is_empty()).as_ref().map(Selector::of),
        named_target_ports,
        balancer_name,
        is_external_local: spec.external_traffic_policy.as_deref() == Some("Local"),
        source_ranges: spec
            .load_balancer_source_ranges
            .iter()
            .flatten()
            .filter_map(|text| text.trim().parse().ok())
            .collect(),
    }
}

pub fn selector(selector: LabelSelector) -> Selector {
    let Selector(mut requirements) = Selector::of(&selector.match_labels.unwrap_or_default());
    for expression in selector.match_expressions.into_iter().flatten() {
        let operator = expression.operator.as_str();
        requirements.push(Requirement {
            key: expression.key,
            values: matches!(operator, "In" | "NotIn").then(|| expression.values.unwrap_or_default()),
            negated: matches!(operator, "NotIn" | "DoesNotExist"),
        });
    }
    Selector(requirements)
}

#[cfg(test)]
mod tests {
    use podpath_model::testing::ip;
    use serde_json::{Value, json};

    use super::*;

    fn object(mut json: Value) -> DynamicObject {
        json["metadata"]["namespace"] = "shop".into();
        json["metadata"]["name"] = "orders".into();
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn a_selector_matches_as_the_apis_does() {
        let expressions =
            json!([{"key": "tier", "operator": "NotIn", "values": ["db"]}, {"key": "old", "operator": "DoesNotExist"}]);
        let spec = json!({"selector": {"matchLabels": {"app": "web"}, "matchExpressions": expressions}});
        let selector = workload_selector(object(json!({"spec": spec}))).unwrap();
        assert_eq!(selector.to_string(), "app=web,tier notin (db),!old");
        let matches = |labels| selector.matches(&serde_json::from_value(labels).unwrap());
        let labels = [
            json!({"app": "web"}),
            json!({"app": "web", "tier": "db"}),
            json!({"app": "web", "old": ""}),
            json!({"tier": "x"}),
        ];
        assert_eq!(labels.map(matches), [true, false, false, false]);
    }

    #[test]
    fn a_pod_keeps_why_it_waits_until_it_has_finished() {
        let pod = |phase| {
            let waiting = json!([{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]);
            let status = json!({"phase": phase, "podIPs": [{"ip": "10.0.0.1"}], "containerStatuses": waiting});
            reduce(Kind::Pod, object(json!({"spec": {"nodeName": "n1", "fromANewerVersion": 1}, "status": status})))
        };
        let expected = ApiPod {
            node: Some("n1".to_owned()),
            addresses: vec![ip("10.0.0.1")],
            waiting: Some("CrashLoopBackOff".to_owned()),
            ..ApiPod::default()
        };
        assert_eq!(pod("Running"), Some(Object::Pod(expected)));
        assert_eq!(pod("Succeeded"), None);
    }

    #[test]
    fn a_pod_is_in_a_mesh_if_a_proxy_stands_before_its_application() {
        let mesh = |names: &[&str], annotation: &str| {
            let containers: Vec<_> = names.iter().map(|name| json!({"name": name})).collect();
            let metadata = json!({"annotations": {"ambient.istio.io/redirection": annotation}});
            let pod = reduce(Kind::Pod, object(json!({"metadata": metadata, "spec": {"containers": containers}})));
            if let Some(Object::Pod(pod)) = pod { pod.mesh } else { panic!("it is a pod") }
        };
        assert_eq!(mesh(&["linkerd-proxy", "app"], ""), Some(Mesh::Linkerd));
        assert_eq!([mesh(&["app", "istio-proxy"], ""), mesh(&["app"], "enabled")], [Some(Mesh::Istio); 2]);
        assert_eq!([mesh(&["istio-proxy"], ""), mesh(&["app"], "disabled")], [None; 2]);
    }

    #[test]
    fn a_service_has_an_entry_for_each_address_and_node_port() {
        let ports = json!([{"port": 80, "nodePort": 30080, "protocol": "TCP"}, {"port": 9, "protocol": "SCTP"}]);
        let status = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}, {"hostname": "lb"}]}});
        let json = json!({"spec": {"clusterIPs": ["10.96.0.1"], "ports": ports}, "status": status});
        let Some(Object::Service(service)) = reduce(Kind::Service, object(json)) else { panic!("it is a Service") };
        let entries: Vec<_> = service.entries.iter().map(|entry| (entry.entry.address(), entry.port)).collect();
        assert_eq!(entries, [(Some(ip("10.96.0.1")), 80), (Some(ip("192.0.2.1")), 80), (None, 30080)]);
        assert_eq!(service.selector, None);
    }

    #[test]
    fn a_slice_whose_endpoints_are_null_is_an_empty_slice() {
        let json = json!({"metadata": {"labels": {"kubernetes.io/service-name": "orders"}}, "endpoints": null});
        let expected = ApiSlice {
            service: "orders".to_owned(),
            endpoints: Vec::new(),
            port_names: Some(Vec::new()),
            port_numbers: Vec::new(),
        };
        assert_eq!(reduce(Kind::EndpointSlice, object(json)), Some(Object::EndpointSlice(expected)));
    }
}
