//! A ratatui table whose columns are as wide as their text needs.

use std::ops::Range;

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Rect},
    text::{Line, Span},
    widgets::{HighlightSpacing, Row, StatefulWidget, Table, TableState},
};
use textwrap::core::display_width;

use super::cells;
use crate::{
    sheet::Tone,
    tui::{
        format::elide,
        theme::{span, style},
    },
};

/// A name that is cut shorter than this says nothing.
const MIN_NAME_WIDTH: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Whole,
    Number,
    Name,
}

#[derive(Clone)]
pub struct Column {
    title: String,
    kind: Kind,
    min_width: usize,
    head_start: usize,
}

impl Column {
    /// Text that is never cut.
    pub fn whole(title: impl Into<String>) -> Self {
        Self { title: title.into(), kind: Kind::Whole, min_width: 0, head_start: 0 }
    }

    /// Text that is never cut, and is aligned to the right.
    pub fn number(title: impl Into<String>) -> Self {
        Self { kind: Kind::Number, ..Self::whole(title) }
    }

    /// Text that is cut when the table is too wide. The widest such column is cut first.
    pub fn name(title: impl Into<String>) -> Self {
        Self { kind: Kind::Name, ..Self::whole(title) }
    }

    /// Keeps the columns to its right still while its text changes.
    pub fn min_width(self, min_width: usize) -> Self {
        Self { min_width, ..self }
    }

    /// Leaves it this much wider than the other columns that are cut.
    pub fn head_start(self, head_start: usize) -> Self {
        Self { head_start, ..self }
    }
}

pub struct Grid {
    columns: Vec<Column>,
    rows: Vec<Vec<Span<'static>>>,
    highlighted: Option<usize>,
    /// Stands before the highlighted row, for a terminal that ignores styles.
    mark: &'static str,
}

/// The widths of a grid's columns, and of the gap between them.
struct Widths {
    columns: Vec<usize>,
    gap: usize,
}

impl Grid {
    /// The grid has a header if any column has a title.
    pub fn new(columns: impl Into<Vec<Column>>, rows: Vec<Vec<Span<'static>>>) -> Self {
        Self { columns: columns.into(), rows, highlighted: None, mark: "" }
    }

    pub fn select(self, row: usize) -> Self {
        self.highlight(row, "> ")
    }

    pub fn highlight(self, row: usize, mark: &'static str) -> Self {
        Self { highlighted: Some(row), mark, ..self }
    }

    pub fn height(&self) -> usize {
        usize::from(self.has_header()) + self.rows.len()
    }

    /// Draws the header, and as many rows from `first_row` on as fit. All rows count towards the widths.
    pub fn render(&self, first_row: usize, area: Rect, buffer: &mut Buffer) {
        let widths = self.widths(area.width);
        let rows = self.rows.iter().skip(first_row).take(area.height.into()).map(|row| self.row(row, &widths));
        let mut table = Table::new(rows, widths.columns.iter().map(|&width| Constraint::Length(cells(width))))
            .column_spacing(cells(widths.gap))
            .highlight_symbol(self.mark)
            .highlight_spacing(HighlightSpacing::Always)
            .row_highlight_style(style(Tone::Selected));
        if self.has_header() {
            let titles: Vec<_> = self.columns.iter().map(|column| span(Tone::Strong, &column.title)).collect();
            table = table.header(self.row(&titles, &widths));
        }
        let highlighted = self.highlighted.and_then(|row| row.checked_sub(first_row));
        let highlighted = highlighted.filter(|&row| row + usize::from(self.has_header()) < area.height.into());
        table.render(area, buffer, &mut TableState::new().with_selected(highlighted));
    }

    /// Where [`Self::render`] puts the cells of a column, for a widget that is drawn over them.
    pub fn column_area(&self, column: usize, area: Rect) -> Rect {
        let Range { start, end } = self.extent(column, &self.widths(area.width));
        let header = u16::from(self.has_header());
        Rect::new(area.x.saturating_add(cells(start)), area.y + header, cells(end - start), area.height)
            .intersection(area)
    }

    fn has_header(&self) -> bool {
        self.columns.iter().any(|column| !column.title.is_empty())
    }

    fn row(&self, texts: &[Span<'static>], widths: &Widths) -> Row<'static> {
        let cell = |(index, text): (usize, &Span)| {
            let line = Line::from(Span::styled(elide(&text.content, widths.columns[index]), text.style));
            if self.columns[index].kind == Kind::Number { line.right_aligned() } else { line }
        };
        texts.iter().enumerate().map(cell).collect()
    }

    fn extent(&self, column: usize, widths: &Widths) -> Range<usize> {
        let start =
            display_width(self.mark) + widths.columns[..column].iter().map(|width| width + widths.gap).sum::<usize>();
        start..start + widths.columns[column]
    }

    fn widths(&self, available: u16) -> Widths {
        let needed = |(index, column): (usize, &Column)| {
            let widest = self.rows.iter().map(|row| row[index].width()).max().unwrap_or(0);
            widest.max(display_width(&column.title)).max(column.min_width).min(available.into())
        };
        let mut widths = Widths { columns: self.columns.iter().enumerate().map(needed).collect(), gap: 2 };
        let is_too_wide = |widths: &Widths| self.extent(self.columns.len() - 1, widths).end > available.into();
        if is_too_wide(&widths) {
            widths.gap = 1;
        }
        while is_too_wide(&widths) {
            let widest_name = (0..self.columns.len())
                .filter(|&index| self.columns[index].kind == Kind::Name && widths.columns[index] > MIN_NAME_WIDTH)
                .max_by_key(|&index| widths.columns[index].saturating_sub(self.columns[index].head_start));
            let Some(index) = widest_name else { break };
            widths.columns[index] -= 1;
        }
        widths
    }
}
