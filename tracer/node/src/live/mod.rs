//! Joins `capture`, `node` and `kube` into one stream of records from the running node.

mod aim;
mod connection;
mod depth;
pub mod dns;
mod nic_stats;
mod origin;
mod senders;
mod snapshots;
mod watch;
mod watcher;

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::{Arc, mpsc},
    time::Duration,
};

pub use connection::Connection;
pub use origin::{Origin, locate};
use podpath_cluster::api::ApiFeed;
use podpath_model::{Filter, NetnsId, NodeState, Protocol, Record, SETTLE, Selection};
pub use watcher::NodeWatcher;

use self::depth::{Depth, Step};
use crate::{capture, capture::Capture, kube::Cgroups};

/// What the kernel should report.
pub enum Interest {
    /// Flows that a filter admits, in outline.
    Flows(Filter),
    /// Every packet of one connection, in depth.
    Connection(Selection),
}

pub struct Live {
    capture: Capture,
    interest: Interest,
    depth: Depth,
    api: Option<ApiFeed>,
    cgroups: Cgroups,
    state: NodeState,
    /// Records that the consumer has yet to see.
    backlog: Vec<Record>,
    updates: mpsc::Receiver<Record>,
    requests: mpsc::Sender<NetnsId>,
}

impl Live {
    /// Starts on what the analysis asks for. The results come as records.
    pub fn serve(&mut self, demands: Vec<podpath_model::Demand>) {
        let (mut snapshots, mut senders) = (Vec::new(), Vec::new());
        for demand in demands {
            match demand {
                podpath_model::Demand::Snapshot(netns) => snapshots.push(netns),
                podpath_model::Demand::DeepProbes(sender) => senders.push(sender),
            }
        }
        self.inspect(snapshots);
        self.look_deeper(senders);
    }

    /// Returns once every probe is attached.
    pub fn start(capture: Capture, mut watcher: NodeWatcher, interest: Interest) -> Self {
        let (state, backlog, api) = (watcher.state().clone(), watcher.take_records(), watcher.api.take());
        let cgroups = Cgroups::new(watcher.host.clone());
        let (sender, updates) = mpsc::channel();
        let requests = watcher.snapshot_reader().spawn(sender.clone());
        watch::spawn(watcher, sender);
        let mut live =
            Self { capture, interest, depth: Depth::default(), api, cgroups, state, backlog, updates, requests };
        live.aim();
        if let Interest::Connection(_) = live.interest {
            live.capture.observe_thread(nix::unistd::gettid());
            live.capture.set_deep(true);
        }
        let coverage = Record::Coverage(live.capture.settle().unwrap_or_default());
        live.state.apply(&coverage);
        live.backlog.push(coverage);
        live
    }

    pub fn state(&self) -> &NodeState {
        &self.state
    }

    /// Attaches the deep probes for a while, to see why these senders' packets fail.
    pub fn look_deeper(&mut self, senders: impl IntoIterator<Item = IpAddr>) {
        let now = capture::now();
        self.depth.ask_about(senders, now);
        match self.depth.next_step(self.capture.is_settled(), now) {
            Some(Step::Attach) => self.capture.set_deep(true),
            Some(Step::FollowAnew) => self.capture.follow_anew(),
            Some(Step::Detach) => self.capture.set_deep(false),
            None => {}
        }
    }

    /// The trace is about to end, so the counts of its last second cannot wait their turn.
    pub fn hurry(&mut self) {
        self.capture.read_counters_after(SETTLE);
    }

    /// Moves the interest in one connection to this one.
    pub fn follow(&mut self, protocol: Protocol, port: u16) {
        if let Interest::Connection(selection) = &mut self.interest {
            (selection.protocols, selection.ports) = (vec![protocol], vec![port]);
        }
        self.aim();
    }

    /// The answers come as records.
    pub fn inspect(&self, namespaces: Vec<NetnsId>) {
        namespaces
            .into_iter()
            .for_each(|netns| self.requests.send(netns).expect("the snapshot reader outlives its sender"));
    }

    /// Hands over what has happened since the last call, ending with a tick.
    pub fn read(&mut self, mut sink: impl FnMut(Record)) {
        self.backlog.drain(..).for_each(&mut sink);
        let mut changed = false;
        for record in self.updates.try_iter().chain(self.api.as_mut().and_then(|api| api.take(Duration::ZERO))) {
            changed |= match (&record, &self.interest) {
                (Record::Api(_), Interest::Flows(filter)) => filter.selects_pods() || !filter.services.is_empty(),
                _ => !matches!(
                    record,
                    Record::Snapshot(_) | Record::ChangedBy { .. } | Record::EnaAllowanceRise(_) | Record::Api(_)
                ),
            };
            self.state.apply(&record);
            sink(record);
        }
        if changed {
            self.aim();
        }
        senders::read_with_senders(&mut self.capture, &mut self.cgroups, |mut record| {
            if let Record::Packet(event) = &mut record {
                self.depth.note(event);
                // podpath connects on another's behalf, so its own pod is not the sender.
                if matches!(&self.interest, Interest::Connection(own) if own.ports.contains(&event.packet.tuple.src.port))
                {
                    Arc::make_mut(event).sender = None;
                }
            }
            sink(record);
        });
    }

    fn aim(&mut self) {
        let (selection, of_pods) = match &self.interest {
            Interest::Flows(filter) => (aim::selection(filter, &self.state), filter.selects_pods()),
            Interest::Connection(selection) => (selection.clone(), true),
        };
        if self.state.selection.as_ref().is_none_or(|(_, known)| *known != selection) {
            let record = Record::Selection(selection.clone());
            self.state.apply(&record);
            self.backlog.push(record);
        }
        let none = BTreeSet::new();
        let pod_addresses = selection.addresses.as_ref().filter(|_| of_pods).unwrap_or(&none);
        self.capture.configure(&self.state, &selection, aim::devices(&self.state, pod_addresses));
    }
}
