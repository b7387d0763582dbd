//! Reads the node, its pods and its Services, and turns what has changed into records.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use podpath_cluster::api::ApiFeed;
use podpath_model::{Netns, NetnsId, NodeState, Record};

use super::{
    cards::NicStats,
    inspector::{Directory, Inspector},
};
use crate::{
    kernel::{Authors, Change, Changes, Firewall, Host, Locator, NetnsHandle, Revision, Routing},
    kube,
    kube::{Neighbouring, ResultsVersion, Sandbox},
};

/// A new pod's namespace may come within reach only when its first process starts.
const SEARCH_PATIENCE: Duration = Duration::from_secs(10);
const SEARCH_INTERVAL: Duration = Duration::from_millis(200);
/// In a storm of changes, only this many get their author.
const MAX_EDITS: usize = 100;

/// A namespace other than the node's: a pod, or whatever lies behind an uplink.
struct Known {
    locator: Locator,
    nsid: Option<i32>,
    /// `None` when it has to be read again.
    netns: Option<Arc<Netns>>,
}

pub struct NodeWatcher {
    pub host: Arc<Host>,
    pub api: Option<ApiFeed>,
    directory: Directory,
    routing: Routing,
    changes: Changes,
    authors: Authors,
    /// Who made the changes that the next refresh will find.
    edits: Vec<Record>,
    cards: NicStats,
    state: NodeState,
    records: Vec<Record>,
    node_is_stale: bool,
    results: ResultsVersion,
    /// Each with the namespace that it is known to have.
    sandboxes: Vec<(Sandbox, Option<NetnsId>)>,
    /// Namespaces that the user named, which count as pods whatever else is on record.
    adopted: Vec<(Sandbox, Locator)>,
    known: BTreeMap<NetnsId, Known>,
    /// Pods without a CNI result, as their cgroups and log folders name them.
    by_cgroup: Vec<(Sandbox, NetnsId)>,
    unnamed: Vec<NetnsId>,
    /// When the veths or the records last changed, and when namespaces were last looked for.
    rewired: Instant,
    searched: Option<Instant>,
    firewall: Option<Revision>,
}

impl NodeWatcher {
    /// The node is the calling thread's namespace.
    pub fn take(host: Host, name: String) -> io::Result<Self> {
        let netns = Locator::own().open(&host)?.id;
        let mut watcher = Self {
            host: Arc::new(host),
            api: None,
            directory: Directory::default(),
            routing: Routing::open()?,
            // Before the first read, so that nothing falls in between.
            changes: Changes::listen()?,
            authors: Authors::default(),
            edits: Vec::new(),
            cards: NicStats::default(),
            state: NodeState::default(),
            records: Vec::new(),
            node_is_stale: true,
            results: ResultsVersion::default(),
            sandboxes: Vec::new(),
            adopted: Vec::new(),
            known: BTreeMap::new(),
            by_cgroup: Vec::new(),
            unnamed: Vec::new(),
            rewired: Instant::now(),
            searched: None,
            firewall: None,
        };
        watcher.publish(Record::Node { name, netns });
        watcher.refresh()?;
        Ok(watcher)
    }

    pub fn state(&self) -> &NodeState {
        &self.state
    }

    /// Waits for the API's first answers, for a name that the node does not know.
    pub fn await_api(&mut self) {
        const PATIENCE: Duration = Duration::from_secs(3);
        self.api.as_mut().and_then(|api| api.take(PATIENCE)).into_iter().for_each(|record| self.publish(record));
    }

    pub fn take_records(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.records)
    }

    pub fn sandboxes(&self) -> impl Iterator<Item = &(Sandbox, Option<NetnsId>)> {
        self.sandboxes.iter()
    }

    pub fn open(&self, id: NetnsId) -> Option<NetnsHandle> {
        self.known.get(&id)?.locator.open(&self.host).ok().filter(|handle| handle.id == id)
    }

    pub fn inspector(&self) -> Inspector {
        Inspector::new(self.host.clone(), self.directory.clone(), self.state.node.id)
    }

    /// The state, with a snapshot of the node.
    pub fn inspected_state(&self) -> NodeState {
        let mut state = self.state.clone();
        state.apply(&Record::Snapshot(self.inspector().inspect(state.node.id).into()));
        state
    }

    pub fn adopt(&mut self, sandbox: Sandbox, locator: Locator) -> io::Result<()> {
        self.adopted.push((sandbox, locator));
        self.searched = None;
        self.refresh()
    }

    /// Waits for the kernel to announce changes, and notes what they make stale.
    pub fn await_changes(&mut self, timeout: Duration) {
        // A namespace can have a number for itself.
        let own_nsid = LazyCell::new(|| self.routing.nsid_of(&Locator::own().open(&self.host).ok()?));
        for change in self.changes.wait(timeout) {
            let (Change::Neighbour { nsid, .. } | Change::Other { nsid, .. }) = change else {
                self.node_is_stale = true;
                self.known.values_mut().for_each(|known| known.netns = None);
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
                Some((_, known)) => known.netns = None,
                None => self.node_is_stale = true,
            }
            if let Change::Other { edit: Some((entry, port)), .. } = change
                && id == self.state.node.id
                && self.edits.len() < MAX_EDITS
                && let Some(process) = self.authors.name(&self.host, port)
            {
                self.edits.push(Record::ChangedBy { entry, process });
            }
        }
    }

    pub fn refresh(&mut self) -> io::Result<()> {
        let mut changed = false;
        if self.node_is_stale {
            let node = self.routing.read(self.state.node.id)?;
            self.node_is_stale = false;
            if node.links != self.state.node.links {
                (self.rewired, self.searched) = (Instant::now(), None);
            }
            changed = node != *self.state.node;
            if changed {
                self.publish(Record::Netns(Arc::new(node)));
            }
        }
        let rises = self.cards.rises(&self.state.node).into_iter().map(Record::EnaAllowanceRise);
        std::mem::take(&mut self.edits).into_iter().chain(rises).for_each(|record| self.publish(record));
        let results = ResultsVersion::read(&self.host);
        if results != self.results {
            self.sandboxes = kube::sandboxes(&self.host, &results).into_iter().map(|sandbox| (sandbox, None)).collect();
            (self.results, self.rewired, self.searched) = (results, Instant::now(), None);
        }
        let is_due = |last: Instant| {
            last.elapsed() > SEARCH_INTERVAL
                && self.rewired.elapsed() < SEARCH_PATIENCE
                && !(self.unreached().is_empty() && self.unnamed.is_empty())
        };
        if self.searched.is_none_or(is_due) {
            self.find_namespaces();
            changed = true;
        }
        if self.read_namespaces() || changed {
            self.publish_pods();
            self.name_by_cgroups();
        }
        self.refresh_services();
        Ok(())
    }

    /// The numbers of the namespaces behind the node's veths.
    fn behind_veths(&self) -> BTreeSet<i32> {
        self.state.node.links.iter().filter_map(|link| link.peer?.nsid).collect()
    }

    fn unreached(&self) -> BTreeSet<i32> {
        &self.behind_veths() - &self.known.values().filter_map(|known| known.nsid).collect()
    }

    fn find_namespaces(&mut self) {
        let mut before = std::mem::take(&mut self.known);
        let mut sandboxes = std::mem::take(&mut self.sandboxes);
        for (sandbox, netns) in &mut sandboxes {
            let mut locators = sandbox.netns.iter().flat_map(|path| Locator::named(path));
            *netns = locators.find_map(|locator| self.consider(locator));
        }
        self.sandboxes = sandboxes;
        for (_, locator) in self.adopted.clone() {
            self.consider(locator);
        }
        let mut unreached = self.unreached();
        let earlier: Vec<_> = before.values().map(|known| known.locator.clone()).collect();
        // Listed only if the earlier ones do not do.
        let all = std::iter::once(()).flat_map(|()| Locator::all(&self.host).collect::<Vec<_>>());
        let mut found = Vec::new();
        let mut candidates = earlier.into_iter().chain(all);
        while !unreached.is_empty()
            && let Some(locator) = candidates.next()
        {
            found.extend(
                self.examine(locator).filter(|(_, known)| known.nsid.is_some_and(|nsid| unreached.remove(&nsid))),
            );
        }
        drop(candidates);
        self.known.extend(found);
        for (id, known) in &mut self.known {
            known.netns = before
                .remove(id)
                .filter(|old| old.nsid == known.nsid && old.locator == known.locator)
                .and_then(|old| old.netns);
        }
        self.searched = Some(Instant::now());
    }

    fn examine(&self, locator: Locator) -> Option<(NetnsId, Known)> {
        let handle = locator.open(&self.host).ok()?;
        Some((handle.id, Known { locator, nsid: self.routing.nsid_of(&handle), netns: None }))
    }

    /// Keeps the namespace, unless it is the node's.
    fn consider(&mut self, locator: Locator) -> Option<NetnsId> {
        let (id, known) = self.examine(locator)?;
        if id != self.state.node.id {
            self.known.insert(id, known);
        }
        Some(id)
    }

    /// Returns whether any was stale.
    fn read_namespaces(&mut self) -> bool {
        let stale: Vec<_> = self.known.iter().filter(|(_, known)| known.netns.is_none()).map(|(id, _)| *id).collect();
        for &id in &stale {
            match self.open(id).and_then(|handle| handle.enter(Routing::open).and_then(|routing| routing.read(id)).ok())
            {
                Some(netns) => self.known.entry(id).and_modify(|known| known.netns = Some(Arc::new(netns))),
                None => {
                    self.known.remove(&id);
                    self.rewired = Instant::now();
                    continue;
                }
            };
        }
        !stale.is_empty()
    }

    fn name_by_cgroups(&mut self) {
        let unnamed: Vec<_> =
            self.state.pods.iter().filter(|pod| pod.name.is_none()).filter_map(|pod| pod.netns).collect();
        // A sandbox's first process may come a little after its network.
        if !unnamed.is_empty() && (unnamed != self.unnamed || self.rewired.elapsed() < SEARCH_PATIENCE) {
            self.by_cgroup.extend(kube::pods_by_namespace(&self.host, &unnamed));
            self.publish_pods();
        }
        self.unnamed = unnamed;
    }

    fn publish_pods(&mut self) {
        self.by_cgroup.retain(|(_, netns)| self.known.contains_key(netns));
        let namespaces: Vec<_> = self
            .known
            .values()
            .filter_map(|known| Some(Neighbouring { netns: known.netns.as_ref()?, nsid: known.nsid }))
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
        *self.directory.lock().expect("no holder panics") =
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

    fn refresh_services(&mut self) {
        let firewall = Firewall::open();
        let revision = Some(firewall.revision());
        if revision != self.firewall {
            self.firewall = revision;
            let services = kube::services(&firewall);
            if *self.state.services != services {
                self.publish(Record::Services(services.into()));
            }
        }
    }

    fn publish(&mut self, record: Record) {
        self.state.apply(&record);
        self.records.push(record);
    }
}
