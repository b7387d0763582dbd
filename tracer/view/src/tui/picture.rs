//! A path as a line of stations.
//!
//! ```text
//! pod ──────▸ veth ──────────▸ DNAT ──────────▸ route ▸ ENI ─✗ beyond
//! shop/cart   eni3f1c9a2b7d0   10.0.2.20:8080   main    eth0   no reply
//! ```

use std::time::Duration;

use podpath_analysis::flow::Direction;
use textwrap::core::display_width;

use super::grid;
use crate::{
    path_nodes::PathNode,
    sheet::{Line, Tone},
};

/// The least that an arrow takes, with the spaces around it.
const ARROW: usize = 4;
const MAX_NAME: usize = 30;

#[derive(Clone, Copy, Default)]
pub struct Picture {
    pub width: usize,
    /// A third row has the pod's addresses and each station's time.
    pub with_notes: bool,
    pub selected_hop: Option<usize>,
}

fn note(station: &PathNode) -> String {
    let time = station
        .microseconds
        .filter(|&time| time > 0)
        .map(|time| format!("+{}", grid::duration(Duration::from_micros(time))));
    station
        .address
        .iter()
        .cloned()
        .chain(time.filter(|_| station.kind != crate::path_nodes::PathNodeKind::Pod))
        .collect::<Vec<_>>()
        .join(" ")
}

impl Picture {
    /// The request's picture, and the reply's if there is one.
    pub fn draw(self, stations: &[PathNode]) -> Vec<Vec<Line>> {
        let ways: Vec<_> = stations.chunk_by(|before, after| before.direction == after.direction).collect();
        let is_labelled = stations.iter().any(|station| station.direction == Direction::Reply);
        ways.into_iter().map(|way| self.way(way, is_labelled)).collect()
    }

    fn way(self, stations: &[PathNode], is_labelled: bool) -> Vec<Line> {
        let mut label = match stations[0].direction {
            _ if !is_labelled => "",
            Direction::Request => "request ",
            Direction::Reply => "reply   ",
        };
        let room = self.width.saturating_sub(label.len());
        let cell = |station: &PathNode, longest: usize| {
            let note = if self.with_notes { display_width(&note(station)) } else { 0 };
            (display_width(&station.name).min(longest).max(note) + 2).max(station.kind.label().len() + ARROW)
        };
        // Names are cut only where that keeps the picture on one row.
        let fits = |&longest: &usize| stations.iter().map(|station| cell(station, longest)).sum::<usize>() <= room + 2;
        let longest = (19..=MAX_NAME).rev().find(fits).unwrap_or(MAX_NAME);
        let widths: Vec<_> = stations.iter().map(|station| cell(station, longest)).collect();
        let (gutter, mut lines, mut start) = (" ".repeat(label.len()), Vec::new(), 0);
        while start < stations.len() {
            let mut rows: [Line; 3] = [std::mem::replace(&mut label, &gutter), &gutter, &gutter]
                .map(|text| vec![(Tone::Faint, text.to_owned())]);
            let mut used = 0;
            for (index, station) in stations.iter().enumerate().skip(start) {
                let (width, next) = (widths[index], stations.get(index + 1));
                if used > 0 && used + width > room + if next.is_none() { 2 } else { 0 } {
                    break;
                }
                (used, start) = (used + width, index + 1);
                self.station(station, next, width, &mut rows);
            }
            lines.extend(rows.into_iter().take(if self.with_notes { 3 } else { 2 }));
        }
        lines
    }

    fn station(self, station: &PathNode, next: Option<&PathNode>, width: usize, [top, middle, bottom]: &mut [Line; 3]) {
        let tone = |otherwise| if station.is_death { Tone::Bad } else { otherwise };
        let is_selected =
            self.selected_hop == Some(station.hop) && station.kind != crate::path_nodes::PathNodeKind::Untraced;
        top.push((if is_selected { Tone::Selected } else { tone(Tone::Strong) }, station.kind.label().to_owned()));
        if let Some(next) = next {
            top.push((Tone::Faint, format!(" {}", "─".repeat(width - station.kind.label().len() - 3))));
            top.push(if next.is_death { (Tone::Bad, "✗ ".to_owned()) } else { (Tone::Faint, "▸ ".to_owned()) });
        }
        middle.push((tone(Tone::Plain), grid::fit(&station.name, width - 2) + "  "));
        bottom.push((Tone::Faint, grid::fit(&note(station), width)));
    }
}
