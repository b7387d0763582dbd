//! Styles, and what a terminal without colour or Unicode gets instead.
//!
//! Only the terminal's own foreground, red, green and magenta are used, which read well on light and dark backgrounds.
//! Each colour comes with a word or a symbol that says the same.

use std::env;

use ratatui::{
    buffer::Buffer,
    style::{Color, Style},
    text::{Line, Span},
};

use crate::{
    clean,
    sheet::{self, Tone},
};

#[derive(Clone, Copy)]
pub struct Theme {
    pub has_colour: bool,
    pub has_unicode: bool,
}

impl Theme {
    pub fn from_environment() -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let has_unicode = match ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable) {
            Some(locale) => locale.to_lowercase().replace('-', "").contains("utf8"),
            // Windows has no locale variables, and its console takes Unicode.
            None => cfg!(windows),
        };
        Self { has_colour: variable("NO_COLOR").is_none(), has_unicode }
    }

    /// Takes out of a finished frame what the terminal cannot show, so that no pane has to know about it.
    pub(super) fn apply(self, buffer: &mut Buffer) {
        for cell in &mut buffer.content {
            if !self.has_colour {
                cell.fg = Color::Reset;
            }
            if !self.has_unicode && !cell.symbol().is_ascii() {
                cell.set_char(to_ascii(cell.symbol()));
            }
        }
    }
}

fn to_ascii(symbol: &str) -> char {
    match symbol {
        "─" => '-',
        "━" => '=',
        "│" => '|',
        "┃" => '#',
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
        "▅" | "▆" | "▇" => '|',
        "█" => '#',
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
        // The reset gives a selected row one colour from end to end.
        Tone::Selected => Style::reset().reversed(),
    }
}

/// Panes make all their text with this, so a name from outside cannot act on the terminal.
pub fn span(tone: Tone, text: impl AsRef<str>) -> Span<'static> {
    Span::styled(clean(text.as_ref()).into_owned(), style(tone))
}

pub fn line(line: sheet::Line) -> Line<'static> {
    line.into_iter().map(|(tone, text)| span(tone, text)).collect()
}

pub fn lines(lines: Vec<sheet::Line>) -> Vec<Line<'static>> {
    lines.into_iter().map(line).collect()
}

/// Wraps prose without breaking a name or an address.
pub fn wrapped(tone: Tone, text: &str, width: usize) -> Vec<Line<'static>> {
    sheet::wrap(text, width).into_iter().map(|text| span(tone, text).into()).collect()
}
