//! Reads a namespace's costly state on request, on a thread of its own.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Instant,
};

use podpath_model::{NetnsId, NetnsSnapshot, Reading, Record, Ruleset, TcProgram};

use crate::{
    capture, kernel,
    kernel::{Firewall, Host, Locator, Revision, Routing},
};

/// A large node under a steady failure would otherwise be read without a pause.
const REST_FACTOR: u32 = 3;

/// How to open each namespace that is traced. The watcher keeps it current.
pub type Directory = Arc<Mutex<BTreeMap<NetnsId, Locator>>>;

pub struct Inspector {
    host: Arc<Host>,
    directory: Directory,
    node: NetnsId,
    /// The node's rules can take a second to read, so they are kept until they change.
    node_rules: Option<(Revision, Arc<Ruleset>)>,
}

impl Inspector {
    pub fn new(host: Arc<Host>, directory: Directory, node: NetnsId) -> Self {
        Self { host, directory, node, node_rules: None }
    }

    /// The thread ends when the returned sender is dropped.
    pub fn spawn(mut self, records: mpsc::Sender<Record>) -> mpsc::Sender<NetnsId> {
        let (sender, requests) = mpsc::channel();
        thread::spawn(move || {
            let mut node_rests_until = Instant::now();
            requests.into_iter().try_for_each(|id| {
                if id == self.node {
                    thread::sleep(node_rests_until.saturating_duration_since(Instant::now()));
                }
                let started = Instant::now();
                let snapshot = self.inspect(id);
                if id == self.node {
                    node_rests_until = Instant::now() + started.elapsed() * REST_FACTOR;
                }
                records.send(Record::Snapshot(snapshot.into())).ok()
            })
        });
        sender
    }

    /// Empty if the namespace is gone.
    pub fn inspect(&mut self, id: NetnsId) -> NetnsSnapshot {
        let empty = NetnsSnapshot { netns: id, time: capture::now(), ..NetnsSnapshot::default() };
        let locator = if id == self.node {
            Some(Locator::own())
        } else {
            self.directory.lock().expect("no holder panics").get(&id).cloned()
        };
        let handle = locator.and_then(|locator| locator.open(&self.host).ok()).filter(|handle| handle.id == id);
        handle.and_then(|handle| handle.enter(|| self.read(empty.clone())).ok()).unwrap_or(empty)
    }

    fn read(&mut self, empty: NetnsSnapshot) -> io::Result<NetnsSnapshot> {
        let firewall = Firewall::open();
        let revision = firewall.revision();
        let is_node = empty.netns == self.node;
        let kept = self.node_rules.as_ref().filter(|(known, _)| is_node && *known == revision && revision.is_exact());
        let ruleset = kept.map_or_else(|| Arc::new(firewall.read(None)), |(_, ruleset)| ruleset.clone());
        if is_node {
            self.node_rules = Some((revision, ruleset.clone()));
        }
        let routing = Routing::open()?;
        let mut tc_programs = Vec::new();
        for link in routing.links()? {
            for on_ingress in [true, false] {
                let names = capture::tcx_programs(&link.name, on_ingress)
                    .into_iter()
                    .chain(routing.tc_filters(link.index, on_ingress));
                tc_programs.extend(names.map(|name| TcProgram { device: link.index, on_ingress, name }));
            }
        }
        Ok(NetnsSnapshot {
            sysctls: Reading::Value(kernel::sysctls()),
            listeners: Reading::Value(kernel::listeners()),
            listen_overflows: Reading::Value(kernel::listen_overflows().unwrap_or(0)),
            neighbour_tables: Reading::Value(routing.neighbour_tables()),
            queues: Reading::Value(routing.queues()),
            virtual_services: Reading::Value(kernel::virtual_services()),
            ruleset: Reading::Value(ruleset),
            tc_programs: Reading::Value(tc_programs),
            ..empty
        })
    }
}
