//! Plays recordings at a pace, and goes to any moment in them.

use std::time::Duration;

use podpath_model::Time;
use podpath_recording::{Ending, ReadError};

use super::{Playback, Timeline};
use crate::Cluster;

const MAX_SPEED: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    PlayOrPause,
    /// To the next or the previous packets.
    Step {
        forward: bool,
    },
    /// To the next or the previous finding.
    Finding {
        forward: bool,
    },
    Seek {
        seconds: i64,
    },
    Faster,
    Slower,
}

/// Where the player is. Times are on the common clock.
#[derive(Clone, Debug, Default)]
pub struct Position {
    pub start: Time,
    pub now: Time,
    pub end: Time,
    pub is_playing: bool,
    pub speed: u32,
    pub findings: Vec<Time>,
    pub endings: Vec<Ending>,
}

pub struct Player {
    timeline: Timeline,
    playback: Playback,
    pub position: Position,
    /// The ticks at which a flow changed.
    steps: Vec<Time>,
}

impl Player {
    /// It starts paused: at the end, or at the last finding if no flow is failing by then.
    pub fn open(timeline: Timeline) -> Result<(Self, Cluster), ReadError> {
        let (mut playback, mut cluster) = timeline.play()?;
        let mut position = Position { speed: 1, ..Position::default() };
        let mut steps = Vec::new();
        let mut has_more = true;
        while has_more {
            has_more = playback.step(&mut cluster, Time(u64::MAX), |_, _, _| {});
            if !cluster.take_news().is_empty() {
                position.findings.push(cluster.now);
            }
            if cluster.take_touched().is_none_or(|touched| !touched.is_empty()) {
                steps.push(cluster.now);
            }
        }
        playback.check()?;
        position.start = steps.first().copied().unwrap_or_default();
        position.now = cluster.now;
        position.end = cluster.now;
        position.endings = playback.streams.iter().filter_map(|stream| Some(stream.end?.ending)).collect();
        let is_failing = cluster.listed_flows().any(|(_, flow)| flow.active_failure().is_some());
        let time = position.findings.last().copied().filter(|_| !is_failing).unwrap_or(position.end);
        let mut player = Self { timeline, playback, position, steps };
        player.go_to(time, &mut cluster)?;
        cluster.forget_touched();
        Ok((player, cluster))
    }

    /// Plays on by this much real time, unless it is paused.
    pub fn pass(&mut self, time: Duration, cluster: &mut Cluster) -> Result<(), ReadError> {
        if self.position.is_playing {
            self.go_to(self.position.now + time * self.position.speed, cluster)
        } else {
            Ok(())
        }
    }

    pub fn make(&mut self, motion: Move, cluster: &mut Cluster) -> Result<(), ReadError> {
        let Position { start, now, end, is_playing, speed, findings, .. } = &mut self.position;
        let neighbour = |marks: &[Time], forward: bool| match forward {
            true => marks.iter().find(|&mark| mark > now).unwrap_or(end).to_owned(),
            false => marks.iter().rfind(|&mark| mark < now).unwrap_or(start).to_owned(),
        };
        let time = match motion {
            Move::PlayOrPause if now == end => *start,
            Move::Step { forward } => neighbour(&self.steps, forward),
            Move::Finding { forward } => neighbour(findings, forward),
            Move::Seek { seconds } => now.shifted(seconds.saturating_mul(1_000_000_000)),
            Move::PlayOrPause | Move::Faster | Move::Slower => *now,
        };
        match motion {
            Move::PlayOrPause => *is_playing ^= true,
            Move::Step { .. } | Move::Finding { .. } => *is_playing = false,
            Move::Faster => *speed = (*speed * 2).min(MAX_SPEED),
            Move::Slower => *speed = (*speed / 2).max(1),
            Move::Seek { .. } => {}
        }
        self.go_to(time, cluster)
    }

    /// An analysis cannot go back, so an earlier moment is reached from the start.
    fn go_to(&mut self, time: Time, cluster: &mut Cluster) -> Result<(), ReadError> {
        let time = time.clamp(self.position.start, self.position.end);
        if time < self.position.now {
            // The old readers count against the memory limit until they are gone.
            self.playback.streams.clear();
            (self.playback, *cluster) = self.timeline.play()?;
        }
        while self.playback.step(cluster, time, |_, _, _| {}) {
            cluster.take_news();
        }
        self.playback.check()?;
        self.position.now = time;
        self.position.is_playing &= time < self.position.end;
        Ok(())
    }
}
