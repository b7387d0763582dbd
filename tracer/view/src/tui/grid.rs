//! Aligns lines of text.

use textwrap::core::display_width;

use super::format::elide;
pub use super::format::{duration, number};
use crate::sheet::{Line, Tone};

pub fn width(line: &Line) -> usize {
    line.iter().map(|(_, text)| display_width(text)).sum()
}

/// Exactly `width` columns.
pub fn fit(text: &str, width: usize) -> String {
    let text = elide(text, width);
    format!("{text}{}", " ".repeat(width - display_width(&text)))
}

/// Lines whose cells are aligned in columns.
pub fn columns(rows: Vec<Line>) -> Vec<Line> {
    const MAX_WIDTH: usize = 44;
    let count = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widest = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|(_, text)| display_width(text))
            .max()
            .unwrap_or(0)
            .min(MAX_WIDTH)
    };
    let widths: Vec<_> = (0..count).map(widest).collect();
    let cell = |(column, (tone, text)): (usize, (Tone, String))| match widths[column] {
        width if column + 1 < count && width > 0 => (tone, fit(&text, width) + "  "),
        _ => (tone, text),
    };
    rows.into_iter().map(|row| row.into_iter().enumerate().map(cell).collect()).collect()
}

/// `left`, and `right` at the far end of the line, with `filler` between.
pub fn spread(mut left: Line, filler: &str, right: Line, total: usize) -> Line {
    let mut room = total.saturating_sub(width(&right));
    for (_, text) in &mut left {
        *text = fit(text, display_width(text).min(room));
        room -= display_width(text);
    }
    [left, vec![(Tone::Faint, filler.repeat(room))], right].concat()
}
