//! A packet's path as a chain of labelled points.
//!
//! ```text
//! pod ──────▸ veth ──────────▸ DNAT ──────────▸ route ▸ ENI ─✗ network
//! shop/cart   eni3f1c9a2b7d0   10.0.2.20:8080   main    eth0   no reply
//! ```

use std::{ops::RangeInclusive, time::Duration};

use podpath_analysis::flow::Direction;
use ratatui::text::{Line, Span};
use textwrap::core::display_width;

use crate::{
    path_nodes::{PathNode, PathNodeKind},
    sheet::Tone,
    tui::{
        format::{duration, elide},
        theme::span,
    },
};

/// The shortest arrow, with the spaces around it.
const MIN_ARROW_WIDTH: usize = 4;
/// Between one name and the next.
const GAP: usize = 2;
/// Long names are cut to a width in this range. They are cut short only if that keeps the diagram on one row.
const NAME_WIDTHS: RangeInclusive<usize> = 19..=30;

#[derive(Clone, Copy)]
pub struct Diagram {
    pub width: usize,
    /// Adds a third line, with addresses and the time at each point.
    pub with_notes: bool,
    /// The index of the hop whose point is highlighted.
    pub selected_hop: Option<usize>,
}

impl Diagram {
    /// The lines of the request's diagram, and of the reply's if there is one.
    pub fn lines(self, nodes: &[PathNode]) -> Vec<Vec<Line<'static>>> {
        let has_reply = nodes.iter().any(|node| node.direction == Direction::Reply);
        let diagram = |nodes: &[PathNode]| match nodes[0].direction {
            _ if !has_reply => self.one_direction("", nodes),
            Direction::Request => self.one_direction("request ", nodes),
            Direction::Reply => self.one_direction("reply   ", nodes),
        };
        by_direction(nodes).map(diagram).collect()
    }

    fn one_direction(self, label: &str, nodes: &[PathNode]) -> Vec<Line<'static>> {
        let room = self.width.saturating_sub(label.len());
        let fits = |&name_width: &usize| {
            nodes.iter().map(|node| self.node_width(node, name_width)).sum::<usize>() <= room + GAP
        };
        let name_width = NAME_WIDTHS.rev().find(fits).unwrap_or(*NAME_WIDTHS.end());

        let margin = || Line::from(" ".repeat(label.len()));
        let mut rows = Vec::new();
        let mut row = [span(Tone::Faint, label).into(), margin(), margin()];
        let mut used = 0;
        for (index, node) in nodes.iter().enumerate() {
            let next = nodes.get(index + 1);
            let width = self.node_width(node, name_width);
            let needed = if next.is_some() { width } else { width - GAP };
            if used > 0 && used + needed > room {
                rows.push(std::mem::replace(&mut row, [margin(), margin(), margin()]));
                used = 0;
            }
            self.push_node(node, next, width, &mut row);
            used += width;
        }
        rows.push(row);
        let has_notes = self.with_notes && nodes.iter().any(|node| !note(node).is_empty());
        if has_notes {
            rows.into_iter().map(Vec::from).collect::<Vec<_>>().join(&Line::default())
        } else {
            rows.into_iter().flat_map(|[kinds, names, _]| [kinds, names]).collect()
        }
    }

    /// Including the arrow or gap that follows it.
    fn node_width(self, node: &PathNode, name_width: usize) -> usize {
        let note_width = if self.with_notes { display_width(&note(node)) } else { 0 };
        let text_width = display_width(&node.name).min(name_width).max(note_width);
        (text_width + GAP).max(node.kind.label().len() + MIN_ARROW_WIDTH)
    }

    fn push_node(self, node: &PathNode, next: Option<&PathNode>, width: usize, row: &mut [Line<'static>; 3]) {
        let [kinds, names, notes] = row;
        let tone = |usual| if node.is_death { Tone::Bad } else { usual };
        let is_selected = self.selected_hop == Some(node.hop) && node.kind != PathNodeKind::Untraced;
        let kind = node.kind.label();
        kinds.push_span(span(if is_selected { Tone::Selected } else { tone(Tone::Strong) }, kind));
        if let Some(next) = next {
            // The arrow also has a space on each side, and a head.
            kinds.push_span(span(Tone::Faint, format!(" {}", "─".repeat(width - kind.len() - 3))));
            kinds.push_span(if next.is_death { span(Tone::Bad, "✗ ") } else { span(Tone::Faint, "▸ ") });
        }
        names.push_span(cell(tone(Tone::Plain), &node.name, width));
        notes.push_span(cell(Tone::Faint, &note(node), width));
    }
}

/// The request's nodes, and then the reply's.
pub fn by_direction(nodes: &[PathNode]) -> impl Iterator<Item = &[PathNode]> {
    nodes.chunk_by(|before, after| before.direction == after.direction)
}

fn cell(tone: Tone, text: &str, width: usize) -> Span<'static> {
    let text = elide(text, width - GAP);
    span(tone, format!("{text}{}", " ".repeat(width - display_width(&text))))
}

fn note(node: &PathNode) -> String {
    let mut parts: Vec<String> = node.address.iter().cloned().collect();
    if let Some(microseconds @ 1..) = node.microseconds
        && node.kind != PathNodeKind::Pod
    {
        parts.push(format!("+{}", duration(Duration::from_micros(microseconds))));
    }
    parts.join(" ")
}
