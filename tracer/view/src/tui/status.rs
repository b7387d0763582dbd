//! The lines at the bottom: what is traced, what cannot be seen, and where a replay stands.

use podpath_analysis::playback::Position;
use podpath_model::{MissingProbe, Time};
use podpath_recording::Ending;

use super::{SharedState, grid};
use crate::{
    clean,
    sheet::{Line, Tone},
};

/// Of all the nodes together.
#[derive(Default)]
pub struct Status {
    pub nodes: String,
    pub filter: String,
    pub missing: Vec<MissingProbe>,
    pub lost_events: u64,
    pub position: Option<Position>,
}

impl Status {
    pub fn of(desk: &SharedState) -> Self {
        let mut status = Self { position: desk.position.clone(), ..Self::default() };
        let (mut nodes, mut filters) = (Vec::new(), Vec::new());
        for analysis in desk.cluster.members.iter().map(|member| &member.analysis) {
            nodes.push(analysis.state.name.clone());
            filters.push(if analysis.probe_run.is_some() {
                "podpath why".to_owned()
            } else {
                analysis.filter.to_string()
            });
            status.lost_events = status.lost_events.saturating_add(analysis.state.lost_events);
            for missing in &analysis.state.coverage.missing {
                if status.missing.iter().all(|known| known.probe != missing.probe) {
                    status.missing.push(missing.clone());
                }
            }
        }
        filters.dedup();
        (status.nodes, status.filter) = (clean(&nodes.join("+")).into_owned(), clean(&filters.join("; ")).into_owned());
        status
    }

    /// The probes are counted where there is no room to name them.
    pub fn line(&self, search: &str, width: usize) -> Line {
        let mut left = vec![(Tone::Plain, format!("{}  ", self.filter))];
        left.extend((!search.is_empty()).then(|| (Tone::Strong, format!("/{}  ", clean(search)))));
        let lost = match self.lost_events {
            0 => (Tone::Faint, "0 events lost".to_owned()),
            events => (Tone::Bad, format!("{} EVENTS LOST", grid::number(events))),
        };
        let names: Vec<_> = self.missing.iter().map(|missing| missing.probe.id()).collect();
        let probes = match names.len() {
            0 => "all probes".to_owned(),
            _ if grid::width(&left) + names.join(", ").len() + lost.1.len() + 12 <= width => {
                format!("missing: {}", names.join(", "))
            }
            count => format!("{count} of the probes missing (?)"),
        };
        grid::spread(left, " ", vec![(Tone::Faint, format!("{probes} · ")), lost], width)
    }

    /// A bar from the start to the end, with a cross for each finding.
    pub fn transport(&self, width: usize) -> Option<Line> {
        let Position { start, now, end, is_playing, speed, findings, endings } = self.position.as_ref()?;
        let seconds = |time: &Time| time.since(*start).as_secs_f64();
        let state = if *is_playing { format!("playing {speed}x") } else { "paused".to_owned() };
        let left = (Tone::Strong, format!("{state:11} {:6.2} s ", seconds(now)));
        let flaw = endings.iter().find(|&&ending| ending != Ending::Whole);
        let flaw = flaw.map_or("", |&ending| if ending == Ending::Cut { ", cut off" } else { ", damaged" });
        let right = (Tone::Plain, format!(" {:.2} s{flaw}", seconds(end)));
        let length = width.saturating_sub(left.1.len() + right.1.len()).max(1);
        let cell_of =
            |time: &Time| ((seconds(time) / seconds(end).max(1e-3) * (length - 1) as f64) as usize).min(length - 1);
        let mut bar: Line = (0..length)
            .map(|cell| if cell < cell_of(now) { (Tone::Plain, "━") } else { (Tone::Faint, "─") })
            .map(|(tone, sign)| (tone, sign.to_owned()))
            .collect();
        findings.iter().for_each(|time| bar[cell_of(time)] = (Tone::Bad, "✗".to_owned()));
        bar[cell_of(now)] = (Tone::Strong, "●".to_owned());
        Some([vec![left], bar, vec![right]].concat())
    }
}
