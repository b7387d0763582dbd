//! The state that a file's records have added up to so far.

use std::sync::Arc;

use foldhash::HashMap;
use podpath_model::{ApiChange, Kind, Netns, NetnsId, NetnsSnapshot, ObjectName, Pod, Record, Service};

use crate::wire::{Measure, Wire};

/// What changes are written against. The writer and the reader each keep one.
#[derive(Clone, Default)]
pub struct FileState {
    pub namespaces: HashMap<NetnsId, Arc<Netns>>,
    pub snapshots: HashMap<NetnsId, Arc<NetnsSnapshot>>,
    pub pods: Arc<[Pod]>,
    pub services: Arc<[Service]>,
}

impl FileState {
    pub fn apply(&mut self, record: &Record) {
        match record {
            // The analysis starts the node's namespace afresh too.
            Record::Node { netns, .. } => _ = self.namespaces.remove(netns),
            Record::Netns(netns) => _ = self.namespaces.insert(netns.id, netns.clone()),
            Record::Snapshot(snapshot) => _ = self.snapshots.insert(snapshot.netns, snapshot.clone()),
            Record::NetnsGone(id) => {
                self.namespaces.remove(id);
                self.snapshots.remove(id);
            }
            Record::Pods(pods) => self.pods = pods.clone(),
            Record::Services(services) => self.services = services.clone(),
            _ => {}
        }
    }

    pub fn heap_bytes(&self) -> usize {
        let namespaces: usize = self.namespaces.values().map(|netns| netns.heap_bytes(Measure::All)).sum();
        let snapshots: usize = self.snapshots.values().map(|snapshot| snapshot.heap_bytes(Measure::All)).sum();
        let slots = (self.namespaces.len() + self.snapshots.len()) * SLOT_BYTES;
        let lists = self.pods.heap_bytes(Measure::All) + self.services.heap_bytes(Measure::All);
        namespaces + snapshots + slots + INDEX_FACTOR * lists
    }
}

/// An entry in the reader's and the analysis's maps.
const SLOT_BYTES: usize = 128;
/// The analysis also indexes pods, Services and API objects by address.
const INDEX_FACTOR: usize = 2;
/// A step of `why` can leave a finding behind.
const PROBE_STEP_BYTES: usize = 2048;

/// The memory of the records that the analysis keeps and [`FileState`] does not.
#[derive(Default)]
pub struct OtherState {
    api_objects: HashMap<(Kind, ObjectName), usize>,
    coverage: usize,
    selection: usize,
    bytes: usize,
}

impl OtherState {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn apply(&mut self, record: &Record) {
        match record {
            Record::Api(changes) => changes.iter().for_each(|change| self.apply_api(change)),
            Record::Coverage(coverage) => {
                let old = std::mem::replace(&mut self.coverage, coverage.heap_bytes(Measure::All));
                self.bytes = self.bytes + self.coverage - old;
            }
            Record::Selection(selection) => {
                let old = std::mem::replace(&mut self.selection, selection.heap_bytes(Measure::All));
                self.bytes = self.bytes + self.selection - old;
            }
            Record::Probe(step) => self.bytes += PROBE_STEP_BYTES + step.heap_bytes(Measure::All),
            _ => {}
        }
    }

    fn apply_api(&mut self, change: &ApiChange) {
        let bytes = INDEX_FACTOR * (SLOT_BYTES + change.heap_bytes(Measure::All));
        let (added, removed) = match change {
            ApiChange::Put(name, object) => (bytes, self.api_objects.insert((object.kind(), name.clone()), bytes)),
            ApiChange::Gone(kind, name) => (0, self.api_objects.remove(&(*kind, name.clone()))),
            ApiChange::Listed(..) => (bytes, None),
            // The analysis forgets these after a minute.
            ApiChange::EndpointsChanged(..) => (0, None),
            ApiChange::Asked | ApiChange::Settled => (0, None),
        };
        self.bytes = self.bytes + added - removed.unwrap_or(0);
    }
}
