//! The building blocks that panes share, made from ratatui's widgets.

mod diagram;
mod grid;
mod page;
mod viewport;

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    style::Style,
    text::Line,
    widgets::{Block, Borders, Widget},
};

pub use self::{
    diagram::{Diagram, by_direction},
    grid::{Column, Grid},
    page::{MAX_TEXT_WIDTH, Page, fold},
    viewport::Viewport,
};
use super::{
    format::elide_line,
    theme::{span, style},
};
use crate::sheet::Tone;

/// Draws a line across the top of `area`, with `title` at its left and `note` at its right, and returns the area below.
/// Panes have no side borders, so a command can be selected and copied.
pub fn render_title(title: Line<'static>, note: &str, area: Rect, buffer: &mut Buffer) -> Rect {
    let mut title_line = Line::from(span(Tone::Faint, "── "));
    title_line.extend(title.spans);
    title_line.push_span(" ");
    let note = span(Tone::Faint, if note.is_empty() { String::new() } else { format!(" {note} ──") });
    let block = Block::new()
        .borders(Borders::TOP)
        .border_style(style(Tone::Faint))
        .title_style(Style::reset())
        .title(elide_line(title_line, area.width.saturating_sub(cells(note.width()))))
        .title(note.into_right_aligned_line());
    let below = block.inner(area);
    block.render(area, buffer);
    below
}

/// Draws `right` at the right edge of `area`, and returns what remains to its left.
pub fn render_at_right(right: Line, area: Rect, buffer: &mut Buffer) -> Rect {
    let [left_area, right_area] =
        Layout::horizontal([Constraint::Fill(1), Constraint::Length(cells(right.width()))]).spacing(1).areas(area);
    right.render(right_area, buffer);
    left_area
}

/// A width or height as ratatui takes it.
pub fn cells(count: usize) -> u16 {
    count.try_into().unwrap_or(u16::MAX)
}
