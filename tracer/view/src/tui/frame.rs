//! Puts the panes together into one frame.

use ratatui::{Frame, text::Text};

use super::{
    Screen, compare, finding, grid, help,
    screen::{TABS, Tab},
    table::Table,
    theme,
};
use crate::{
    clean, sheet,
    sheet::{Line, Tone},
};

/// Prose is hard to read in longer lines.
const MAX_PROSE_WIDTH: usize = 130;
/// A title, the figures, a picture, a summary and a fix.
const DETAIL_HEIGHT: usize = 14;

impl Screen {
    pub fn draw(&mut self, frame: &mut Frame) {
        let (width, height) = (usize::from(frame.area().width), usize::from(frame.area().height));
        self.width = width;
        let foot: Vec<_> = self
            .status
            .transport(width)
            .into_iter()
            .chain([self.status.line(&self.board.search, width), self.keys(width)])
            .collect();
        let room = height.saturating_sub(1 + foot.len());
        let mut body = self.body(width, room);
        body.resize(room, Vec::new());
        let lines = [vec![self.heading(width)], body, foot].concat();
        frame.render_widget(lines.into_iter().map(theme::styled).collect::<Text>(), frame.area());
        self.theme.apply(frame.buffer_mut());
    }

    fn heading(&self, width: usize) -> Line {
        // The brackets say which is open where no style gets through.
        let tab = |tab: Tab| {
            if tab == self.tab && !self.is_helping {
                (Tone::Selected, format!("[{tab:?}]"))
            } else {
                (Tone::Plain, format!(" {tab:?} "))
            }
        };
        let mut left: Line = TABS.map(tab).into();
        left.extend([(Tone::Strong, format!("  {}", self.status.nodes)), (Tone::Plain, " ".to_owned())]);
        let (flows, failing) = (self.listing.flows, self.listing.failing);
        let right = vec![
            (Tone::Doubtful, if self.is_paused { " PAUSED " } else { "" }.to_owned()),
            (if failing > 0 { Tone::Bad } else { Tone::Good }, format!(" {failing} failing")),
            (Tone::Plain, format!(" of {flows}")),
        ];
        grid::spread(left, " ", right, width)
    }

    fn keys(&self, width: usize) -> Line {
        if self.is_typing {
            return vec![
                (Tone::Strong, format!("/{}", clean(&self.board.search))),
                (Tone::Selected, " ".to_owned()),
                (Tone::Faint, "  Enter keeps it, Esc clears it".to_owned()),
            ];
        }
        if let Some((tone, text)) = &self.notice {
            return vec![(*tone, grid::fit(&clean(text), width))];
        }
        let of_tab: &[_] = match self.tab {
            _ if self.is_helping => &[("Esc", "back")],
            Tab::Flows => &[("Enter", "open"), ("Tab", "next"), ("/", "search")],
            Tab::Path => &[("j/k", "hop"), ("Enter", "evidence"), ("a", "all hops"), ("Esc", "back")],
            _ => &[("j/k", "scroll"), ("Tab", "next"), ("Esc", "back")],
        };
        let of_source: &[_] = match self.status.position {
            Some(_) => &[("Space", "play"), (",/.", "step"), ("Left/Right", "seek"), ("n", "finding")],
            None => &[("w", "why"), ("p", "pause")],
        };
        let more: &[_] = if self.tab == Tab::Flows { &[("s", "sort"), ("b", "group")] } else { &[] };
        let hint =
            |&(key, meaning): &(&str, &str)| [(Tone::Strong, key.to_owned()), (Tone::Faint, format!(" {meaning}  "))];
        let mut right: Line = [("?", "help"), ("q", "quit")].iter().flat_map(hint).collect();
        right[3].1 = " quit".to_owned();
        let mut left = Line::new();
        for hint in [of_tab, of_source, more].concat().iter().map(hint) {
            if grid::width(&left) + grid::width(&hint.to_vec()) + grid::width(&right) <= width {
                left.extend(hint);
            }
        }
        grid::spread(left, " ", right, width)
    }

    fn body(&mut self, width: usize, height: usize) -> Vec<Line> {
        let prose = width.min(MAX_PROSE_WIDTH);
        let (title, lines) = match (self.tab, self.finding()) {
            _ if self.is_helping => (None, help::lines(&self.status, prose)),
            (Tab::Node, _) => {
                (None, self.node_lines.iter().map(|line| grid::spread(line.clone(), " ", Vec::new(), width)).collect())
            }
            (Tab::Flows, _) if self.selected.is_some() => return self.flows(width, height),
            (Tab::Flows, _) | (_, None) => return self.emptiness(width, height),
            (tab, Some(own)) => {
                let lines = match (tab, self.selected.as_ref().and_then(|selected| selected.counterpart.as_ref())) {
                    (Tab::Path, _) => self.path.lines(&own, width, height.saturating_sub(1)),
                    (Tab::Compare, Some(other)) if other.verdict.is_failure() => compare::lines(other, &own, prose),
                    (Tab::Compare, Some(other)) => compare::lines(&own, other, prose),
                    (Tab::Compare, None) => compare::without_counterpart(&own, prose),
                    _ => finding::whole(&own, prose),
                };
                (Some(finding::title(&own, width)), lines)
            }
        };
        let room = height.saturating_sub(title.iter().len());
        self.scroll = self.scroll.min(lines.len().saturating_sub(room));
        let hint = if self.tab == Tab::Path && !self.path.is_open && !self.is_helping {
            "Enter shows more"
        } else {
            "j scrolls to more"
        };
        title.into_iter().chain(clip(lines.into_iter().skip(self.scroll).collect(), room, hint)).collect()
    }

    fn flows(&mut self, width: usize, height: usize) -> Vec<Line> {
        let count = self.listing.rows.len();
        let rows = count.min(height.saturating_sub(1 + DETAIL_HEIGHT.max(height * 2 / 5)).max(3));
        self.first_visible =
            self.first_visible.clamp(self.cursor.row.saturating_sub(rows - 1), self.cursor.row).min(count - rows);
        let table = Table { board: &self.board, listing: &self.listing, now: &self.now };
        let mut lines = table.lines(self.first_visible..self.first_visible + rows, self.cursor.row, width);
        // A few more flows then push nothing down.
        lines.resize(lines.len().max(height.saturating_sub(DETAIL_HEIGHT).min(height / 5 + 1)), Vec::new());
        let Some((selected, own)) = self.selected.as_ref().zip(self.finding()) else { return lines };
        let place = if count > rows { format!(" row {} of {count} ─", self.cursor.row + 1) } else { String::new() };
        lines.push(
            [finding::title(&own, width.saturating_sub(place.chars().count())), vec![(Tone::Faint, place)]].concat(),
        );
        let room = height.saturating_sub(lines.len());
        lines.extend(clip(
            finding::brief(&own, &self.listing.totals(&self.board, selected.row), width, room),
            room,
            "3 shows the whole finding",
        ));
        lines
    }

    /// Says why there is nothing to show.
    fn emptiness(&self, width: usize, height: usize) -> Vec<Line> {
        let (filter, hidden) = (&self.status.filter, self.board.entries.len());
        let which =
            if filter == "all traffic" { "has crossed this node".to_owned() } else { format!("has matched {filter}") };
        let texts = match &self.status.position {
            _ if self.selected.is_some() => ["That flow has expired during the pause.".to_owned(), "p goes on.".to_owned()],
            _ if hidden > 0 => [format!("None of the {hidden} flows matches /{}.", self.board.search), "Esc clears the search.".to_owned()],
            _ if self.is_paused => ["The table was paused before any packet came.".to_owned(), "p goes on.".to_owned()],
            Some(position) if position.now < position.end => [format!("No packet {which} by this time."), "Space plays, and n goes to the next finding.".to_owned()],
            Some(_) => [format!("No packet {which} in the recording's last minute."), "Space plays it from the start, and `podpath report` lists its findings.".to_owned()],
            None => [
                format!("No packet {which} in the last minute."),
                "A crashing pod may try only every few minutes. `podpath why POD TARGET` tries a connection from it now.".to_owned(),
            ],
        };
        let paragraph = |(text, tone): (&String, Tone)| {
            let centred = move |line: String| vec![(tone, format!("{line:^width$}"))];
            sheet::wrap(text, width.min(64)).into_iter().map(centred).chain([Vec::new()])
        };
        vec![Vec::new(); height / 3]
            .into_iter()
            .chain(texts.iter().zip([Tone::Strong, Tone::Plain]).flat_map(paragraph))
            .collect()
    }
}

/// Text that does not fit says so on its last line.
fn clip(mut lines: Vec<Line>, height: usize, hint: &str) -> Vec<Line> {
    if lines.len() > height {
        lines.truncate(height.saturating_sub(1));
        lines.push(vec![(Tone::Faint, format!("… {hint}"))]);
    }
    lines
}
