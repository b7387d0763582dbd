//! Joins `capture`, `kernel` and `kube` into one stream of records from the running node.

mod api;
mod deep_probes;
mod following;
mod local;
mod nic_stats;
mod origin;
mod own_sockets;
mod selection;
mod senders;
mod snapshots;
mod watch;
mod watcher;

use std::{
    collections::BTreeSet,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;
pub use api::ApiUpdates;
pub use local::LocalNode;
pub(crate) use origin::Origin;
use podpath_model::{
    Demand, Filter, Header, NetnsId, NodeState, Record, SETTLE, Selection,
    spec::{Briefing, FilterSpec, TraceOptions},
};
use tokio::{
    sync::watch::Receiver,
    time::{Interval, MissedTickBehavior},
};
pub use watcher::NodeWatcher;

use self::{
    deep_probes::{DeepProbes, Step},
    following::Following,
    own_sockets::OwnSockets,
    snapshots::SnapshotReader,
    watch::WatchThread,
};
use crate::{
    capture::{self, Capacity, Capture},
    kube::Cgroups,
    probe::segments::Segments,
};

/// How often the ring buffer is read. The programs submit events without a wakeup, which would cost an interrupt on
/// the packet's path, and the analysis needs regular ticks anyway to notice silence.
const FLOWS_READ_INTERVAL: Duration = Duration::from_millis(20);
/// `why` has few events, and somebody is waiting for each step.
const CONNECTION_READ_INTERVAL: Duration = Duration::from_millis(5);
/// After the order to stop, packets that were already seen get this long to become failures.
const LAST_PACKETS: Duration = Duration::from_millis(60);

/// What the kernel should report.
pub(crate) enum Interest {
    /// The flows that a filter admits, with some of their packets.
    Flows { filter: Filter, briefing: Receiver<Briefing>, always_follows: bool },
    /// Every packet of the connections from the ports that are followed, with the deep probes attached.
    Connection(Selection),
}

pub struct Live {
    header: Header,
    capture: Capture,
    interest: Interest,
    /// The local ports that podpath's own sockets have had.
    own_ports: BTreeSet<u16>,
    own_sockets: OwnSockets,
    deep_probes: DeepProbes,
    following: Following,
    api: ApiUpdates,
    cgroups: Cgroups,
    state: NodeState,
    /// Records that the consumer has yet to see.
    backlog: Vec<Record>,
    updates: mpsc::Receiver<Record>,
    snapshot_requests: mpsc::Sender<NetnsId>,
    /// It opens the namespaces, if other nodes' size tests are to be echoed.
    echoes_from: Option<SnapshotReader>,
    reads: Interval,
    stopped: Option<Instant>,
    _watch: WatchThread,
}

impl Live {
    /// Traces the flows that a filter admits, and returns once every probe is attached.
    ///
    /// The programs are loaded while `open_node` reads the node's state, since both take a while.
    pub async fn trace(
        open_node: impl AsyncFnOnce() -> Result<LocalNode>,
        filter: &FilterSpec,
        briefing: Receiver<Briefing>,
        TraceOptions { always_follows, echoes }: TraceOptions,
    ) -> Result<Self> {
        let capture = tokio::task::spawn_blocking(|| Capture::start(Capacity::WHOLE_NODE));
        let mut node = open_node().await?;
        let filter = node.resolve_filter(filter).await?;
        let header = node.header(filter.clone());
        let echoes_from = echoes.then(|| node.watcher.snapshot_reader());
        let mut live = Self::start(header, capture.await??, node, Interest::Flows { filter, briefing, always_follows });
        live.echoes_from = echoes_from;
        Ok(live)
    }

    /// Returns once every probe is attached.
    pub(crate) fn start(header: Header, capture: Capture, node: LocalNode, interest: Interest) -> Self {
        let LocalNode { mut watcher, api } = node;
        let mut reads = tokio::time::interval(match interest {
            Interest::Flows { .. } => FLOWS_READ_INTERVAL,
            Interest::Connection(_) => CONNECTION_READ_INTERVAL,
        });
        reads.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (sender, updates) = mpsc::channel();
        let mut live = Self {
            header,
            capture,
            interest,
            own_ports: BTreeSet::new(),
            own_sockets: OwnSockets::default(),
            deep_probes: DeepProbes::default(),
            following: Following::default(),
            api,
            cgroups: Cgroups::new(watcher.host.clone()),
            state: watcher.state().clone(),
            backlog: watcher.take_records(),
            updates,
            snapshot_requests: watcher.snapshot_reader().spawn(sender.clone()),
            echoes_from: None,
            reads,
            stopped: None,
            _watch: WatchThread::spawn(watcher, sender),
        };
        live.configure();
        if let Interest::Connection(_) = live.interest {
            live.capture.set_deep(true);
        }
        let coverage = Record::Coverage(live.capture.settle());
        live.state.apply(&coverage);
        live.backlog.push(coverage);
        live
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn state(&self) -> &NodeState {
        &self.state
    }

    /// Waits until it is time for the next [`Self::read`].
    pub async fn ready(&mut self) {
        self.reads.tick().await;
    }

    /// Hands over what has happened since the last call, ending with a tick.
    pub fn read(&mut self, mut sink: impl FnMut(Record)) {
        self.backlog.drain(..).for_each(&mut sink);
        let mut needs_configuring =
            matches!(&self.interest, Interest::Flows { briefing, .. } if briefing.has_changed().unwrap_or(false));
        for record in self.updates.try_iter().chain(self.api.take()) {
            needs_configuring |= match (&record, &self.interest) {
                (Record::Api(_), Interest::Flows { filter, .. }) => {
                    filter.selects_pods() || !filter.services.is_empty()
                }
                _ => !matches!(
                    record,
                    Record::Snapshot(_) | Record::ChangedBy { .. } | Record::EnaAllowanceRise(_) | Record::Api(_)
                ),
            };
            self.state.apply(&record);
            sink(record);
        }
        if needs_configuring {
            self.configure();
        }
        senders::read_with_senders(&mut self.capture, &mut self.cgroups, |mut record| {
            if let Record::Packet(event) = &mut record {
                self.deep_probes.note(event);
                // podpath connects on a pod's behalf, so the cgroup of its own socket does not name the sender.
                if self.own_ports.contains(&event.packet.tuple.src.port) {
                    Arc::make_mut(event).sender = None;
                }
                if matches!(self.interest, Interest::Flows { .. }) && self.own_sockets.has_sent(event, capture::now) {
                    Arc::make_mut(event).is_podpaths = true;
                }
            }
            sink(record);
        });
    }

    /// Starts on what the analysis asks for. The results come as records.
    ///
    /// It must be called after every read, even with no demands, so that the deep probes are detached in time.
    pub fn serve(&mut self, demands: Vec<Demand>) {
        let now = capture::now();
        for demand in demands {
            match demand {
                Demand::Snapshot(netns) => self.request_snapshot(netns),
                Demand::Echo { netns, handshake, payload } => {
                    let Some(namespaces) = self.echoes_from.as_ref() else { continue };
                    let sent = namespaces
                        .open(netns)
                        .and_then(|netns| netns.enter(|| Segments::new(handshake, None)?.send(payload)));
                    sent.unwrap_or_else(|error| log::debug!("echoing {payload} bytes: {error}"));
                }
                Demand::DeepProbes(sender) => self.deep_probes.request(sender, now),
                Demand::Following => self.following.request(now),
            }
        }
        if let Some(is_wanted) = self.following.next_step(now) {
            self.capture.set_following(is_wanted);
        }
        match self.deep_probes.next_step(self.capture.is_settled(), now) {
            Some(Step::Attach) => self.capture.set_deep(true),
            Some(Step::FollowNextPackets) => self.capture.follow_anew(),
            Some(Step::Detach) => self.capture.set_deep(false),
            None => {}
        }
    }

    /// The trace is about to end, so packet counters are read at once and not a second after their last event.
    pub fn stop(&mut self) {
        self.capture.read_counters_after(SETTLE);
        self.stopped.get_or_insert_with(Instant::now);
    }

    /// Whether everything from before [`Self::stop`] has been read.
    pub fn has_stopped(&self) -> bool {
        self.stopped.is_some_and(|stopped| stopped.elapsed() >= LAST_PACKETS)
    }

    /// Makes the kernel report the connection from this local port too.
    pub(crate) fn follow(&mut self, port: u16) {
        self.own_ports.insert(port);
        self.capture.admit_port(port, true);
    }

    pub(crate) fn capture(&mut self) -> &mut Capture {
        &mut self.capture
    }

    fn request_snapshot(&self, netns: NetnsId) {
        self.snapshot_requests.send(netns).expect("the snapshot reader outlives its sender");
    }

    /// Updates the kernel's filter, and the devices that have tc programs, from the node's current state.
    fn configure(&mut self) {
        let (selection, selects_pods, always_follows) = match &mut self.interest {
            Interest::Flows { filter, briefing, always_follows } => {
                let selection = selection::for_filter(filter, briefing.borrow_and_update().focus.as_ref(), &self.state);
                (selection, filter.selects_pods(), *always_follows)
            }
            Interest::Connection(selection) => (selection.clone(), true, true),
        };
        if self.state.selection.as_ref().is_none_or(|(_, known)| *known != selection) {
            let record = Record::Selection(selection.clone());
            self.state.apply(&record);
            self.backlog.push(record);
        }
        let pod_addresses = selection.addresses.as_ref().filter(|_| selects_pods);
        self.capture.configure(&self.state, &selection, pod_addresses, always_follows);
    }
}
