//! The bottom lines: what is traced, what cannot be seen, and the keys.

use ratatui::{
    style::Style,
    text::{Line, Span},
};

use super::style;
use crate::{
    diagnose::Analysis,
    flow::{Flow, Health},
    view::{
        clean,
        sheet::{self, Tone},
    },
};

const KEYS: &str = "j/k move  Enter details  q quit ";

pub fn lines(analysis: &Analysis, flows: &[&Flow], filter: &str, width: u16) -> Vec<Line<'static>> {
    let state = &analysis.state;
    let failing = flows.partition_point(|flow| flow.health() == Health::Failing);
    let filter = if filter.is_empty() { "all traffic" } else { filter };
    let facts = clean(&format!(" {}  {failing} of {} failing  {filter}", state.name, flows.len())).into_owned();
    let gap = usize::from(width).saturating_sub(Span::raw(&facts).width() + KEYS.len()).max(2);
    let bar = Line::styled(format!("{facts}{}{KEYS}", " ".repeat(gap)), Style::new().reversed());

    let notes = sheet::coverage_notes(&state.coverage.missing, state.lost_events).join("; ");
    let tone = if state.lost_events > 0 { Tone::Doubtful } else { Tone::Faint };
    let notes = (!notes.is_empty()).then(|| Line::styled(clean(&notes).into_owned(), style(tone)));
    notes.into_iter().chain([bar]).collect()
}
