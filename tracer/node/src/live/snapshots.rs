//! Reads the parts of a namespace's state that are too costly to keep current, on request.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use podpath_model::{NetnsId, NetnsSnapshot, NetworkDaemon, Reading, Record, Ruleset, TcProgram, Time};

use crate::{
    capture, kernel,
    kernel::{Firewall, Host, Locator, NetnsHandle, Revision, Routing},
};

/// After reading the node again, the thread rests this many times as long. Otherwise a steady failure on a large node would
/// keep it busy all the time.
const REST_FACTOR: u32 = 3;
/// Finding the daemons reads the name of every process, so the list is kept this long.
const KEEP_DAEMONS: Duration = Duration::from_secs(60);

/// How to open each pod's namespace. The watcher keeps it current.
pub type PodLocators = Arc<Mutex<BTreeMap<NetnsId, Locator>>>;

pub struct SnapshotReader {
    host: Arc<Host>,
    pods: PodLocators,
    node: NetnsId,
    /// The node's rules can take a second to read, so they are kept until they change.
    node_rules: Option<(Revision, Arc<Ruleset>)>,
    daemons: Option<(Instant, Vec<NetworkDaemon>)>,
}

impl SnapshotReader {
    pub fn new(host: Arc<Host>, pods: PodLocators, node: NetnsId) -> Self {
        Self { host, pods, node, node_rules: None, daemons: None }
    }

    /// Serves requests on a thread of its own, which ends when the returned sender is dropped.
    pub fn spawn(mut self, records: mpsc::Sender<Record>) -> mpsc::Sender<NetnsId> {
        let (sender, requests) = mpsc::channel();
        thread::spawn(move || {
            let mut node_rests_until: Option<Instant> = None;
            requests.into_iter().try_for_each(|id| {
                if let Some(until) = node_rests_until.filter(|_| id == self.node) {
                    thread::sleep(until.saturating_duration_since(Instant::now()));
                }
                let started = Instant::now();
                let snapshot = self.read(id);
                if id == self.node {
                    // The first reading has filled the caches, and says little about the cost of the next.
                    let rest = node_rests_until.map_or(Duration::ZERO, |_| started.elapsed() * REST_FACTOR);
                    node_rests_until = Some(Instant::now() + rest);
                }
                records.send(Record::Snapshot(snapshot.into())).ok()
            })
        });
        sender
    }

    /// Each part fails by itself. If the namespace is gone or cannot be entered, all of them do.
    pub fn read(&mut self, id: NetnsId) -> NetnsSnapshot {
        let time = capture::now();
        let snapshot = self.open(id).and_then(|netns| netns.enter(|| Ok(self.read_inside(id, time))));
        snapshot.unwrap_or_else(|error| all_failed(id, time, &format!("cannot enter the network namespace: {error}")))
    }

    pub fn open(&self, id: NetnsId) -> io::Result<NetnsHandle> {
        if id == self.node {
            return Locator::own().reopen(&self.host, id);
        }
        let locator = self.pods.lock().expect("no holder panics").get(&id).cloned();
        locator.ok_or_else(kernel::error::namespace_gone)?.reopen(&self.host, id)
    }

    fn read_inside(&mut self, netns: NetnsId, time: Time) -> NetnsSnapshot {
        let silent_neighbours = reading(Routing::open().and_then(|routing| routing.silent_neighbours()));
        NetnsSnapshot {
            netns,
            time,
            ruleset: reading(self.ruleset(netns).map(kernel::with_ipsets)),
            tc_programs: reading(tc_programs()),
            sysctls: reading(kernel::sysctls()),
            listeners: reading(kernel::listeners()),
            listen_overflows: reading(kernel::listen_overflows()),
            neighbour_tables: reading(Routing::open().and_then(|routing| routing.neighbour_tables())),
            ipsec: reading(kernel::ipsec()),
            queues: reading(Routing::open().and_then(|routing| routing.queues())),
            virtual_services: reading(kernel::virtual_services()),
            daemons: if netns == self.node { self.daemons() } else { Vec::new() },
            silent_neighbours: silent_neighbours.items().copied().collect(),
        }
    }

    fn daemons(&mut self) -> Vec<NetworkDaemon> {
        self.daemons.take_if(|(read, _)| read.elapsed() > KEEP_DAEMONS);
        let read = || (Instant::now(), kernel::network_daemons(&self.host, self.node));
        self.daemons.get_or_insert_with(read).1.clone()
    }

    fn ruleset(&mut self, netns: NetnsId) -> io::Result<Arc<Ruleset>> {
        let firewall = Firewall::open()?;
        if netns != self.node {
            return firewall.read(None).map(Arc::new);
        }
        let revision = firewall.revision().clone();
        if let Some((cached_revision, ruleset)) = &self.node_rules
            && *cached_revision == revision
            && revision.is_exact()
            && let Ok(ruleset) = firewall.refresh(ruleset.clone())
        {
            return Ok(ruleset);
        }
        let ruleset = Arc::new(firewall.read(None)?);
        self.node_rules = Some((revision, ruleset.clone()));
        Ok(ruleset)
    }
}

fn tc_programs() -> io::Result<Vec<TcProgram>> {
    let routing = Routing::open()?;
    let links = routing.links()?;
    let mut programs = capture::netkit_programs(&links)?;
    for link in links {
        for on_ingress in [true, false] {
            // The kernel runs tcx programs before classic filters.
            let mut names = capture::tcx_programs(&link.name, on_ingress)?;
            names.extend(routing.tc_filters(link.index, on_ingress)?);
            programs.extend(names.into_iter().map(|name| TcProgram { device: link.index, on_ingress, name }));
        }
    }
    Ok(programs)
}

fn reading<T>(result: io::Result<T>) -> Reading<T> {
    result.inspect_err(|error| log::debug!("{error}")).into()
}

fn all_failed(netns: NetnsId, time: Time, error: &str) -> NetnsSnapshot {
    fn failed<T>(error: &str) -> Reading<T> {
        Reading::Failed { error: error.to_owned() }
    }
    log::debug!("namespace {}: {error}", netns.0);
    NetnsSnapshot {
        netns,
        time,
        ruleset: failed(error),
        tc_programs: failed(error),
        sysctls: failed(error),
        listeners: failed(error),
        listen_overflows: failed(error),
        neighbour_tables: failed(error),
        queues: failed(error),
        ipsec: failed(error),
        virtual_services: failed(error),
        daemons: Vec::new(),
        silent_neighbours: Vec::new(),
    }
}
