//! Styles, and what becomes of them on a plainer terminal.
//!
//! Only the terminal's own foreground, red, green and magenta are used, which read well on light and dark alike. Each
//! colour goes with a word or a sign that says the same.

use std::env;

use ratatui::{
    buffer::Buffer,
    style::{Color, Style},
    text::{Line, Span},
};

use crate::{sheet, sheet::Tone};

#[derive(Clone, Copy)]
pub struct Theme {
    pub has_colour: bool,
    pub has_unicode: bool,
}

impl Theme {
    pub fn from_environment() -> Self {
        let given = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(given).unwrap_or_default();
        Self {
            has_colour: given("NO_COLOR").is_none(),
            has_unicode: locale.to_lowercase().replace('-', "").contains("utf8"),
        }
    }

    pub(super) fn apply(self, buffer: &mut Buffer) {
        for cell in &mut buffer.content {
            if !self.has_colour {
                cell.fg = Color::Reset;
            }
            if !self.has_unicode && !cell.symbol().is_ascii() {
                cell.set_char(in_ascii(cell.symbol()));
            }
        }
    }
}

fn in_ascii(symbol: &str) -> char {
    match symbol {
        "─" => '-',
        "━" => '=',
        "│" => '|',

        "▸" => '>',
        "▾" => 'v',
        "✗" => 'X',
        "≠" => '!',
        "●" => 'O',
        "○" => 'o',
        "…" => '~',
        "µ" => 'u',
        "·" | "▁" | "▂" => '.',
        "▃" | "▄" => ':',
        "▅" | "▆" => '|',
        _ => '?',
    }
}

pub fn style(tone: Tone) -> Style {
    match tone {
        Tone::Plain => Style::new(),
        Tone::Faint => Style::new().dim(),
        Tone::Strong => Style::new().bold(),
        Tone::Good => Style::new().fg(Color::Green),
        Tone::Doubtful => Style::new().fg(Color::Magenta).bold(),
        Tone::Bad => Style::new().fg(Color::Red).bold(),
        Tone::Selected => Style::new().reversed(),
    }
}

pub fn styled(line: sheet::Line) -> Line<'static> {
    line.into_iter().map(|(tone, text)| Span::styled(text, style(tone))).collect()
}
