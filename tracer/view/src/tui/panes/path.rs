//! The Path tab: a diagram, the list of hops, and the evidence for the selected hop.

use std::time::Duration;

use podpath_analysis::{Finding, Hop, HopStep, Verdict, flow::Direction};
use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    text::{Line, Span},
    widgets::{Paragraph, StatefulWidget, Widget},
};

use super::{finding, hop_details};
use crate::{
    path_nodes::{PathNode, path_nodes},
    sheet::Tone,
    tui::{
        format::duration,
        theme::span,
        widgets::{Column, Diagram, Grid, Viewport, by_direction, cells, render_title},
    },
    words,
};

/// The list of hops leaves this much for the evidence, or half of the room if that is less.
const EVIDENCE_HEIGHT: u16 = 8;
/// The diagram shows both directions and its notes only if this many hops still fit below it.
const ENOUGH_HOPS: usize = 12;

#[derive(Default)]
pub struct PathPane {
    /// A position among the listed hops. `None` selects the hop where the packet died, or else the first.
    selected: Option<usize>,
    /// Also lists the netfilter hooks that accepted the packet, and a pod's own routing.
    lists_all_hops: bool,
    /// The evidence fills the pane, and the keys scroll it.
    is_evidence_open: bool,
    list_viewport: Viewport,
    evidence_viewport: Viewport,
}

impl PathPane {
    pub fn is_evidence_open(&self) -> bool {
        self.is_evidence_open
    }

    pub fn set_evidence_open(&mut self, is_open: bool) {
        self.is_evidence_open = is_open;
        self.evidence_viewport = Viewport::default();
    }

    pub fn toggle_all_hops(&mut self) {
        self.lists_all_hops = !self.lists_all_hops;
        self.reset_selection();
    }

    pub fn reset_selection(&mut self) {
        self.selected = None;
    }

    pub fn step(&mut self, lines: isize) {
        if self.is_evidence_open {
            self.evidence_viewport.scroll(lines);
        } else if let Some(selected) = &mut self.selected {
            *selected = selected.saturating_add_signed(lines);
        }
    }

    pub fn render(&mut self, finding: &Finding, area: Rect, buffer: &mut Buffer) {
        let nodes = path_nodes(finding);
        let death = nodes.iter().find(|node| node.is_death).map(|node| node.hop);
        let listed: Vec<_> = (finding.hops.iter().enumerate())
            .filter(|(_, hop)| self.lists_all_hops || !hop.is_minor)
            .map(|(index, hop)| ListedHop { index, hop, is_death: death == Some(index) })
            .collect();
        let Some(last) = listed.len().checked_sub(1) else {
            // No packet was seen, so the finding is all there is to show.
            return finding::page(finding, area).render(area, buffer, &mut self.evidence_viewport);
        };
        let position = self.selected.or(listed.iter().position(|hop| hop.is_death)).unwrap_or(0).min(last);
        self.selected = Some(position);
        let selected = &listed[position];

        let diagram = diagram(&nodes, selected, listed.len(), area);
        let [diagram_area, below] =
            Layout::vertical([Constraint::Length(cells(diagram.len() + 1)), Constraint::Fill(1)]).areas(area);
        let most_hops = below.height - EVIDENCE_HEIGHT.min(below.height / 2);
        let list_height = if self.is_evidence_open { 1 } else { cells(listed.len()).min(most_hops) };
        let [list_area, evidence_area] =
            Layout::vertical([Constraint::Length(list_height), Constraint::Fill(1)]).areas(below);

        Paragraph::new(diagram).render(diagram_area, buffer);
        self.render_list(finding.verdict, &listed, position, list_area, buffer);
        let title = span(Tone::Strong, format!("Hop {} of {}", position + 1, listed.len()));
        let evidence_area = render_title(title.into(), "", evidence_area, buffer);
        let evidence = hop_details::page(finding, selected.hop, selected.is_death, evidence_area);
        evidence.render(evidence_area, buffer, &mut self.evidence_viewport);
    }

    fn render_list(
        &mut self,
        verdict: Verdict,
        listed: &[ListedHop],
        selected: usize,
        area: Rect,
        buffer: &mut Buffer,
    ) {
        let first_visible = self.list_viewport.reveal(selected, listed.len(), area.height).start;
        let rows = listed.iter().enumerate().map(|(position, hop)| {
            let previous = listed[..position].last().map(|previous| previous.hop);
            let previous = previous.filter(|previous| previous.direction == hop.hop.direction);
            let is_new_place = previous.is_none_or(|previous| previous.name != hop.hop.name);
            hop.cells(verdict, previous.is_none(), is_new_place || position == first_visible)
        });
        let columns = [
            Column::whole(""),
            Column::name(""),
            Column::whole(""),
            Column::number(""),
            Column::name("").head_start(24),
        ];
        let area = if self.is_evidence_open { area } else { self.list_viewport.render_scrollbar(0, area, buffer) };
        Grid::new(columns, rows.collect()).select(selected).render(first_visible, area, buffer);
    }
}

struct ListedHop<'a> {
    /// Among all of the finding's hops.
    index: usize,
    hop: &'a Hop,
    is_death: bool,
}

impl ListedHop<'_> {
    /// `is_first` is set for the first hop of the request and of the reply, which show the packet's addresses.
    fn cells(&self, verdict: Verdict, is_first: bool, shows_place: bool) -> Vec<Span<'static>> {
        let hop = self.hop;
        let (label, lines) = words::describe_hop(hop);
        let text = match &hop.step {
            HopStep::In { packet, .. } | HopStep::Out { packet, .. } if is_first => format!("{}  {packet}", lines[0]),
            HopStep::Out { .. } if self.is_death && verdict == Verdict::Lost => "out, and no reply came".to_owned(),
            HopStep::Route(route) => route.notable().last().map_or_else(|| words::route(route), words::table_tried),
            _ => lines.join("; "),
        };
        let (tone, symbol) = match hop.direction {
            _ if self.is_death => (Tone::Bad, "✗"),
            _ if hop.is_minor => (Tone::Faint, "│"),
            Direction::Request => (Tone::Plain, "●"),
            Direction::Reply => (Tone::Plain, "○"),
        };
        let time = hop.microseconds.map(|time| format!("+{}", duration(Duration::from_micros(time))));
        vec![
            span(tone, symbol),
            span(tone, if shows_place { &hop.name } else { "" }),
            span(tone, label),
            span(Tone::Faint, time.unwrap_or_default()),
            span(tone, text),
        ]
    }
}

/// Both directions with their notes if there is room, and otherwise only the selected hop's direction.
fn diagram(nodes: &[PathNode], selected: &ListedHop, listed_hops: usize, area: Rect) -> Vec<Line<'static>> {
    // Several hops can share one point of the diagram.
    let selected_hop = nodes.iter().map(|node| node.hop).rfind(|&hop| hop <= selected.index);
    let lines = |nodes, with_notes| {
        Diagram { width: area.width.into(), with_notes, selected_hop }.lines(nodes).join(&Line::default())
    };
    let whole = lines(nodes, true);
    if whole.len() + 1 + listed_hops.min(ENOUGH_HOPS) + usize::from(EVIDENCE_HEIGHT) <= area.height.into() {
        return whole;
    }
    let own_direction = by_direction(nodes).find(|nodes| nodes[0].direction == selected.hop.direction);
    lines(own_direction.unwrap_or_default(), false)
}
