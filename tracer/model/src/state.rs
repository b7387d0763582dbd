//! The node as the records so far describe it.

use std::{
    collections::{BTreeSet, VecDeque},
    net::IpAddr,
    num::NonZeroUsize,
    sync::Arc,
};

use foldhash::HashMap;
use lru::LruCache;

use super::{
    ApiCache, Change, Clock, Coverage, EnaAllowanceRise, Endpoint, Gaps, IfIndex, Kind, Link, Netns, NetnsId,
    NetnsSnapshot, ObjectName, PacketEvent, Pod, ProbeStep, Protocol, Record, Role, Selection, Service, ServiceEntry,
    StateChange, Time, Turnover, differences, is_egress_only,
};

const MAX_DEPARTED_LINKS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_CHANGES: usize = 1000;
const MAX_CLUSTER_IPS: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct NodeState {
    pub name: String,
    pub clock: Clock,
    pub node: Arc<Netns>,
    pub coverage: Coverage,
    pub pods: Arc<[Pod]>,
    /// The Services that kube-proxy's rules name.
    pub services: Arc<[Service]>,
    pub api_cache: ApiCache,
    /// What the kernel reports, and since when.
    pub selection: Option<(Time, Selection)>,
    pub gaps: Gaps,
    pub turnover: Turnover,
    pub now: Time,
    /// Every ClusterIP that the rules have named during the trace.
    pub cluster_ips: BTreeSet<IpAddr>,
    /// The recent changes to routes, rules, links and neighbours, oldest first.
    pub changes: VecDeque<StateChange>,
    /// The latest rise of each counter.
    pub allowance_rises: Vec<EnaAllowanceRise>,
    snapshots: HashMap<NetnsId, Arc<NetnsSnapshot>>,
    pod_namespaces: HashMap<NetnsId, Arc<Netns>>,
    departed_links: DepartedLinks,
    pod_index: PodIndex,
    /// The addresses of the pods' veths and subinterfaces. A second network's are in no result of the CNI.
    interface_addresses: HashMap<IpAddr, NetnsId>,
    service_index: HashMap<(Protocol, Option<IpAddr>, u16), usize>,
}

/// The links that were deleted most recently. Packets that are still being explained need their names.
#[derive(Clone, Debug)]
struct DepartedLinks(LruCache<(NetnsId, IfIndex), Link>);

impl Default for DepartedLinks {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_DEPARTED_LINKS))
    }
}

/// Positions in the list of pods.
#[derive(Clone, Debug, Default)]
struct PodIndex {
    by_netns: HashMap<NetnsId, usize>,
    by_device: HashMap<IfIndex, usize>,
    by_address: HashMap<IpAddr, usize>,
}

impl NodeState {
    pub fn apply(&mut self, record: &Record) {
        if let Record::Netns(new) = record
            && let Some(old) = self.netns(new.id).filter(|old| !old.links.is_empty())
        {
            let changes = differences(old, new).into_iter();
            self.changes.extend(changes.map(|change| StateChange {
                time: self.now,
                netns: new.id,
                change,
                made_by: None,
            }));
            self.changes.drain(..self.changes.len().saturating_sub(MAX_CHANGES));
        }
        match record {
            Record::Node { name, netns } => {
                self.name.clone_from(name);
                self.node = Arc::new(Netns { id: *netns, ..Netns::default() });
            }
            Record::Coverage(coverage) => self.coverage = coverage.clone(),
            Record::Netns(netns) if netns.id == self.node.id => {
                let old = std::mem::replace(&mut self.node, netns.clone());
                self.remember_links(&old);
            }
            Record::Netns(netns) => {
                self.pod_namespaces.insert(netns.id, netns.clone());
                self.interface_addresses.retain(|_, holder| *holder != netns.id);
                let is_on_veth = |address| {
                    let holder = netns.holder_of(address).and_then(|device| netns.link(device));
                    holder.is_some_and(|link| link.peer.is_some())
                };
                let is_indexed = |&address: &IpAddr| netns.subinterface_with(address).is_some() || is_on_veth(address);
                self.interface_addresses
                    .extend(netns.reachable_addresses().filter(is_indexed).map(|address| (address, netns.id)));
            }
            Record::NetnsGone(id) => {
                self.snapshots.remove(id);
                self.interface_addresses.retain(|_, holder| holder != id);
                if let Some(old) = self.pod_namespaces.remove(id) {
                    self.remember_links(&old);
                }
            }
            Record::ChangedBy { entry, process } => {
                let is_it = |made: &&mut StateChange| {
                    made.netns == self.node.id
                        && matches!(&made.change, Change::Routing { entry: changed, .. } if changed == entry)
                };
                if let Some(change) = self.changes.iter_mut().rfind(is_it) {
                    change.made_by = Some(process.clone());
                }
            }
            Record::EnaAllowanceRise(excess) => {
                self.allowance_rises.retain(|known| (known.device, &known.counter) != (excess.device, &excess.counter));
                self.allowance_rises.drain(..self.allowance_rises.len().saturating_sub(MAX_CHANGES));
                self.allowance_rises.push(excess.clone());
            }
            Record::Pods(pods) => {
                self.turnover.compare(&self.pods, pods, self.now);
                (self.pods, self.pod_index) = (pods.clone(), PodIndex::default());
                for (index, pod) in pods.iter().enumerate().rev() {
                    self.pod_index.by_netns.extend(pod.netns.map(|netns| (netns, index)));
                    self.pod_index.by_device.extend(pod.devices.iter().map(|&device| (device, index)));
                    self.pod_index.by_address.extend(pod.addresses.iter().map(|&address| (address, index)));
                }
                // A pod that has lost its address, or whose gVisor sandbox holds it, is still where its packets go.
                for (index, pod) in pods.iter().enumerate().filter(|(_, pod)| !pod.devices.is_empty()) {
                    for assigned in &pod.assigned {
                        self.pod_index.by_address.entry(assigned.address.addr()).or_insert(index);
                    }
                }
            }
            Record::Services(services) => {
                self.service_index =
                    services.iter().enumerate().map(|(index, service)| (service.key(), index)).collect();
                self.services = services.clone();
                if self.cluster_ips.len() > MAX_CLUSTER_IPS {
                    self.cluster_ips.clear();
                }
                let cluster_ips = services.iter().filter(|service| matches!(service.entry, ServiceEntry::ClusterIp(_)));
                self.cluster_ips.extend(cluster_ips.filter_map(|service| service.entry.address()));
            }
            Record::Api(changes) => {
                for change in changes.iter() {
                    self.turnover.follow(change, &self.api_cache, self.now);
                    self.api_cache.apply(change, self.now);
                }
                if let Some(own) =
                    self.node.reachable_addresses().find_map(|address| self.api_cache.holder(Kind::Node, address))
                {
                    self.name = own.name.to_string();
                }
            }
            Record::Snapshot(snapshot) => {
                self.snapshots.insert(snapshot.netns, snapshot.clone());
            }
            Record::Lost(lost) => self.gaps.add(lost),
            Record::Summed(sum) => self.gaps.last_summed = self.gaps.last_summed.max(Some(sum.time)),
            Record::Selection(selection) => self.select(selection.clone()),
            // `why` adds each of its ports to the kernel's filter before it sends.
            Record::Probe(ProbeStep::Attempt(start)) => {
                self.selection.iter_mut().for_each(|(_, selection)| selection.ports.push(start.local_port));
            }
            Record::Tick(time) => self.now = *time,
            Record::Packet(_)
            | Record::HookVerdict(_)
            | Record::RuleActed { .. }
            | Record::Route(_)
            | Record::FlowCounters(_)
            | Record::DropCounter(_)
            | Record::QueueWait(_)
            | Record::Probe(_) => {}
        }
    }

    /// Records that add up to this state, less its history.
    pub fn records(&self) -> Vec<Record> {
        let mut records = vec![Record::Node { name: self.name.clone(), netns: self.node.id }];
        records.extend([&self.node].into_iter().chain(self.pod_namespaces.values()).cloned().map(Record::Netns));
        records.extend([
            Record::Pods(self.pods.clone()),
            Record::Services(self.services.clone()),
            Record::Coverage(self.coverage.clone()),
        ]);
        records.push(Record::Api(self.api_cache.changes()));
        records.extend(self.selection.clone().map(|(_, selection)| Record::Selection(selection)));
        records.extend(self.snapshots.values().cloned().map(Record::Snapshot));
        records.extend(self.gaps.total().map(Record::Lost));
        records.push(Record::Tick(self.now));
        records
    }

    fn remember_links(&mut self, old: &Netns) {
        for link in &old.links {
            if self.netns(old.id).and_then(|netns| netns.link(link.index)).is_none() {
                self.departed_links.0.put((old.id, link.index), link.clone());
            }
        }
    }

    /// Whether the records are those of `why`, which sees every packet of its connections.
    pub fn follows_all(&self) -> bool {
        self.selection.as_ref().is_some_and(|(_, selection)| selection.follow_all)
    }

    pub fn netns(&self, id: NetnsId) -> Option<&Netns> {
        if id == self.node.id { Some(&self.node) } else { self.pod_namespaces.get(&id).map(Arc::as_ref) }
    }

    pub fn pod_namespaces(&self) -> impl Iterator<Item = NetnsId> {
        self.pod_namespaces.keys().copied()
    }

    pub fn link(&self, netns: NetnsId, index: IfIndex) -> Option<&Link> {
        self.netns(netns).and_then(|netns| netns.link(index)).or_else(|| self.departed_links.0.peek(&(netns, index)))
    }

    pub fn snapshot(&self, netns: NetnsId) -> Option<&NetnsSnapshot> {
        self.snapshots.get(&netns).map(Arc::as_ref)
    }

    /// The other end of a veth between the node and a pod.
    pub fn far_end(&self, netns: NetnsId, index: IfIndex) -> Option<&Link> {
        let other = if netns == self.node.id { self.pod_behind(index)?.netns? } else { self.node.id };
        self.link(other, self.link(netns, index)?.peer?.index)
    }

    pub fn device_name(&self, netns: NetnsId, index: IfIndex) -> String {
        self.link(netns, index).map_or_else(|| format!("if{}", index.0), |link| link.name.clone())
    }

    /// Whether the node or one of its pods has this address.
    pub fn hosts(&self, address: IpAddr) -> bool {
        self.node.holder_of(address).is_some() || self.pod_at(address).is_some()
    }

    /// Whether the event is at a device that leads out of sight.
    pub fn is_at_uplink(&self, event: &PacketEvent) -> bool {
        event.netns == Some(self.node.id)
            && event.device.and_then(|device| self.role(self.node.id, device)) == Some(Role::Uplink)
    }

    pub fn pod_in(&self, netns: NetnsId) -> Option<&Pod> {
        self.pods.get(*self.pod_index.by_netns.get(&netns)?)
    }

    pub fn pod_behind(&self, device: IfIndex) -> Option<&Pod> {
        self.pods.get(*self.pod_index.by_device.get(&device)?)
    }

    /// The pod that has this address, or else the one that was assigned it.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        match self.pod_index.by_address.get(&address) {
            Some(&index) => self.pods.get(index),
            None => {
                let pod = self.pod_in(*self.interface_addresses.get(&address)?)?;
                self.second_interface(pod, address).map(|_| pod)
            }
        }
    }

    /// The pod's interface that has this address, if it is a subinterface, or a veth to the node that is not on the pod
    /// network.
    pub fn second_interface(&self, pod: &Pod, address: IpAddr) -> Option<&Link> {
        let netns = self.netns(pod.netns?)?;
        if let Some(subinterface) = netns.subinterface_with(address) {
            return Some(subinterface);
        }
        let link = netns.link(netns.holder_of(address)?).filter(|_| !is_egress_only(address))?;
        let leads_to_node = |&device: &IfIndex| {
            link.peer.is_some_and(|peer| peer.index == device)
                && self.node.link(device).and_then(|veth| veth.peer).is_some_and(|peer| peer.index == link.index)
        };
        let is_on_pod_network = pod.addresses.iter().any(|&own| netns.holder_of(own) == Some(link.index));
        (pod.devices.iter().any(leads_to_node) && !is_on_pod_network).then_some(link)
    }

    /// The pod's namespace and its macvlan, ipvlan or VLAN device that has this address.
    pub fn subinterface_with(&self, address: IpAddr) -> Option<(NetnsId, &Link)> {
        let netns = self.netns(*self.interface_addresses.get(&address)?)?;
        Some((netns.id, netns.subinterface_with(address)?))
    }

    /// The name of the pod that has this address, here or on another node.
    pub fn pod_name(&self, address: IpAddr) -> Option<&ObjectName> {
        let mut pod = self.pod_at(address);
        if is_egress_only(address) {
            pod = self.pods.iter().find(|pod| self.egress_addresses(pod).any(|own| own == address));
        }
        pod.and_then(|pod| pod.name.as_ref()).or_else(|| self.api_cache.holder(Kind::Pod, address))
    }

    /// The pod's addresses for which [`is_egress_only`] holds.
    pub fn egress_addresses(&self, pod: &Pod) -> impl Iterator<Item = IpAddr> {
        let netns = pod.netns.and_then(|id| self.netns(id));
        netns.into_iter().flat_map(Netns::reachable_addresses).filter(|&address| is_egress_only(address))
    }

    /// The addresses of the pods whose names match, here or by the API. One can come twice.
    pub fn addresses_of_pods(&self, matches: impl Fn(&ObjectName) -> bool) -> Vec<IpAddr> {
        let named = self.all_pods().filter(|(name, _)| matches(name));
        let mut addresses: Vec<_> = named.flat_map(|(_, addresses)| addresses).copied().collect();
        for pod in self.pods.iter().filter(|pod| !pod.devices.is_empty() && pod.name.as_ref().is_some_and(&matches)) {
            addresses.extend(pod.assigned.iter().map(|assigned| assigned.address.addr()));
            addresses.extend(self.egress_addresses(pod));
        }
        for &address in self.interface_addresses.keys() {
            if self.pod_at(address).and_then(|pod| pod.name.as_ref()).is_some_and(&matches) {
                addresses.push(address);
            }
        }
        addresses
    }

    /// By the rules and by the API. One can come twice.
    pub fn all_services(&self) -> impl Iterator<Item = &Service> {
        self.services.iter().chain(self.api_cache.services())
    }

    /// The same for pods, each with its addresses.
    pub fn all_pods(&self) -> impl Iterator<Item = (&ObjectName, &[IpAddr])> {
        let local = self.pods.iter().filter_map(|pod| Some((pod.name.as_ref()?, &pod.addresses[..])));
        local.chain(self.api_cache.pods(None).map(|(name, pod)| (name, &pod.addresses[..])))
    }

    /// Whether kube-proxy has given the node this Service address, for IPVS to translate.
    pub fn is_ipvs_address(&self, address: IpAddr) -> bool {
        self.node
            .holder_of(address)
            .and_then(|device| self.node.link(device))
            .is_some_and(|link| link.name == "kube-ipvs0")
    }

    pub fn service_at(&self, protocol: Protocol, endpoint: Endpoint) -> Option<&Service> {
        let by_rules =
            |address| self.service_index.get(&(protocol, address, endpoint.port)).map(|&at| &self.services[at]);
        let find = |address| by_rules(address).or_else(|| self.api_cache.entry(protocol, address, endpoint.port));
        find(Some(endpoint.address)).or_else(|| {
            find(None).filter(|service| service.entry == ServiceEntry::NodePort && self.node.owns(endpoint.address))
        })
    }

    /// The first few backends that the API lists for the Service here. They stand for all, where none has been picked.
    pub fn sample_backends(&self, protocol: Protocol, endpoint: Endpoint) -> Vec<Endpoint> {
        const SAMPLE: usize = 8;
        let Some(service) = self.service_at(protocol, endpoint) else { return Vec::new() };
        let backends = self.api_cache.backends(service, endpoint.address.is_ipv4());
        backends.into_iter().map(|(backend, _)| backend).take(SAMPLE).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::veth;

    #[test]
    fn only_the_oldest_deleted_links_are_forgotten() {
        let mut state = NodeState::default();
        let last = MAX_DEPARTED_LINKS.get() as u32 + 10;
        for index in 1..=last {
            state.apply(&Record::Netns(Arc::new(Netns { links: vec![veth(index, "eni", 0)], ..Netns::default() })));
        }
        let known: Vec<_> = (1..last).filter(|&index| state.link(state.node.id, IfIndex(index)).is_some()).collect();
        assert_eq!(known, Vec::from_iter(10..last));
    }
}
