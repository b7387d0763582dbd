//! Headings, paragraphs and tables that scroll as one page.

use ratatui::{
    buffer::Buffer,
    layout::Rect,
    text::{Line, Span},
    widgets::{Paragraph, StatefulWidget, Widget},
};

use super::{Grid, Viewport, cells, render_title};
use crate::{sheet::Tone, tui::theme::span};

/// Prose is hard to read in longer lines.
pub const MAX_TEXT_WIDTH: u16 = 130;
/// Room for "observed" or "inferred", and a gap.
const ENTRY_LABEL_WIDTH: usize = 10;

enum Part {
    Heading(Line<'static>),
    Text(Vec<Line<'static>>),
    Grid(Grid),
}

impl Part {
    fn height(&self) -> usize {
        match self {
            Self::Heading(_) => 1,
            Self::Text(lines) => lines.len(),
            Self::Grid(grid) => grid.height(),
        }
    }
}

pub struct Page {
    /// The width that is left beside a scrollbar.
    width: u16,
    parts: Vec<Part>,
}

impl Page {
    pub fn new(area: Rect) -> Self {
        Self { width: area.width.saturating_sub(Viewport::SCROLLBAR_WIDTH), parts: Vec::new() }
    }

    /// The width to wrap prose to.
    pub fn text_width(&self) -> usize {
        self.width.min(MAX_TEXT_WIDTH).into()
    }

    /// Starts a section. A blank line separates it from the one before.
    pub fn heading(&mut self, title: &str) {
        self.gap();
        self.parts.push(Part::Heading(span(Tone::Strong, title).into()));
    }

    /// Adds lines directly below the last part.
    pub fn text(&mut self, lines: Vec<Line<'static>>) {
        self.parts.push(Part::Text(fold(lines, self.width)));
    }

    /// Adds lines after a blank line, or nothing if there are none.
    pub fn paragraph(&mut self, lines: Vec<Line<'static>>) {
        if !lines.is_empty() {
            self.gap();
            self.text(lines);
        }
    }

    /// Adds a short label, and text that wraps beside it.
    pub fn entry(&mut self, label_tone: Tone, label: &str, text: &str) {
        let line = Line::from(vec![span(label_tone, format!("{label:ENTRY_LABEL_WIDTH$}")), span(Tone::Plain, text)]);
        self.parts.push(Part::Text(fold(vec![line], cells(self.text_width()))));
    }

    pub fn grid(&mut self, grid: Grid) {
        self.parts.push(Part::Grid(grid));
    }

    fn gap(&mut self) {
        if !self.parts.is_empty() {
            self.parts.push(Part::Text(vec![Line::default()]));
        }
    }
}

impl StatefulWidget for Page {
    type State = Viewport;

    fn render(self, area: Rect, buffer: &mut Buffer, viewport: &mut Viewport) {
        let visible = viewport.fit(self.parts.iter().map(Part::height).sum(), area.height);
        let area = viewport.render_scrollbar(0, area, buffer);
        let mut top = 0;
        for part in self.parts {
            let bottom = top + part.height();
            let shown = top.max(visible.start)..bottom.min(visible.end);
            if !shown.is_empty() {
                let hidden_above = shown.start - top;
                let part_area =
                    Rect { y: area.y + cells(shown.start - visible.start), height: cells(shown.len()), ..area };
                match part {
                    Part::Heading(title) => _ = render_title(title, "", part_area, buffer),
                    Part::Text(lines) => {
                        Paragraph::new(lines).scroll((cells(hidden_above), 0)).render(part_area, buffer)
                    }
                    // A table's header stays in sight while its rows scroll under it.
                    Part::Grid(grid) => grid.render(hidden_above, part_area, buffer),
                }
            }
            top = bottom;
        }
    }
}

/// Continues each line that is too wide on further lines, under its last span. A command that was cut off at the edge
/// of the screen would look complete, and do something else.
pub fn fold(lines: Vec<Line<'static>>, width: u16) -> Vec<Line<'static>> {
    let width = usize::from(width);
    let mut folded = Vec::new();
    for mut line in lines {
        let indent = line.width() - line.spans.last().map_or(0, Span::width);
        if line.width() <= width || indent >= width {
            folded.push(line);
            continue;
        }
        let Some(last) = line.spans.pop() else { continue };
        let options = textwrap::Options::new(width - indent).word_splitter(textwrap::WordSplitter::NoHyphenation);
        for piece in textwrap::wrap(&last.content, options) {
            line.push_span(Span::styled(piece.into_owned(), last.style));
            folded.push(std::mem::replace(&mut line, Line::from(" ".repeat(indent))));
        }
    }
    folded
}
