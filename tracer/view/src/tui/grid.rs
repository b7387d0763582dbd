//! Fits text and numbers into cells.

use std::time::Duration;

use textwrap::core::display_width;

use crate::sheet::{Line, Tone};

pub fn width(line: &Line) -> usize {
    line.iter().map(|(_, text)| display_width(text)).sum()
}

/// Exactly `width` columns. The end of a name is where pods and ports differ, so the cut is made before it.
pub fn fit(text: &str, width: usize) -> String {
    let own = display_width(text);
    if own <= width {
        return format!("{text}{}", " ".repeat(width - own));
    }
    let take = |characters: &mut dyn Iterator<Item = char>, mut room: usize| -> Vec<char> {
        let fits = |character: &char| {
            room.checked_sub(display_width(character.encode_utf8(&mut [0; 4]))).map(|left| room = left).is_some()
        };
        characters.take_while(fits).collect()
    };
    let Some(room) = width.checked_sub(1) else { return String::new() };
    let tail = if text.contains(' ') { 0 } else { (room / 3).min(6) };
    let (start, end) = (take(&mut text.chars(), room - tail), take(&mut text.chars().rev(), tail));
    fit(&start.into_iter().chain(['…']).chain(end.into_iter().rev()).collect::<String>(), width)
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

/// In at most four characters.
pub fn number(value: u64) -> String {
    let mut units = [(1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter();
    match units.find(|(size, _)| value as f64 >= size * 0.9995).filter(|_| value > 9999) {
        Some((size, letter)) if (value as f64) < size * 9.95 => format!("{:.1}{letter}", value as f64 / size),
        Some((size, letter)) => format!("{:.0}{letter}", value as f64 / size),
        None => value.to_string(),
    }
}

pub fn duration(time: Duration) -> String {
    match time.as_micros() {
        micros @ ..1000 => format!("{micros}µs"),
        1000..10_000 => format!("{:.1}ms", time.as_secs_f64() * 1e3),
        10_000..1_000_000 => format!("{}ms", time.as_millis()),
        1_000_000..10_000_000 => format!("{:.1}s", time.as_secs_f64()),
        10_000_000..120_000_000 => format!("{}s", time.as_secs()),
        _ => format!("{}m", time.as_secs() / 60),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn a_cell_has_its_width_whatever_it_holds(text in "[a-z /:é漢]{0,30}", width in 0..20usize, value in 0..u64::MAX >> 8, shift in 0..56u32) {
            prop_assert_eq!(display_width(&fit(&text, width)), width);
            prop_assert!(number(value >> shift).len() <= 4);
        }
    }
}
