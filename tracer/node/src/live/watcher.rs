//! Reads the node, its pods and its Services, and turns what has changed into records.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use podpath_model::{Netns, NetnsId, NodeState, Record, TimeBudget};

use super::{
    nic_stats::NicStats,
    snapshots::{PodLocators, SnapshotReader},
};
use crate::{
    capture,
    kernel::{self, Change, Changes, Firewall, Host, Locator, NetnsHandle, PortOwners, Revision, Routing},
    kube,
    kube::{Candidate, ResultsVersion, Sandbox},
};

/// How long to look for a new pod's namespace. It may become visible only when the pod's first process starts.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(10);
const SEARCH_INTERVAL: Duration = Duration::from_millis(200);
/// WireGuard sends no notice when its peers change, so they are read this often.
const PEERS_INTERVAL: Duration = Duration::from_secs(1);
/// In a storm of changes, the process that made each is looked up for only this many.
const MAX_CHANGED_BY: usize = 100;
/// Reading the Services again takes at most a hundredth of the time. It matters only with thousands of them.
const SERVICES_BUDGET: TimeBudget = TimeBudget::new(100, Duration::from_millis(100));
const TIME_PER_SERVICE: Duration = Duration::from_micros(5);

/// A namespace other than the node's: a pod, or whatever lies behind an uplink.
struct OtherNetns {
    locator: Locator,
    nsid: Option<i32>,
    /// The last state that was read, which stays until a later read succeeds.
    netns: Option<Arc<Netns>>,
    is_stale: bool,
}

pub struct NodeWatcher {
    pub host: Arc<Host>,
    pod_locators: PodLocators,
    routing: Routing,
    changes: Changes,
    port_owners: PortOwners,
    /// The processes that made the changes which the next refresh will find.
    changed_by: Vec<Record>,
    nic_stats: NicStats,
    state: NodeState,
    records: Vec<Record>,
    node_is_stale: bool,
    peers_read: Instant,
    results: ResultsVersion,
    /// Each with its namespace, if that could be opened.
    sandboxes: Vec<(Sandbox, Option<NetnsId>)>,
    /// Namespaces that the user named, which count as pods whatever the node's files say.
    adopted: Vec<(Sandbox, Locator)>,
    known: BTreeMap<NetnsId, OtherNetns>,
    /// Pods without a CNI result, as their cgroups and log folders name them.
    by_cgroup: Vec<(Sandbox, NetnsId)>,
    /// The namespaces of the pods that have no name yet, and of containers that may be pods.
    unnamed: Vec<NetnsId>,
    /// When there was last a reason to look for namespaces: a change of links or CNI results, or a lost namespace.
    search_started: Instant,
    /// When namespaces were last looked for. `None` asks for a search at the next refresh.
    last_search: Option<Instant>,
    /// The revision of the rules that the Services were read from.
    services_revision: Option<Revision>,
    services_budget: TimeBudget,
}

impl NodeWatcher {
    /// Reads the node, which is the calling thread's namespace.
    pub fn start(host: Host, name: String) -> io::Result<Self> {
        let netns = Locator::own().open(&host)?.id;
        let mut watcher = Self {
            host: Arc::new(host),
            pod_locators: PodLocators::default(),
            routing: Routing::open()?,
            // Listening starts before the first read, so that no change is missed.
            changes: Changes::listen()?,
            port_owners: PortOwners::default(),
            changed_by: Vec::new(),
            nic_stats: NicStats::default(),
            state: NodeState::default(),
            records: Vec::new(),
            node_is_stale: true,
            peers_read: Instant::now(),
            results: ResultsVersion::default(),
            sandboxes: Vec::new(),
            adopted: Vec::new(),
            known: BTreeMap::new(),
            by_cgroup: Vec::new(),
            unnamed: Vec::new(),
            search_started: Instant::now(),
            last_search: None,
            services_revision: None,
            services_budget: SERVICES_BUDGET,
        };
        watcher.publish(Record::Node { name, netns });
        watcher.refresh()?;
        Ok(watcher)
    }

    pub fn state(&self) -> &NodeState {
        &self.state
    }

    pub fn take_records(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.records)
    }

    pub fn sandboxes(&self) -> impl Iterator<Item = &(Sandbox, Option<NetnsId>)> {
        self.sandboxes.iter()
    }

    pub fn open(&self, id: NetnsId) -> Option<NetnsHandle> {
        self.known.get(&id)?.locator.reopen(&self.host, id).ok()
    }

    pub fn snapshot_reader(&self) -> SnapshotReader {
        SnapshotReader::new(self.host.clone(), self.pod_locators.clone(), self.state.node.id)
    }

    /// The state, with a snapshot of the node and of each pod.
    pub fn state_with_snapshots(&self) -> NodeState {
        let (mut state, mut reader) = (self.state.clone(), self.snapshot_reader());
        for netns in [self.state.node.id].into_iter().chain(self.state.pod_namespaces()) {
            state.apply(&Record::Snapshot(reader.read(netns).into()));
        }
        state
    }

    /// Treats a namespace as a pod from now on.
    pub fn adopt(&mut self, sandbox: Sandbox, locator: Locator) -> io::Result<()> {
        self.adopted.push((sandbox, locator));
        self.last_search = None;
        self.refresh()
    }

    /// Waits for the kernel to announce changes, and notes what they make stale.
    pub fn await_changes(&mut self, timeout: Duration) {
        // A namespace can have an nsid for itself, and its own notifications then carry that.
        let own_nsid = LazyCell::new(|| self.routing.nsid_of(&Locator::own().open(&self.host).ok()?).ok()?);
        for change in self.changes.wait(timeout) {
            let (Change::Neighbour { nsid, .. } | Change::Other { nsid, .. }) = change else {
                self.node_is_stale = true;
                self.known.values_mut().for_each(|known| known.is_stale = true);
                continue;
            };
            let known = self.known.iter_mut().find(|(_, known)| nsid.is_some() && known.nsid == nsid);
            let id = match &known {
                Some((id, _)) => **id,
                None if nsid.is_none() || nsid == *own_nsid => self.state.node.id,
                None => continue,
            };
            if let Change::Neighbour { device, address, entry, .. } = change {
                let is_same = |netns: &Netns| {
                    netns.neighbours.iter().find(|held| (held.device, held.address) == (device, address))
                        == entry.as_ref()
                };
                if self.state.netns(id).is_none_or(is_same) {
                    continue;
                }
            }
            match known {
                Some((_, known)) => known.is_stale = true,
                None => self.node_is_stale = true,
            }
            if let Change::Other { edit: Some((entry, port)), .. } = change
                && id == self.state.node.id
                && self.changed_by.len() < MAX_CHANGED_BY
                && let Some(process) = self.port_owners.describe(&self.host, port)
            {
                self.changed_by.push(Record::ChangedBy { entry, process });
            }
        }
    }

    /// Reads what is stale. Whatever cannot be read keeps its last value, and is tried again at the next call.
    pub fn refresh(&mut self) -> io::Result<()> {
        let mut changed = false;
        if self.peers_read.elapsed() >= PEERS_INTERVAL {
            self.peers_read = Instant::now();
            self.node_is_stale |= kernel::wireguard_peers(&self.state.node.links) != self.state.node.wireguard_peers;
        }
        if self.node_is_stale {
            let node = self.routing.read_node(self.state.node.id)?;
            self.node_is_stale = false;
            if node.links != self.state.node.links {
                self.restart_search();
            }
            changed = node != *self.state.node;
            if changed {
                self.publish(Record::Netns(Arc::new(node)));
            }
        }
        let rises = self.nic_stats.rises(&self.state.node).into_iter().map(Record::EnaAllowanceRise);
        std::mem::take(&mut self.changed_by).into_iter().chain(rises).for_each(|record| self.publish(record));
        let results = ResultsVersion::read(&self.host);
        if results != self.results {
            self.sandboxes = kube::sandboxes(&self.host, &results).into_iter().map(|sandbox| (sandbox, None)).collect();
            self.results = results;
            self.restart_search();
        }
        let is_due = |last: Instant| {
            last.elapsed() > SEARCH_INTERVAL
                && self.search_started.elapsed() < SEARCH_TIMEOUT
                && !(self.unfound().is_empty() && self.unnamed.is_empty())
        };
        if self.last_search.is_none_or(is_due) {
            self.find_namespaces();
            changed = true;
        }
        if self.read_namespaces() || changed {
            self.publish_pods();
            self.name_by_cgroups();
        }
        // The Services only add names, so podpath goes on without them. A snapshot of the node shows the same error.
        if let Err(error) = self.refresh_services() {
            log::debug!("cannot update the Services: {error}");
        }
        Ok(())
    }

    fn restart_search(&mut self) {
        self.search_started = Instant::now();
        self.last_search = None;
    }

    /// The nsids of the namespaces behind the node's veths.
    fn behind_veths(&self) -> BTreeSet<i32> {
        self.state.node.links.iter().filter_map(|link| link.peer?.nsid).collect()
    }

    /// The nsids of the namespaces behind veths that have not been found yet.
    fn unfound(&self) -> BTreeSet<i32> {
        &self.behind_veths() - &self.known.values().filter_map(|known| known.nsid).collect()
    }

    fn find_namespaces(&mut self) {
        let mut before = std::mem::take(&mut self.known);
        let mut sandboxes = std::mem::take(&mut self.sandboxes);
        for (sandbox, netns) in &mut sandboxes {
            let mut locators = sandbox.netns.iter().flat_map(|path| Locator::named(path));
            *netns = locators.find_map(|locator| self.add_namespace(locator));
        }
        self.sandboxes = sandboxes;
        for (_, locator) in self.adopted.clone() {
            self.add_namespace(locator);
        }
        let mut unfound = self.unfound();
        let earlier: Vec<_> = before.values().map(|known| known.locator.clone()).collect();
        // Listing every namespace is slow, so it happens only if the earlier locators leave one unfound.
        let all = std::iter::once(()).flat_map(|()| Locator::all(&self.host).collect::<Vec<_>>());
        let mut found = Vec::new();
        let mut candidates = earlier.into_iter().chain(all);
        while !unfound.is_empty()
            && let Some(locator) = candidates.next()
        {
            found.extend(
                self.open_other(locator).filter(|(_, known)| known.nsid.is_some_and(|nsid| unfound.remove(&nsid))),
            );
        }
        drop(candidates);
        self.known.extend(found);
        for (id, known) in &mut self.known {
            if let Some(old) = before.remove(id).filter(|old| old.nsid == known.nsid && old.locator == known.locator) {
                *known = old;
            }
        }
        self.last_search = Some(Instant::now());
    }

    fn open_other(&self, locator: Locator) -> Option<(NetnsId, OtherNetns)> {
        let handle = locator.open(&self.host).ok()?;
        let nsid = self.routing.nsid_of(&handle).inspect_err(|error| log::debug!("{locator:?}: {error}")).ok()?;
        Some((handle.id, OtherNetns { locator, nsid, netns: None, is_stale: true }))
    }

    /// Adds the namespace to those known, unless it is the node's.
    fn add_namespace(&mut self, locator: Locator) -> Option<NetnsId> {
        let (id, known) = self.open_other(locator)?;
        if id != self.state.node.id {
            self.known.insert(id, known);
        }
        Some(id)
    }

    /// Reads the namespaces that are stale, and forgets those that are gone. Returns whether it did either.
    fn read_namespaces(&mut self) -> bool {
        let mut changed = false;
        self.known.retain(|&id, known| {
            if !known.is_stale {
                return true;
            }
            let handle = known.locator.reopen(&self.host, id);
            let is_open = handle.is_ok();
            match handle.and_then(|handle| handle.enter(Routing::open)?.read(id)) {
                Ok(netns) => {
                    known.netns = Some(Arc::new(netns));
                    known.is_stale = false;
                    changed = true;
                    true
                }
                Err(error) if is_open && known.netns.is_some() => {
                    log::debug!("namespace {} keeps its last state: {error}", id.0);
                    true
                }
                Err(error) => {
                    // If its veth is still there, the namespace is looked for again.
                    log::debug!("lost namespace {}: {error}", id.0);
                    self.search_started = Instant::now();
                    changed = true;
                    false
                }
            }
        });
        changed
    }

    fn name_by_cgroups(&mut self) {
        let mut unnamed: Vec<_> =
            self.state.pods.iter().filter(|pod| pod.name.is_none()).filter_map(|pod| pod.netns).collect();
        // Without a CNI, the kubelet's pods are on docker0 too, and only their cgroups tell them from plain containers.
        let node = &self.state.node;
        let ports = node.links.iter().filter(|link| kube::is_on_container_bridge(node, link));
        let containers: BTreeSet<_> = ports.filter_map(|link| link.peer?.nsid).collect();
        for (&id, known) in &self.known {
            if known.nsid.is_some_and(|nsid| containers.contains(&nsid)) && self.state.pod_in(id).is_none() {
                unnamed.push(id);
            }
        }
        // A sandbox's first process may start a little after its network is set up.
        if !unnamed.is_empty() && (unnamed != self.unnamed || self.search_started.elapsed() < SEARCH_TIMEOUT) {
            self.by_cgroup.extend(kube::pods_by_namespace(&self.host, &unnamed));
            self.publish_pods();
        }
        self.unnamed = unnamed;
    }

    fn publish_pods(&mut self) {
        self.by_cgroup.retain(|(_, netns)| self.known.contains_key(netns));
        let namespaces: Vec<_> = self
            .known
            .iter()
            .filter_map(|(&id, known)| {
                let was_pod = self.state.pod_in(id).is_some();
                Some(Candidate { netns: known.netns.as_ref()?, nsid: known.nsid, was_pod })
            })
            .collect();
        let adopted = self
            .adopted
            .iter()
            .map(|(sandbox, locator)| (sandbox.clone(), locator.open(&self.host).ok().map(|handle| handle.id)));
        let by_cgroup = self.by_cgroup.iter().map(|(sandbox, netns)| (sandbox.clone(), Some(*netns)));
        let sandboxes: Vec<_> = self.sandboxes.iter().cloned().chain(by_cgroup).chain(adopted).collect();
        let pods = kube::identify(&self.state.node, &namespaces, &sandboxes);

        let current: BTreeMap<_, _> =
            pods.iter().filter_map(|pod| Some((pod.netns?, self.known[&pod.netns?].netns.clone()?))).collect();
        *self.pod_locators.lock().expect("no holder panics") =
            current.keys().map(|id| (*id, self.known[id].locator.clone())).collect();
        for gone in self.state.pod_namespaces().filter(|id| !current.contains_key(id)).collect::<Vec<_>>() {
            self.publish(Record::NetnsGone(gone));
        }
        for (id, netns) in current {
            if self.state.netns(id) != Some(&netns) {
                self.publish(Record::Netns(netns));
            }
        }
        if *self.state.pods != pods {
            self.publish(Record::Pods(pods.into()));
        }
    }

    fn refresh_services(&mut self) -> io::Result<()> {
        let now = capture::now();
        if !self.services_budget.has_room(now) {
            return Ok(());
        }
        let firewall = Firewall::open()?;
        let revision = Some(firewall.revision().clone());
        if revision == self.services_revision {
            return Ok(());
        }
        self.services_budget.spend(now, TIME_PER_SERVICE * self.state.services.len() as u32);
        let services = kube::services(firewall)?;
        self.services_revision = revision;
        if *self.state.services != services {
            self.publish(Record::Services(services.into()));
        }
        Ok(())
    }

    pub(super) fn publish(&mut self, record: Record) {
        self.state.apply(&record);
        self.records.push(record);
    }
}
