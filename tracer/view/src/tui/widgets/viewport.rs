//! Which part of a long list or page is on the screen.

use std::ops::Range;

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    widgets::{Scrollbar, ScrollbarOrientation, ScrollbarState, StatefulWidget},
};

use crate::{sheet::Tone, tui::theme::style};

#[derive(Default)]
pub struct Viewport {
    first: usize,
    height: usize,
    total: usize,
}

impl Viewport {
    /// The columns that a scrollbar and the gap before it take.
    pub const SCROLLBAR_WIDTH: u16 = 2;

    pub fn scroll(&mut self, lines: isize) {
        self.first = self.first.saturating_add_signed(lines);
    }

    /// Returns the visible lines, after making sure that they do not run past the end.
    pub fn fit(&mut self, total: usize, height: u16) -> Range<usize> {
        self.total = total;
        self.height = total.min(height.into());
        self.first = self.first.min(total - self.height);
        self.first..self.first + self.height
    }

    /// The same, after scrolling as little as it takes to show `selected`.
    pub fn reveal(&mut self, selected: usize, total: usize, height: u16) -> Range<usize> {
        let lowest_first = selected.saturating_sub(height.saturating_sub(1).into());
        self.first = self.first.clamp(lowest_first, selected);
        self.fit(total, height)
    }

    pub fn overflows(&self) -> bool {
        self.total > self.height
    }

    /// Draws a scrollbar at the right edge if some lines are hidden, and returns the area that is left for the lines.
    /// The scrollbar starts below the `header` lines, which do not scroll.
    pub fn render_scrollbar(&self, header: u16, area: Rect, buffer: &mut Buffer) -> Rect {
        if !self.overflows() {
            return area;
        }
        let [content, edge] =
            Layout::horizontal([Constraint::Fill(1), Constraint::Length(Self::SCROLLBAR_WIDTH)]).areas(area);
        let [_, track] = Layout::vertical([Constraint::Length(header), Constraint::Fill(1)]).areas(edge);
        // ratatui's content length is the number of positions that can be scrolled to.
        let mut state =
            ScrollbarState::new(self.total - self.height + 1).position(self.first).viewport_content_length(self.height);
        Scrollbar::new(ScrollbarOrientation::VerticalRight)
            .begin_symbol(None)
            .end_symbol(None)
            .track_symbol(Some("│"))
            .track_style(style(Tone::Faint))
            .thumb_symbol("┃")
            .render(track, buffer, &mut state);
        content
    }
}
