//! Feeds recordings to an analysis, several nodes' side by side.

mod alignment;
mod player;
mod report;

use std::{
    sync::{Arc, mpsc},
    thread,
};

pub use alignment::line_up_live;
pub use player::{Move, Player, Position};
use podpath_model::{Record, Time};
use podpath_recording::{Ending, ReadError, Reader, Recording};
pub use report::{About, Report, Reported};

use crate::{Analysis, ClockOffset, Cluster};

const BATCH_RECORDS: usize = 2048;

/// Recordings, lined up on a common clock.
pub struct Timeline {
    pub recordings: Vec<Recording>,
    offsets: Vec<ClockOffset>,
}

impl Timeline {
    pub fn new(recordings: Vec<Recording>) -> Result<Self, ReadError> {
        let offsets =
            if recordings.len() == 1 { vec![ClockOffset::default()] } else { alignment::line_up(&recordings)? };
        Ok(Self { recordings, offsets })
    }

    /// From the start.
    pub fn play(&self) -> Result<(Playback, Cluster), ReadError> {
        let streams = self
            .recordings
            .iter()
            .map(|recording| Ok(Stream::start(recording.read()?)))
            .collect::<Result<_, ReadError>>()?;
        let analyses = self.recordings.iter().map(|recording| Analysis::new(&recording.header));
        Ok((Playback { streams }, Cluster::new(analyses.zip(self.offsets.iter().cloned()))))
    }
}

/// One recording, which a thread of its own unpacks ahead.
pub struct Stream {
    batches: mpsc::Receiver<(Vec<Record>, Option<Ending>)>,
    batch: std::vec::IntoIter<Record>,
    /// The first tick and the latest so far, by its own clock.
    pub span: Option<(Time, Time)>,
    pub events: u64,
    pub ending: Option<Ending>,
}

impl Stream {
    fn start(mut reader: Reader) -> Self {
        let (sender, batches) = mpsc::sync_channel(4);
        thread::spawn(move || {
            // State can be large, so a batch ends with it.
            let mut next_batch = || {
                let mut batch = Vec::with_capacity(BATCH_RECORDS);
                for record in reader.by_ref().take(BATCH_RECORDS) {
                    if !matches!(batch.push_mut(record), record if record.is_event() || matches!(record, Record::Tick(_)))
                    {
                        break;
                    }
                }
                (batch, reader.ending)
            };
            while let (batch, ending) = next_batch()
                && sender.send((batch, ending)).is_ok()
                && ending.is_none()
            {}
        });
        Self { batches, batch: Vec::new().into_iter(), span: None, events: 0, ending: None }
    }

    /// The time up to which its next records reach, as far as is known. `None` if it has no more.
    fn next_time(&mut self) -> Option<Time> {
        while self.batch.len() == 0 {
            let (batch, ending) = self.batches.recv().ok()?;
            batch.iter().for_each(warm);
            (self.batch, self.ending) = (batch.into_iter(), ending);
        }
        let tick = self.batch.as_slice().iter().find_map(Record::tick);
        Some(tick.or(self.span.map(|(_, latest)| latest)).unwrap_or_default())
    }
}

/// Another CPU has written it. Fetched one after another, with no work between, the records' cache misses overlap.
fn warm(record: &Record) {
    if let Record::Packet(seen) = record {
        std::hint::black_box((
            seen.time,
            seen.packet,
            seen.conntrack,
            seen.counts,
            seen.frame,
            Arc::strong_count(seen),
        ));
    }
}

pub struct Playback {
    pub streams: Vec<Stream>,
}

impl Playback {
    /// Applies one node's records up to its next tick, unless that comes after `limit` on the common clock. Returns
    /// whether there were any.
    pub fn step(
        &mut self,
        cluster: &mut Cluster,
        limit: Time,
        mut watch: impl FnMut(usize, &Record, &Cluster),
    ) -> bool {
        let streams = self.streams.iter_mut().enumerate();
        let next = streams
            .filter_map(|(node, stream)| Some((cluster.members[node].offset.common(stream.next_time()?), node)))
            .min();
        let Some((time, node)) = next else {
            cluster.finish();
            return false;
        };
        let stream = &mut self.streams[node];
        while time <= limit
            && let Some(record) = stream.batch.next()
        {
            watch(node, &record, cluster);
            stream.events += u64::from(record.is_event());
            let tick = record.tick();
            cluster.apply(node, record);
            if let Some(time) = tick {
                stream.span = Some((stream.span.map_or(time, |(first, _)| first), time));
                break;
            }
        }
        time <= limit
    }
}
