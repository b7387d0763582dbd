//! The API objects that a recording holds, and the changes that keep its reader's copy of them current.
//!
//! Traffic involves pods, nodes and Services. A pod brings the NetworkPolicies that select it. A Service brings its
//! EndpointSlices and the pods that its selector matches. A policy brings what it takes to evaluate it for that traffic:
//! the labels that its rules ask of the involved pods and of their namespaces, and those pods' ports.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use podpath_model::{
    ApiCache, ApiChange, ApiPod, ApiSlice, Kind, Labels, NodeState, Object, ObjectName, PolicyPeer, Selector, Time,
};

use super::KEEP_IDLE;

#[derive(Default)]
pub struct ApiObjects {
    /// When each pod, node and Service last had traffic. The API need not know it.
    involved: BTreeMap<(Kind, ObjectName), Time>,
    /// What a reader of the recording knows.
    written: ApiCache,
    changes: Vec<ApiChange>,
    /// The Services whose EndpointSlices are among `changes`.
    with_new_slices: BTreeSet<ObjectName>,
    /// A policy is among `changes`, and may ask more of the pods and namespaces than has been written.
    has_new_policy: bool,
}

impl ApiObjects {
    pub fn is_involved(&self, kind: Kind, name: &ObjectName) -> bool {
        self.involved.contains_key(&(kind, name.clone()))
    }

    pub fn involve(&mut self, kind: Kind, name: &ObjectName, state: &NodeState) {
        if self.involved.insert((kind, name.clone()), state.now).is_none() {
            self.refresh_with_related(kind, name, &state.api_cache);
        }
    }

    /// `all` has had the change applied already.
    pub fn follow(&mut self, change: &ApiChange, all: &ApiCache) {
        match change {
            ApiChange::Put(name, object) => {
                for holder in &self.former_holders(object) {
                    self.refresh(Kind::Pod, holder, all);
                }
                self.refresh_with_related(object.kind(), name, all);
                if let Object::EndpointSlice(slice) = &**object {
                    self.note_new_endpoints(service_of(name, slice));
                }
            }
            ApiChange::Gone(kind, name) => self.refresh(*kind, name, all),
            ApiChange::EndpointsChanged(service, _) => self.note_new_endpoints(service.clone()),
            ApiChange::Asked | ApiChange::Listed(..) | ApiChange::Settled => self.changes.push(change.clone()),
        }
    }

    /// Withdraws the objects that have had no traffic for a long time, and those that came with them.
    pub fn expire(&mut self, state: &NodeState) {
        self.involved.retain(|_, last_traffic| state.now.since(*last_traffic) < KEEP_IDLE);
        // Pods and namespaces come last, since their labels depend on the selectors that are left.
        for kind in [Kind::Node, Kind::Service, Kind::EndpointSlice, Kind::NetworkPolicy, Kind::Pod, Kind::Namespace] {
            let names: Vec<_> = self.written.all(kind, None).map(|(name, _)| name.clone()).collect();
            for name in &names {
                self.refresh(kind, name, &state.api_cache);
            }
        }
    }

    /// What has to be written since the last call.
    pub fn take_changes(&mut self, all: &ApiCache) -> Option<Arc<[ApiChange]>> {
        if std::mem::take(&mut self.has_new_policy) {
            let pods: Vec<_> = self.involved_pods("").cloned().collect();
            for pod in &pods {
                self.refresh(Kind::Pod, pod, all);
                self.refresh(Kind::Namespace, &namespace_of(pod), all);
            }
        }
        // A reader would take the moment when a slice enters the file for the moment when it changed.
        while let Some(service) = self.with_new_slices.pop_first() {
            let time = all.endpoints_changed(&service);
            self.changes.push(ApiChange::EndpointsChanged(service, time));
        }
        if self.changes.is_empty() { None } else { Some(std::mem::take(&mut self.changes).into()) }
    }

    /// In order, from the first of this namespace on.
    fn involved_pods(&self, namespace: &str) -> impl Iterator<Item = &ObjectName> {
        let from_there = self.involved.range((Kind::Pod, ObjectName::new(namespace, ""))..);
        from_there.take_while(|((kind, _), _)| *kind == Kind::Pod).map(|((_, name), _)| name)
    }

    fn note_new_endpoints(&mut self, service: ObjectName) {
        if self.is_involved(Kind::Service, &service) {
            self.with_new_slices.insert(service);
        }
    }

    fn refresh_with_related(&mut self, kind: Kind, name: &ObjectName, all: &ApiCache) {
        self.refresh(kind, name, all);
        if !self.is_involved(kind, name) {
            return;
        }
        let namespace = Some(&*name.namespace);
        if kind == Kind::Service {
            for (slice_name, object) in all.all(Kind::EndpointSlice, namespace) {
                if matches!(object, Object::EndpointSlice(slice) if *slice.service == *name.name) {
                    self.refresh(Kind::EndpointSlice, slice_name, all);
                }
            }
            // Its last slice may have gone a moment ago.
            if all.endpoints_changed(name).is_some() {
                self.with_new_slices.insert(name.clone());
            }
        }
        match all.get(kind, name) {
            Some(Object::Pod(pod)) => {
                self.refresh(Kind::Namespace, &namespace_of(name), all);
                for (policy_name, policy) in all.all(Kind::NetworkPolicy, namespace) {
                    if selects(policy, pod) && self.written.get(Kind::NetworkPolicy, policy_name).is_none() {
                        self.refresh(Kind::NetworkPolicy, policy_name, all);
                    }
                }
            }
            Some(service @ Object::Service(_)) => {
                for (pod_name, _) in all.pods(namespace).filter(|(_, pod)| selects(service, pod)) {
                    self.refresh(Kind::Pod, pod_name, all);
                }
            }
            _ => {}
        }
    }

    /// The written pods that have this object's addresses. A pod that is being deleted still lists the address that
    /// another has got.
    fn former_holders(&self, object: &Object) -> Vec<ObjectName> {
        let addresses = object.own_addresses().iter();
        addresses.filter_map(|&address| self.written.holder(Kind::Pod, address).cloned()).collect()
    }

    /// Writes, rewrites or withdraws one object, if the reader's copy is not what it should be.
    fn refresh(&mut self, kind: Kind, name: &ObjectName, all: &ApiCache) {
        let wanted =
            all.get(kind, name).filter(|object| self.is_wanted(name, object, all)).map(|object| match object {
                Object::Pod(pod) => Object::Pod(self.pruned_pod(name, pod, all)),
                Object::Namespace(labels) => Object::Namespace(asked_for(labels, &self.namespace_selectors())),
                _ => object.clone(),
            });
        let written = self.written.get(kind, name);
        if wanted.as_ref() == written {
            return;
        }
        if let Some(Object::EndpointSlice(slice)) = wanted.as_ref().or(written) {
            self.note_new_endpoints(service_of(name, slice));
        }
        self.has_new_policy |= matches!(wanted, Some(Object::NetworkPolicy(_)));
        let selector = wanted.as_ref().and_then(selector_of).cloned();
        let former_holders = wanted.as_ref().map(|object| self.former_holders(object)).unwrap_or_default();
        let change = match wanted {
            Some(object) => ApiChange::Put(name.clone(), object.into()),
            None => ApiChange::Gone(kind, name.clone()),
        };
        self.written.apply(&change, Time::default());
        self.changes.push(change);
        for holder in former_holders.iter().filter(|holder| *holder != name) {
            self.refresh(Kind::Pod, holder, all);
        }
        if let Some(selector) = selector {
            self.add_labels_for(&selector, &name.namespace, all);
        }
    }

    fn is_wanted(&self, name: &ObjectName, object: &Object, all: &ApiCache) -> bool {
        let namespace = Some(&*name.namespace);
        match object {
            Object::Node(_) | Object::Service(_) => self.is_involved(object.kind(), name),
            Object::EndpointSlice(slice) => self.is_involved(Kind::Service, &service_of(name, slice)),
            Object::Pod(pod) => {
                self.is_involved(Kind::Pod, name)
                    || self.written.all(Kind::Service, namespace).any(|(_, service)| selects(service, pod))
            }
            Object::NetworkPolicy(_) => {
                all.pods(namespace).any(|(pod_name, pod)| selects(object, pod) && self.is_involved(Kind::Pod, pod_name))
            }
            Object::Namespace(_) => {
                let has_traffic = self.involved_pods(&name.name).next().is_some_and(|pod| pod.namespace == name.name);
                has_traffic && !self.namespace_selectors().is_empty()
            }
        }
    }

    fn peers(&self) -> impl Iterator<Item = &PolicyPeer> {
        self.written.policies(None).flat_map(|(_, policy)| policy.peers())
    }

    fn namespace_selectors(&self) -> Vec<&Selector> {
        let selectors = self.peers().filter_map(|peer| match peer {
            PolicyPeer::Pods { namespaces, .. } => namespaces.as_ref(),
            PolicyPeer::IpBlock { .. } => None,
        });
        selectors.collect()
    }

    /// With only the labels that a written selector asks for, and the addresses that are still its own.
    fn pruned_pod(&self, name: &ObjectName, pod: &ApiPod, all: &ApiCache) -> ApiPod {
        let namespace = Some(&*name.namespace);
        let owners = self.written.all(Kind::Service, namespace).chain(self.written.all(Kind::NetworkPolicy, namespace));
        let mut selectors: Vec<_> = owners.filter_map(|(_, owner)| selector_of(owner)).collect();
        let mut pruned = pod.clone();
        if self.is_involved(Kind::Pod, name) && self.written.policies(None).next().is_some() {
            // Those for other namespaces count too, since a rule that misses only in the namespace is a near miss.
            selectors.extend(self.peers().filter_map(|peer| match peer {
                PolicyPeer::Pods { pods, .. } => Some(pods),
                PolicyPeer::IpBlock { .. } => None,
            }));
        } else {
            pruned.identity.clear();
            pruned.ports.clear();
        }
        pruned.labels = asked_for(&pod.labels, &selectors);
        if !pod.is_on_host_network {
            pruned.addresses.retain(|&address| all.holder(Kind::Pod, address) == Some(name));
        }
        pruned
    }

    /// Rewrites the pods that were written without a label that this selector asks for.
    fn add_labels_for(&mut self, selector: &Selector, namespace: &str, all: &ApiCache) {
        let lacks_label = |(name, written): &(&ObjectName, &ApiPod)| {
            let mut labels = all.pod(name).into_iter().flat_map(|pod| &pod.labels);
            labels.any(|(key, value)| asks_for(selector, key, value) && !written.labels.contains_key(key))
        };
        let names: Vec<_> =
            self.written.pods(Some(namespace)).filter(lacks_label).map(|(name, _)| name.clone()).collect();
        for name in &names {
            self.refresh(Kind::Pod, name, all);
        }
    }
}

pub fn service_of(slice_name: &ObjectName, slice: &ApiSlice) -> ObjectName {
    ObjectName::new(slice_name.namespace.clone(), &*slice.service)
}

fn namespace_of(pod: &ObjectName) -> ObjectName {
    ObjectName::new("", pod.namespace.clone())
}

fn selector_of(object: &Object) -> Option<&Selector> {
    match object {
        Object::Service(service) => service.selector.as_ref(),
        Object::NetworkPolicy(policy) => Some(&policy.pods),
        Object::Node(_) | Object::Pod(_) | Object::EndpointSlice(_) | Object::Namespace(_) => None,
    }
}

fn selects(object: &Object, pod: &ApiPod) -> bool {
    selector_of(object).is_some_and(|selector| selector.matches(&pod.labels))
}

fn asked_for(labels: &Labels, selectors: &[&Selector]) -> Labels {
    let mut kept = labels.clone();
    kept.retain(|key, value| selectors.iter().any(|selector| asks_for(selector, key, value)));
    kept
}

/// A selector treats any other label as it treats a label that is absent.
fn asks_for(selector: &Selector, key: &String, value: &String) -> bool {
    let mut on_key = selector.0.iter().filter(|requirement| requirement.key == *key);
    on_key.any(|requirement| requirement.values.as_ref().is_none_or(|values| values.contains(value)))
}
