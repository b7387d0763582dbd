//! The building blocks that panes share, made from ratatui's widgets.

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
    grid::{Column, Grid},
    page::{Page, fold},
    viewport::Viewport,
};
use super::{
    format::elide_line,
    theme::{span, style},
};
use crate::sheet::Tone;

/// A block with a titled line above it. It has no sides, so a command in it can be selected and copied.
pub fn titled_block(title: Line<'static>, width: u16) -> Block<'static> {
    let mut spans = vec![span(Tone::Faint, "── ")];
    spans.extend(title.spans);
    spans.push(span(Tone::Plain, " "));
    Block::new()
        .borders(Borders::TOP)
        .border_style(style(Tone::Faint))
        .title_style(Style::reset())
        .title(elide_line(spans.into(), width))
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
