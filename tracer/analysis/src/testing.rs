//! Made-up and recorded traffic for unit tests and benchmarks.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

pub use podpath_model::testing::*;
use podpath_model::*;
use podpath_recording::Recording;

use crate::{
    Analysis, Cluster,
    playback::{Report, Timeline},
};

/// Plays traffic between the pod and the world through an analysis.
pub struct Stage {
    pub cluster: Cluster,
    /// Everything that it was given, if this is set.
    pub tape: Option<Vec<Record>>,
    now: Time,
    packets: u64,
}

impl Stage {
    pub fn new(pod_name: &str) -> Self {
        let mut stage = Self { cluster: Analysis::default().into(), tape: Some(Vec::new()), now: Time(1), packets: 0 };
        node_records(pod_name).into_iter().for_each(|record| stage.apply(record));
        stage
    }

    pub fn analysis(&self) -> &Analysis {
        &self.cluster.members[0].analysis
    }

    pub fn apply(&mut self, record: Record) {
        self.tape.iter_mut().for_each(|tape| tape.push(record.clone()));
        self.cluster.apply(0, &record);
    }

    /// One packet into the node, and then onward or to `drop`.
    pub fn send(&mut self, packet: Packet, repeat: bool, drop: Option<Point>) {
        self.packets += 1;
        let packet = Packet { ip_id: self.packets as u32, ..packet };
        let (entry, exit) =
            if packet.tuple.src.address == ip(POD_ADDRESS) { (POD_VETH, UPLINK) } else { (UPLINK, POD_VETH) };
        let forwarded = Packet { ttl: packet.ttl - 1, ..packet };
        let mut events = vec![event(NODE, entry, RECEIVE, packet)];
        match drop {
            Some(drop) => events.push(PacketEvent { ingress: IfIndex::new(entry), ..event(NODE, entry, drop, packet) }),
            None => {
                events.push(PacketEvent { ingress: IfIndex::new(entry), ..event(NODE, exit, TRANSMIT, forwarded) });
                events.extend((exit == POD_VETH).then(|| event(POD, PEER_INDEX, RECEIVE, forwarded)));
            }
        }
        let ack = packet.segment().and_then(|segment| segment.ack);
        let counts = Some(Counts { packets: 1, bytes: packet.length.into(), ack, ..Counts::default() });
        for (index, event) in events.into_iter().enumerate() {
            self.now = self.now + Duration::from_micros(10);
            let event = PacketEvent {
                time: self.now,
                buffer: BufferId(self.packets % 2),
                followed: index > 0,
                counts,
                repeat,
                ..event
            };
            self.apply(Record::Packet(event.into()));
        }
    }

    /// The totals that the kernel has counted for one direction of a flow, up to now.
    pub fn count(&mut self, tuple: Tuple, counts: Counts) {
        self.apply(Record::FlowCounters(FlowCounters { time: self.now, tuple, counts }));
    }

    pub fn lose_events(&mut self) {
        self.apply(Record::Lost(LostEvents { time: self.now, count: 7, between: None }));
    }

    pub fn wait(&mut self, milliseconds: u64) {
        for _ in 0..milliseconds / 20 {
            self.now = self.now + Duration::from_millis(20);
            self.apply(Record::Tick(self.now));
            for demand in self.cluster.members[0].analysis.take_demands() {
                let Demand::Snapshot(netns) = demand else { continue };
                self.apply(Record::Snapshot(
                    NetnsSnapshot { netns, time: self.now, ..NetnsSnapshot::default() }.into(),
                ));
            }
        }
    }
}

/// The lab's recordings in tests/fixtures. Each folder has the files of one check, and `findings.json`.
pub fn fixtures() -> Vec<PathBuf> {
    sorted_entries(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures")))
}

pub fn fixture_recordings(folder: &Path) -> Vec<Recording> {
    let files = sorted_entries(folder).into_iter().filter(|file| file.extension().is_some_and(|ending| ending == "gz"));
    files.flat_map(|file| Recording::open(&file).unwrap()).collect()
}

pub fn fixture_report(folder: &Path) -> Report {
    Report::read(&Timeline::new(fixture_recordings(folder)).unwrap(), None).unwrap()
}

fn sorted_entries(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    entries
}
