//! Joins `capture`, `node` and `kube` into one stream of records from the running node.

mod aim;
mod cards;
mod connection;
mod depth;
pub mod dns;
mod inspector;
mod origin;
mod survey;
mod watch;

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::{Arc, mpsc},
    time::Duration,
};

pub use connection::Connection;
pub use origin::{Origin, locate};
pub use survey::Survey;

use self::depth::{Depth, Step};
use crate::{
    capture::{self, Capture},
    flow::{Filter, SETTLE},
    kube::{Cgroups, api::ApiFeed},
    trace::{NetnsId, NodeState, Protocol, Record, Selection},
};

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
    /// Returns once every probe is attached.
    pub fn start(capture: Capture, mut survey: Survey, interest: Interest) -> Self {
        let (state, backlog, api) = (survey.state().clone(), survey.take_records(), survey.api.take());
        let cgroups = Cgroups::new(survey.host.clone());
        let (sender, updates) = mpsc::channel();
        let requests = survey.inspector().spawn(sender.clone());
        watch::spawn(survey, sender);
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
        self.capture.tally_after(SETTLE);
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
        namespaces.into_iter().for_each(|netns| self.requests.send(netns).expect("the inspector outlives its sender"));
    }

    /// Hands over what has happened since the last call, ending with a tick.
    pub fn read(&mut self, mut sink: impl FnMut(Record)) {
        self.backlog.drain(..).for_each(&mut sink);
        let mut changed = false;
        for record in self.updates.try_iter().chain(self.api.as_mut().and_then(|api| api.take(Duration::ZERO))) {
            changed |= match (&record, &self.interest) {
                (Record::Catalog(_), Interest::Flows(filter)) => filter.selects_pods() || !filter.services.is_empty(),
                _ => !matches!(
                    record,
                    Record::Inspection(_) | Record::Author { .. } | Record::Excess(_) | Record::Catalog(_)
                ),
            };
            self.state.apply(&record);
            sink(record);
        }
        if changed {
            self.aim();
        }
        self.capture.read(&mut self.cgroups, &mut |mut record| {
            if let Record::Sighting(sighting) = &mut record {
                self.depth.note(sighting);
                // podpath connects on another's behalf, so its own pod is not the sender.
                if matches!(&self.interest, Interest::Connection(own) if own.ports.contains(&sighting.packet.tuple.src.port)) {
                    Arc::make_mut(sighting).sender = None;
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
        self.capture.aim(&self.state, &selection, aim::devices(&self.state, pod_addresses));
    }
}
