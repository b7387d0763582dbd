//! The table of flows.

use std::cmp::Reverse;

use ratatui::{
    Frame,
    layout::{Constraint, Rect},
    style::Style,
    text::Line,
    widgets::{Cell, HighlightSpacing, Paragraph, Row, Table, TableState, Wrap},
};

use super::style;
use crate::{
    diagnose::{Analysis, destination_label, source_label},
    flow::{Flow, FlowId, Health},
    view::{clean, sheet::Tone},
};

/// Narrower screens leave out the backend and the bytes.
const WIDE: u16 = 110;

/// Failing flows first; within a kind, the newest.
pub fn sorted(analysis: &Analysis) -> Vec<&Flow> {
    let mut flows: Vec<_> = analysis.flows().collect();
    flows.sort_by_cached_key(|flow| (flow.health(), Reverse(flow.id)));
    flows
}

#[derive(Default)]
pub struct FlowTable {
    /// Until the user moves, the top row is selected, so that a new failure shows by itself.
    chosen: Option<FlowId>,
    pending_rows: isize,
    row: usize,
    first_visible: usize,
}

impl FlowTable {
    pub fn step(&mut self, rows: isize) {
        self.pending_rows = self.pending_rows.saturating_add(rows);
    }

    /// `hold` keeps the selection on its flow even if the user has not moved.
    pub fn select<'a>(&mut self, flows: &[&'a Flow], hold: bool) -> Option<&'a Flow> {
        let rows = std::mem::take(&mut self.pending_rows);
        let current = self.chosen.map_or(0, |id| flows.iter().position(|flow| flow.id == id).unwrap_or(self.row));
        self.row = current.saturating_add_signed(rows).min(flows.len().checked_sub(1)?);
        if rows != 0 || hold || self.chosen.is_some() {
            self.chosen = Some(flows[self.row].id);
        }
        Some(flows[self.row])
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, analysis: &Analysis, flows: &[&Flow]) {
        let visible = usize::from(area.height.saturating_sub(1)).max(1);
        self.first_visible = self
            .first_visible
            .clamp(self.row.saturating_sub(visible - 1), self.row)
            .min(flows.len().saturating_sub(visible));
        let is_wide = area.width >= WIDE;
        let columns = [
            ("STATE", Constraint::Length(9), true),
            ("SOURCE", Constraint::Fill(3), true),
            ("DESTINATION", Constraint::Fill(3), true),
            ("BACKEND", Constraint::Fill(3), is_wide),
            ("PROTO", Constraint::Length(5), true),
            ("PACKETS", Constraint::Length(7), true),
            ("BYTES", Constraint::Length(6), is_wide),
            ("CAUSE", Constraint::Length(19), true),
        ];
        let shown = |cells: [Cell<'static>; 8]| {
            Row::new(cells.into_iter().zip(columns).filter(|(_, column)| column.2).map(|(cell, _)| cell))
        };
        let rows = flows.iter().skip(self.first_visible).take(visible).map(|flow| shown(cells(analysis, flow)));
        let table = Table::new(rows, columns.iter().filter(|column| column.2).map(|column| column.1))
            .header(shown(columns.map(|column| column.0.into())).style(style(Tone::Strong)))
            .row_highlight_style(Style::new().reversed())
            .highlight_symbol("> ")
            .highlight_spacing(HighlightSpacing::Always);
        frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(self.row - self.first_visible));
    }
}

fn cells(analysis: &Analysis, flow: &Flow) -> [Cell<'static>; 8] {
    let finding = analysis.failure_of(flow.id);
    let (state, tone) = match (flow.health(), finding) {
        (Health::Failing, Some(finding)) => (finding.verdict.to_string(), Tone::of(finding.verdict)),
        (Health::Failing, None) => ("FAILING".to_owned(), Tone::Bad),
        (Health::Recovered, _) => ("recovered".to_owned(), Tone::Doubtful),
        (Health::Waiting, _) => ("waiting".to_owned(), Tone::Plain),
        (Health::Answered, _) => ("ok".to_owned(), Tone::Good),
        (Health::OneWay, _) => ("one-way".to_owned(), Tone::Plain),
        (Health::Closed, _) => ("closed".to_owned(), Tone::Faint),
    };
    let text = |text: String| Cell::from(clean(&text).into_owned());
    let number = |value| Cell::from(Line::from(abbreviated(value)).right_aligned());
    let backend = flow.backend.map(|backend| {
        flow.parties.backend.as_ref().map_or_else(|| backend.label(flow.tuple.protocol), ToString::to_string)
    });
    let (request, reply) = (flow.request.counts, flow.reply.counts);
    [
        Cell::from(state).style(style(tone)),
        text(source_label(&analysis.state, flow)),
        text(destination_label(flow)),
        text(backend.unwrap_or_default()),
        text(flow.tuple.protocol.to_string()),
        number(request.packets + reply.packets),
        number(request.bytes + reply.bytes),
        Cell::from(finding.map_or("", |finding| finding.cause.0)),
    ]
}

fn abbreviated(value: u64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let unit = units.into_iter().find(|(size, _)| value as f64 >= size * 10.0);
    unit.map_or_else(|| value.to_string(), |(size, letter)| format!("{:.0}{letter}", value as f64 / size))
}

pub fn draw_empty(frame: &mut Frame, area: Rect, filter: &str) {
    let which =
        if filter.is_empty() { "has crossed this node".to_owned() } else { format!("has matched {}", clean(filter)) };
    let text = format!(
        "\nNo packet {which} yet.\n\nA crashing pod may try only every few minutes. To try a connection from it now:\n\npodpath why POD TARGET"
    );
    frame.render_widget(Paragraph::new(text).centered().wrap(Wrap { trim: true }), area);
}
