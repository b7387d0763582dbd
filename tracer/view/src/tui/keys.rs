//! What each key does.

use podpath_analysis::playback::Move;
use podpath_model::Protocol;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{
    Request, Screen,
    rows::{Grouping, State},
    tab::Tab,
    widgets::Viewport,
};
use crate::sheet::Tone;

const MAX_SEARCH_LENGTH: usize = 200;
const PAGE: isize = 10;
/// Further than any list is long.
const TO_THE_END: isize = isize::MAX / 2;

/// What has to happen after a key.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// More keys can be handled before the next frame.
    Key,
    /// The next key may depend on what this one has selected, so a frame comes first.
    Refresh,
    Quit,
}

impl Screen {
    pub fn press(&mut self, key: KeyEvent) -> Next {
        if !self.is_why_running {
            self.notice = None;
        }
        let code = match key.code {
            KeyCode::Char(letter) if key.modifiers.contains(KeyModifiers::CONTROL) => match letter {
                'c' => return Next::Quit,
                'h' => KeyCode::Backspace,
                'f' | 'd' => KeyCode::PageDown,
                'b' | 'u' => KeyCode::PageUp,
                _ => return Next::Key,
            },
            code => code,
        };
        if self.is_typing {
            self.edit_search(code);
            return Next::Refresh;
        }
        if self.replay.is_some()
            && let Some(movement) = replay_move(code)
        {
            self.requests.push(Request::Move(movement));
            return Next::Key;
        }
        match code {
            KeyCode::Char('q') => return Next::Quit,
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::PageDown => self.step(PAGE),
            KeyCode::PageUp => self.step(-PAGE),
            KeyCode::End | KeyCode::Char('G') => self.step(TO_THE_END),
            KeyCode::Home | KeyCode::Char('g') => self.step(-TO_THE_END),
            KeyCode::Right | KeyCode::Char('l') if self.tab == Tab::Path => self.step(1),
            KeyCode::Left | KeyCode::Char('h') if self.tab == Tab::Path => self.step(-1),
            KeyCode::Right | KeyCode::Char('l') => self.set_group_open(true),
            KeyCode::Left | KeyCode::Char('h') => self.set_group_open(false),
            KeyCode::Enter => self.enter(),
            KeyCode::Esc => self.escape(),
            KeyCode::Tab => self.go_to(self.tab.next()),
            KeyCode::BackTab => self.go_to(self.tab.previous()),
            KeyCode::Char(digit) if let Some(tab) = Tab::for_digit(digit) => self.go_to(tab),
            KeyCode::Char('?') | KeyCode::F(1) => self.show_help(!self.shows_help),
            KeyCode::Char('/') => {
                self.go_to(Tab::Flows);
                self.is_typing = true;
            }
            KeyCode::Char('s') => self.sort_by_next_column(),
            KeyCode::Char('b') => self.use_next_grouping(),
            KeyCode::Char('d') if self.tab == Tab::Flows => self.dismiss(),
            KeyCode::Char('a') => self.path.toggle_all_hops(),
            KeyCode::Char(' ' | 'p') => self.is_paused = !self.is_paused,
            KeyCode::Char('w') => self.run_why(),
            KeyCode::Char('S') if self.replay.is_none() => self.requests.push(Request::Save),
            _ => return Next::Key,
        }
        Next::Refresh
    }

    fn edit_search(&mut self, code: KeyCode) {
        let mut search = self.rows.search().to_owned();
        match code {
            KeyCode::Char(letter) if search.len() < MAX_SEARCH_LENGTH => search.push(letter),
            KeyCode::Backspace => self.is_typing = search.pop().is_some(),
            KeyCode::Esc => {
                self.is_typing = false;
                search.clear();
            }
            KeyCode::Enter | KeyCode::Down | KeyCode::Up | KeyCode::Tab => {
                self.is_typing = false;
                return;
            }
            _ => return,
        }
        if search != self.rows.search() {
            self.rows.set_search(search);
        }
        self.cursor.follow_top();
    }

    fn step(&mut self, rows: isize) {
        match self.tab {
            Tab::Flows if !self.shows_help => self.cursor.step(rows),
            Tab::Path if !self.shows_help => self.path.step(rows),
            _ => self.page_viewport.scroll(rows),
        }
    }

    fn enter(&mut self) {
        match (self.tab, &self.selected) {
            _ if self.shows_help => self.show_help(false),
            (Tab::Flows, Some(selected)) if selected.summary.flows > 1 => {
                self.set_group_open(!self.rows.is_open(selected.row.group));
            }
            (Tab::Flows, _) => self.go_to(Tab::Path),
            (Tab::Path, _) => self.path.set_evidence_open(!self.path.is_evidence_open()),
            _ => {}
        }
    }

    fn escape(&mut self) {
        let is_in_group = self.selected.as_ref().is_some_and(|selected| selected.row.member.is_some());
        match self.tab {
            _ if self.shows_help => self.show_help(false),
            Tab::Path if self.path.is_evidence_open() => self.path.set_evidence_open(false),
            Tab::Flows if is_in_group => self.set_group_open(false),
            Tab::Flows => self.edit_search(KeyCode::Esc),
            _ => self.go_to(Tab::Flows),
        }
    }

    fn show_help(&mut self, shows_help: bool) {
        self.shows_help = shows_help;
        self.page_viewport = Viewport::default();
    }

    fn set_group_open(&mut self, is_open: bool) {
        if self.tab == Tab::Flows
            && let Some(selected) = &self.selected
        {
            self.cursor.follow(&self.rows, selected.row);
            self.rows.set_open(selected.row.group, is_open);
        }
    }

    fn sort_by_next_column(&mut self) {
        let order = self.rows.order().next();
        self.rows.set_order(order);
        self.notify(Tone::Strong, format!("Sorted by {}, with failing flows first", order.name()));
    }

    fn use_next_grouping(&mut self) {
        let grouping = self.rows.grouping().next();
        self.rows.set_grouping(grouping);
        let text = match grouping {
            Grouping::Workload => "Grouped by cause and workload",
            Grouping::Culprit => "Grouped by cause and culprit",
            Grouping::Service => "Grouped by Service",
            Grouping::Pod => "Grouped by pod",
            Grouping::None => "Not grouped",
        };
        self.notify(Tone::Strong, text);
    }

    fn dismiss(&mut self) {
        let Some(row) = self.selected.as_ref().map(|selected| selected.summary).filter(|row| row.state.is_troubled())
        else {
            return self.notify(Tone::Doubtful, "Only a row that has failed can be dismissed");
        };
        self.rows.toggle_dismissed(&row);
        if row.state != State::Dismissed {
            self.cursor.follow_top();
            self.notify(Tone::Strong, "Dismissed. The row is now at the end of the table, where d brings it back");
        }
    }

    fn run_why(&mut self) {
        if self.is_why_running {
            return;
        }
        if self.replay.is_some() {
            return self.notify(Tone::Doubtful, "`why` needs a live node, and this is a recording");
        }
        match self.selected.as_ref().and_then(|selected| selected.tuple) {
            None => self.notify(Tone::Doubtful, "Select a flow first"),
            Some(tuple) if tuple.protocol == Protocol::Icmp => {
                self.notify(Tone::Doubtful, "`why` makes TCP and UDP connections, and this flow is a ping");
            }
            Some(tuple) if !tuple.protocol.has_ports() => {
                self.notify(
                    Tone::Doubtful,
                    format!("`why` makes TCP and UDP connections, and this is {}", tuple.protocol),
                );
            }
            Some(tuple) => {
                self.requests.push(Request::Why(tuple));
                self.is_why_running = true;
                self.notify(Tone::Strong, format!("`why` is connecting from {} to {}…", tuple.src.address, tuple.dst));
            }
        }
    }
}

fn replay_move(code: KeyCode) -> Option<Move> {
    Some(match code {
        KeyCode::Char(' ' | 'p') => Move::PlayOrPause,
        KeyCode::Left => Move::Seek { seconds: -5 },
        KeyCode::Right => Move::Seek { seconds: 5 },
        KeyCode::Char('[') => Move::Seek { seconds: -60 },
        KeyCode::Char(']') => Move::Seek { seconds: 60 },
        KeyCode::Char('<') => Move::Seek { seconds: i64::MIN },
        KeyCode::Char('>') => Move::Seek { seconds: i64::MAX },
        KeyCode::Char(sign @ (',' | '.')) => Move::Step { forward: sign == '.' },
        KeyCode::Char(letter @ ('N' | 'n')) => Move::Finding { forward: letter == 'n' },
        KeyCode::Char('+' | '=') => Move::Faster,
        KeyCode::Char('-') => Move::Slower,
        _ => return None,
    })
}
