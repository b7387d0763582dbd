//! Turns a filter by name into addresses for the nodes, and keeps them current.

use std::{collections::BTreeSet, sync::Arc};

use podpath_model::{
    ApiChange, Filter, Kind, NodeState, Object, ObjectName, PodSelector, Record, ServiceEntry,
    spec::{Briefing, Focus, NamePattern},
};
use tokio::sync::watch;

use crate::api::Changes;

/// A filter this wide saves a node little, and each change would send the whole list to every node.
const MAX_ADDRESSES: usize = 2000;

/// The API's objects during a trace, and what the nodes are told of them.
pub struct Focusing {
    filter: Filter,
    /// Only its API cache is filled in.
    state: NodeState,
    changes: Changes,
    briefing: watch::Sender<Briefing>,
}

impl Focusing {
    pub fn new(filter: Filter, state: NodeState, changes: Changes) -> Self {
        let briefing = watch::Sender::new(Briefing { focus: focus(&filter, &state), ..Briefing::default() });
        Self { filter, state, changes, briefing }
    }

    pub fn briefing(&self) -> watch::Receiver<Briefing> {
        self.briefing.subscribe()
    }

    /// Returns what has changed in the API since the last call, and tells the nodes if it concerns them.
    pub(super) fn take_changes(&mut self) -> Option<Record> {
        let changes: Arc<[ApiChange]> = std::iter::from_fn(|| self.changes.try_recv().ok()).collect();
        let record = (!changes.is_empty()).then_some(Record::Api(changes))?;
        self.state.apply(&record);
        let focus = focus(&self.filter, &self.state);
        if self.briefing.borrow().focus != focus {
            self.briefing.send_modify(|briefing| briefing.focus = focus);
        }
        Some(record)
    }
}

/// `None` if the nodes must report every flow that their arguments admit.
fn focus(filter: &Filter, state: &NodeState) -> Option<Focus> {
    let cache = &state.api_cache;
    if !filter.selects_pods() && filter.services.is_empty() {
        return None;
    }
    let mut addresses: BTreeSet<_> = filter.addresses(state)?.iter().map(|range| range.addr()).collect();
    let of_pod = |selector: &PodSelector| match selector {
        PodSelector::Name(pattern) | PodSelector::HostNetwork(pattern, _) => Some(pattern.clone()),
        PodSelector::Addresses(_) => None,
    };
    let of_namespace = |namespace: &String| NamePattern::from_parts(Some(namespace.clone()), String::new());
    // As in `Filter::addresses`, the narrowest list that is given decides.
    let (pods, services): (Vec<_>, Vec<_>) = if !filter.pods.is_empty() {
        (filter.pods.iter().filter_map(of_pod).collect(), Vec::new())
    } else if !filter.services.is_empty() {
        (Vec::new(), filter.services.clone())
    } else {
        (filter.namespaces.iter().map(of_namespace).collect(), filter.namespaces.iter().map(of_namespace).collect())
    };
    let is_named = |name: &ObjectName| {
        services.iter().any(|pattern| pattern.matches_whole(name) || pattern.name().is_empty() && pattern.matches(name))
    };

    // A backend's node sees only the translated packets.
    for (name, object) in cache.all(Kind::EndpointSlice, None) {
        if let Object::EndpointSlice(slice) = object
            && is_named(&ObjectName::new(&*name.namespace, &*slice.service))
        {
            addresses.extend(slice.endpoints.iter().map(|endpoint| endpoint.address));
        }
    }
    let has_node_port =
        cache.services().any(|service| service.entry == ServiceEntry::NodePort && is_named(&service.name));
    // Masquerading and encryption give a pod's packets the address of its node.
    let holders = addresses.iter().filter_map(|&address| cache.pod(cache.holder(Kind::Pod, address)?));
    let nodes: BTreeSet<_> = holders.filter_map(|pod| pod.node.as_deref()).collect();
    let of_nodes = cache.all(Kind::Node, None).filter(|(name, _)| has_node_port || nodes.contains(&*name.name));
    addresses.extend(of_nodes.flat_map(|(_, node)| node.own_addresses()));
    (addresses.len() <= MAX_ADDRESSES).then_some(Focus { addresses, pods })
}
