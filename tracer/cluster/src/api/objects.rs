//! The little that podpath keeps of an API object. Specs, annotations and all else are dropped here.

use std::net::IpAddr;

use podpath_model::*;
use serde_json::Value;

fn text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn address(value: &Value) -> Option<IpAddr> {
    value.as_str()?.parse().ok()
}

/// `None` for a pod that has finished, whose address is another's by now.
pub fn reduce(kind: Kind, name: &ObjectName, labels: Labels, object: &Value) -> Option<Object> {
    let (spec, status) = (&object["spec"], &object["status"]);
    Some(match kind {
        Kind::Node => Object::Node(ApiNode {
            addresses: list(&status["addresses"]).filter_map(|entry| address(&entry["address"])).collect(),
            is_linux: status["nodeInfo"]["operatingSystem"] != "windows",
        }),
        Kind::Pod if status["phase"] == "Succeeded" || status["phase"] == "Failed" => return None,
        Kind::Pod => Object::Pod(ApiPod {
            node: text(&spec["nodeName"]),
            addresses: list(&status["podIPs"]).filter_map(|entry| address(&entry["ip"])).collect(),
            is_on_host_network: spec["hostNetwork"] == true,
            is_ready: list(&status["conditions"])
                .any(|condition| condition["type"] == "Ready" && condition["status"] == "True"),
            waiting: (list(&status["initContainerStatuses"]).chain(list(&status["containerStatuses"])))
                .find_map(|container| text(&container["state"]["waiting"]["reason"]))
                .or_else(|| text(&status["phase"]).filter(|phase| phase != "Running")),
            labels,
        }),
        Kind::Service => Object::Service(ApiService {
            entries: entries(name, spec, status),
            selector: Some(equalities(&spec["selector"])).filter(|all| !all.is_empty()).map(Selector),
        }),
        Kind::EndpointSlice => Object::EndpointSlice(ApiSlice {
            service: labels.get("kubernetes.io/service-name")?.clone(),
            endpoints: list(&object["endpoints"]).filter_map(endpoint).collect(),
        }),
        Kind::NetworkPolicy => {
            let limits = |direction: &str| list(&spec["policyTypes"]).any(|found| found == direction);
            Object::NetworkPolicy(ApiPolicy {
                pods: selector(&spec["podSelector"]),
                limits_ingress: limits("Ingress"),
                limits_egress: limits("Egress"),
            })
        }
    })
}

fn endpoint(entry: &Value) -> Option<ApiEndpoint> {
    // A condition that is not given counts as true.
    Some(ApiEndpoint {
        address: address(&entry["addresses"][0])?,
        is_ready: entry["conditions"]["ready"] != false,
        node: text(&entry["nodeName"]),
    })
}

fn entries(name: &ObjectName, spec: &Value, status: &Value) -> Vec<Service> {
    let balancers = list(&status["loadBalancer"]["ingress"]).map(|ingress| &ingress["ip"]);
    let external = list(&spec["externalIPs"]).chain(balancers).filter_map(address).map(ServiceEntry::External);
    let addresses: Vec<_> =
        list(&spec["clusterIPs"]).filter_map(address).map(ServiceEntry::ClusterIp).chain(external).collect();
    let of_port = |port: &Value| {
        let protocol =
            [Protocol::Tcp, Protocol::Udp].into_iter().find(|protocol| port["protocol"] == protocol.to_string());
        let ways = addresses.iter().map(|&entry| (entry, "port")).chain([(ServiceEntry::NodePort, "nodePort")]);
        let service = |(entry, field)| {
            Some(Service {
                name: name.clone(),
                port_name: text(&port["name"]),
                entry,
                protocol: protocol?,
                port: port[field].as_u64()?.try_into().ok()?,
            })
        };
        ways.filter_map(service).collect::<Vec<_>>()
    };
    list(&spec["ports"]).flat_map(of_port).collect()
}

fn equalities(labels: &Value) -> Vec<Requirement> {
    let pairs = labels.as_object().into_iter().flatten();
    pairs
        .map(|(key, value)| Requirement {
            key: key.clone(),
            values: Some(vec![text(value).unwrap_or_default()]),
            negated: false,
        })
        .collect()
}

pub fn selector(selector: &Value) -> Selector {
    let expressions = list(&selector["matchExpressions"]).map(|expression| Requirement {
        key: text(&expression["key"]).unwrap_or_default(),
        values: (expression["operator"] == "In" || expression["operator"] == "NotIn")
            .then(|| list(&expression["values"]).map(|value| text(value).unwrap_or_default()).collect()),
        negated: expression["operator"] == "NotIn" || expression["operator"] == "DoesNotExist",
    });
    Selector(equalities(&selector["matchLabels"]).into_iter().chain(expressions).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_selector_matches_as_the_apis_does() {
        let expressions =
            json!([{"key": "tier", "operator": "NotIn", "values": ["db"]}, {"key": "old", "operator": "DoesNotExist"}]);
        let selector = selector(&json!({"matchLabels": {"app": "web"}, "matchExpressions": expressions}));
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
}
