//! Redacts API objects. A word becomes the same in a label as in a selector, so the two still match.

use std::sync::Arc;

use podpath_model::*;

use super::Redactor;

impl Redactor {
    pub(super) fn api_change(&mut self, change: ApiChange) -> ApiChange {
        match change {
            ApiChange::Put(name, object) => {
                ApiChange::Put(self.name(&name), self.object(Arc::unwrap_or_clone(object)).into())
            }
            ApiChange::Gone(kind, name) => ApiChange::Gone(kind, self.name(&name)),
            ApiChange::Listed(kind, namespace) => {
                ApiChange::Listed(kind, namespace.map(|namespace| self.text(&namespace)))
            }
            ApiChange::EndpointsChanged(service, time) => ApiChange::EndpointsChanged(self.name(&service), time),
            ApiChange::Asked | ApiChange::Settled => change,
        }
    }

    fn object(&mut self, object: Object) -> Object {
        match object {
            Object::Node(ApiNode { addresses, is_linux, zone: _ }) => {
                Object::Node(ApiNode { addresses: self.ips(addresses), is_linux, zone: None })
            }
            Object::Pod(ApiPod {
                node,
                addresses,
                is_on_host_network,
                is_ready,
                waiting,
                labels,
                identity,
                ports,
                mesh,
            }) => Object::Pod(ApiPod {
                mesh,
                node: node.map(|node| self.text(&node)),
                addresses: self.ips(addresses),
                labels: self.labels(&labels),
                identity: self.labels(&identity),
                ports: ports.into_iter().map(|port| ContainerPort { name: self.text(&port.name), ..port }).collect(),
                is_on_host_network,
                is_ready,
                waiting: waiting.map(|reason| self.message(&reason)),
            }),
            Object::Service(ApiService {
                entries,
                selector,
                named_target_ports,
                is_external_local,
                source_ranges,
                balancer_name,
            }) => Object::Service(ApiService {
                entries: entries.into_iter().map(|entry| self.service(entry)).collect(),
                selector: selector.map(|selector| self.selector(selector)),
                named_target_ports: self.labels(&named_target_ports),
                is_external_local,
                balancer_name: balancer_name.map(|name| self.text(&name)),
                source_ranges: source_ranges.into_iter().map(|range| self.addresses.range(range)).collect(),
            }),
            Object::EndpointSlice(ApiSlice { service, mut endpoints, port_names, port_numbers }) => {
                for ApiEndpoint { address, node, zone, is_ready: _ } in &mut endpoints {
                    *address = self.addresses.ip(*address);
                    node.iter_mut().chain(zone).for_each(|name| *name = self.text(name));
                }
                let port_names = port_names.map(|names| names.iter().map(|name| self.text(name)).collect());
                Object::EndpointSlice(ApiSlice { service: self.text(&service), endpoints, port_names, port_numbers })
            }
            Object::NetworkPolicy(ApiPolicy { pods, limits_ingress, limits_egress, mut rules }) => {
                if let Some(PolicyRules { ingress, egress }) = &mut rules {
                    ingress.iter_mut().chain(egress).for_each(|rule| self.policy_rule(rule));
                }
                Object::NetworkPolicy(ApiPolicy { pods: self.selector(pods), limits_ingress, limits_egress, rules })
            }
            Object::Namespace(labels) => Object::Namespace(self.labels(&labels)),
        }
    }

    fn policy_rule(&mut self, PolicyRule { peers, ports }: &mut PolicyRule) {
        for peer in peers {
            match peer {
                PolicyPeer::Pods { namespaces, pods } => {
                    namespaces.iter_mut().chain([pods]).for_each(|selector| *selector = self.selector(selector.clone()))
                }
                PolicyPeer::IpBlock { cidr, except } => {
                    except.iter_mut().chain([cidr]).for_each(|range| *range = self.addresses.range(*range))
                }
            }
        }
        for PolicyPort { numbers, protocol: _ } in ports {
            if let PortNumbers::Named(name) = numbers {
                *name = self.text(name);
            }
        }
    }

    fn labels(&mut self, labels: &Labels) -> Labels {
        labels.iter().map(|(key, value)| (self.text(key), self.text(value))).collect()
    }

    fn selector(&mut self, mut selector: Selector) -> Selector {
        for Requirement { key, values, negated: _ } in &mut selector.0 {
            values.iter_mut().flatten().chain([key]).for_each(|text| *text = self.text(text));
        }
        selector
    }
}
