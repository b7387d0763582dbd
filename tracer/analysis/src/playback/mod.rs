//! Feeds recordings to an analysis, several nodes' side by side.

mod alignment;
mod diff;
mod player;
mod report;
mod stream;

pub use alignment::line_up_live;
pub use diff::{Diff, Difference, NodeDiff, Part};
pub use player::{Move, Player, Position};
use podpath_model::{Filter, Record, Time};
use podpath_recording::{ReadError, Recording};
pub use report::{About, Report, Reported};
pub use stream::{Stream, StreamEnd};

use crate::{Analysis, ClockOffset, Cluster};

/// Recordings, lined up on a common clock.
pub struct Timeline {
    pub recordings: Vec<Recording>,
    /// The reader's own, which applies on top of the recordings'.
    pub filter: Filter,
    offsets: Vec<ClockOffset>,
}

impl Timeline {
    pub fn new(recordings: Vec<Recording>) -> Result<Self, ReadError> {
        let offsets =
            if recordings.len() == 1 { vec![ClockOffset::default()] } else { alignment::line_up(&recordings)? };
        Ok(Self { recordings, filter: Filter::default(), offsets })
    }

    /// Starts from the beginning, with a new analysis.
    pub fn play(&self) -> Result<(Playback, Cluster), ReadError> {
        let streams = self
            .recordings
            .iter()
            .map(|recording| Ok(Stream::start(recording.read()?)))
            .collect::<Result<_, ReadError>>()?;
        let analyses = self.recordings.iter().map(|recording| Analysis::new(&recording.header));
        let mut cluster = Cluster::new(analyses.zip(self.offsets.iter().cloned()));
        cluster.filter = self.filter.clone();
        Ok((Playback { streams }, cluster))
    }
}

pub struct Playback {
    pub streams: Vec<Stream>,
}

impl Playback {
    /// Call it after the last step. It fails if a recording was past one of the reader's limits.
    pub fn check(&self) -> Result<(), ReadError> {
        match self.streams.iter().find_map(|stream| stream.end?.refusal) {
            Some(refusal) => Err(refusal.into()),
            None => Ok(()),
        }
    }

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
        if self.check().is_err() {
            return false;
        }
        let Some((time, node)) = next else {
            cluster.finish();
            return false;
        };
        if time <= limit {
            self.streams[node].take_until_tick(|record| {
                watch(node, record, cluster);
                cluster.apply(node, record);
            });
        }
        time <= limit
    }
}
