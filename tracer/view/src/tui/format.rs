//! Shortens text and numbers to fit a cell.

use std::time::Duration;

use ratatui::text::Line;
use textwrap::core::display_width;

/// How much of the end of a name is kept at most.
const NAME_TAIL: usize = 6;

/// Cuts `text` to at most `width` columns, and marks the cut. A name keeps its end, where pods and ports differ.
pub fn elide(text: &str, width: usize) -> String {
    if display_width(text) <= width {
        return text.to_owned();
    }
    let Some(room) = width.checked_sub(1) else { return String::new() };
    let tail_width = if text.contains(' ') { 0 } else { (room / 3).min(NAME_TAIL) };
    let head: String = take_columns(text.chars(), room - tail_width).into_iter().collect();
    let tail: String = take_columns(text.chars().rev(), tail_width).into_iter().rev().collect();
    format!("{head}…{tail}")
}

fn take_columns(characters: impl Iterator<Item = char>, width: usize) -> Vec<char> {
    let mut used = 0;
    characters
        .take_while(|character| {
            used += display_width(character.encode_utf8(&mut [0; 4]));
            used <= width
        })
        .collect()
}

pub fn elide_line(mut line: Line<'static>, width: u16) -> Line<'static> {
    let mut room = usize::from(width);
    for span in &mut line.spans {
        let full_width = span.width();
        span.content = elide(&span.content, room).into();
        room = room.saturating_sub(full_width);
    }
    line
}

/// A number in at most four characters, such as `9999`, `12k` or `1.5M`.
pub fn number(value: u64) -> String {
    const UNITS: [(f64, char); 6] = [(1e18, 'E'), (1e15, 'P'), (1e12, 'T'), (1e9, 'G'), (1e6, 'M'), (1e3, 'k')];
    // The margin keeps 999,700 from being rounded to "1000k".
    match UNITS.into_iter().find(|(size, _)| value as f64 >= size * 0.9995) {
        Some((size, prefix)) if value > 9999 => {
            let scaled = value as f64 / size;
            let decimals = usize::from(scaled < 9.95);
            format!("{scaled:.decimals$}{prefix}")
        }
        _ => value.to_string(),
    }
}

pub fn duration(time: Duration) -> String {
    match time.as_micros() {
        micros @ ..1000 => format!("{micros}µs"),
        1000..10_000 => format!("{:.1}ms", time.as_secs_f64() * 1e3),
        10_000..1_000_000 => format!("{}ms", time.as_millis()),
        1_000_000..10_000_000 => format!("{:.1}s", time.as_secs_f64()),
        _ => whole_seconds(time),
    }
}

/// How long ago something was. Counters are read every second, so a shorter time is still going on.
pub fn age(time: Duration) -> String {
    if time < Duration::from_secs(3) { "now".to_owned() } else { whole_seconds(time) }
}

pub fn whole_seconds(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds => format!("{}m", seconds / 60),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_name_keeps_its_end_and_a_sentence_its_start() {
        assert_eq!(elide("shop/orders-5d8f7c9b6-x2k4p:8080", 20), "shop/orders-5…p:8080");
        assert_eq!(elide("empty route table", 12), "empty route…");
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn text_fits_its_cell(text in "[a-z /:é漢]{0,30}", width in 0..20usize) {
            let elided = elide(&text, width);
            prop_assert!(display_width(&elided) <= width);
            prop_assert_eq!(elided == text, display_width(&text) <= width);
        }

        #[test]
        fn a_number_fits_its_cell(value: u64, shift in 0..64u32) {
            prop_assert!(number(value >> shift).len() <= 4);
        }
    }
}
