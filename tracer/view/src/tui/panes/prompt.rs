//! The bottom line: the search being typed, a notice, or else the keys that apply.

use ratatui::text::{Line, Span};

use crate::{
    sheet::Tone,
    tui::{
        Screen,
        format::elide_line,
        tab::Tab,
        theme::{span, wrapped},
        widgets::fold,
    },
};

const MAX_NOTICE_LINES: usize = 4;

/// A key, and what it does.
type Hint = (&'static str, &'static str);

/// More than one line only for a long notice, such as an error or the path of a saved file.
pub fn lines(screen: &Screen, width: u16) -> Vec<Line<'static>> {
    if screen.is_typing {
        let search = Line::from(vec![
            span(Tone::Strong, format!("/{}", screen.rows.search())),
            span(Tone::Selected, " "),
            span(Tone::Faint, "  Enter keeps the search, Esc clears it"),
        ]);
        return vec![elide_line(search, width)];
    }
    match &screen.notice {
        Some(notice) => {
            let mut lines = fold(wrapped(notice.tone, &notice.text, width.into()), width);
            lines.truncate(MAX_NOTICE_LINES);
            lines
        }
        None => vec![key_hints(screen, width.into())],
    }
}

/// As many hints as fit, with help and quit always at the right edge.
fn key_hints(screen: &Screen, width: usize) -> Line<'static> {
    let for_tab: &[Hint] = match screen.tab {
        _ if screen.shows_help => &[("j/k", "scroll"), ("Esc", "back")],
        Tab::Flows => &[("Enter", "open"), ("Tab", "next"), ("/", "search")],
        Tab::Path if screen.path.is_evidence_open() => &[("j/k", "scroll"), ("Esc", "back")],
        Tab::Path => &[("j/k", "hop"), ("Enter", "evidence"), ("a", "all hops"), ("Esc", "back")],
        Tab::Finding | Tab::Compare | Tab::Node | Tab::Dns => &[("j/k", "scroll"), ("Tab", "next"), ("Esc", "back")],
        Tab::Time => &[("Tab", "next"), ("Esc", "back")],
    };
    let for_source: &[Hint] = match &screen.replay {
        Some(position) => {
            let space = if position.is_playing { "pause" } else { "play" };
            &[("Space", space), ("n", "finding"), (",/.", "step"), ("Left/Right", "seek")]
        }
        None => &[("w", "why"), ("p", if screen.is_paused { "resume" } else { "pause" })],
    };
    let for_table: &[Hint] = if screen.tab == Tab::Flows && !screen.shows_help {
        &[("d", "dismiss"), ("s", "sort"), ("b", "group")]
    } else {
        &[]
    };
    let for_live: &[Hint] = if screen.replay.is_none() { &[("S", "save")] } else { &[] };

    let mut last = [spans(("?", "help")), spans(("q", "quit"))].concat();
    last.pop();
    let room = width.saturating_sub(last.iter().map(Span::width).sum());
    let mut line = Line::default();
    for hint in [for_tab, for_source, for_table, for_live].concat().into_iter().map(spans) {
        if line.width() + hint.iter().map(Span::width).sum::<usize>() <= room {
            line.extend(hint);
        }
    }
    line.push_span(" ".repeat(room - line.width()));
    line.extend(last);
    line
}

fn spans((key, action): Hint) -> [Span<'static>; 3] {
    [span(Tone::Strong, key), span(Tone::Faint, format!(" {action}")), span(Tone::Plain, "  ")]
}
