//! What each key does.

use podpath_analysis::playback::Move;
use podpath_model::Protocol;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{
    Request, Screen,
    board::{Grouping, Order},
    screen::{TABS, Tab},
};
use crate::sheet::Tone;

const MAX_SEARCH: usize = 200;
const PAGE: isize = 10;
const FAR: isize = isize::MAX / 2;

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// More keys can be taken before the next frame.
    Key,
    Refresh,
    Quit,
}

fn after<T: Copy + PartialEq>(all: &[T], current: T, steps: usize) -> T {
    all[(all.iter().position(|&item| item == current).unwrap_or(0) + steps) % all.len()]
}

impl Screen {
    pub fn press(&mut self, key: KeyEvent) -> Next {
        self.notice.take_if(|_| !self.is_asking);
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
        if let Some(motion) = motion(code).filter(|_| self.status.position.is_some()) {
            self.requests.push(Request::Move(motion));
            return Next::Key;
        }
        match code {
            KeyCode::Char('q') => return Next::Quit,
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::PageDown => self.step(PAGE),
            KeyCode::PageUp => self.step(-PAGE),
            KeyCode::End | KeyCode::Char('G') => self.step(FAR),
            KeyCode::Home | KeyCode::Char('g') => self.step(-FAR),
            KeyCode::Right | KeyCode::Char('l') if self.tab == Tab::Path => self.step(1),
            KeyCode::Left | KeyCode::Char('h') if self.tab == Tab::Path => self.step(-1),
            KeyCode::Right | KeyCode::Char('l') => self.set_open(Some(true)),
            KeyCode::Left | KeyCode::Char('h') => self.set_open(Some(false)),
            KeyCode::Enter => self.enter(),
            KeyCode::Esc => self.escape(),
            KeyCode::Tab => self.go_to(after(&TABS, self.tab, 1)),
            KeyCode::BackTab => self.go_to(after(&TABS, self.tab, TABS.len() - 1)),
            KeyCode::Char(digit @ '1'..='5') => self.go_to(TABS[usize::from(digit as u8 - b'1')]),
            KeyCode::Char('?') | KeyCode::F(1) => (self.is_helping, self.scroll) = (!self.is_helping, 0),
            KeyCode::Char('/') => {
                self.go_to(Tab::Flows);
                self.is_typing = true;
            }
            KeyCode::Char('s') => self.sort(),
            KeyCode::Char('b') => self.group(),
            KeyCode::Char('a') => (self.path.with_minor, self.path.selected) = (!self.path.with_minor, None),
            KeyCode::Char(' ' | 'p') => self.is_paused ^= true,
            KeyCode::Char('w') => self.ask_why(),
            KeyCode::Char('S') if self.status.position.is_none() => self.requests.push(Request::Save),
            _ => return Next::Key,
        }
        Next::Refresh
    }

    fn edit_search(&mut self, code: KeyCode) {
        let search = &mut self.board.search;
        match code {
            KeyCode::Char(letter) if search.len() < MAX_SEARCH => search.push(letter),
            KeyCode::Backspace => self.is_typing = search.pop().is_some(),
            KeyCode::Esc => (self.is_typing, *search) = (false, String::new()),
            KeyCode::Enter | KeyCode::Down | KeyCode::Up | KeyCode::Tab => return self.is_typing = false,
            _ => return,
        }
        self.board.regroup();
        self.cursor.release();
    }

    fn step(&mut self, rows: isize) {
        match self.tab {
            Tab::Flows if !self.is_helping => self.cursor.step(rows),
            Tab::Path if !self.is_helping && !self.path.is_open => {
                self.path.selected = self.path.selected.map(|hop| hop.saturating_add_signed(rows))
            }
            _ => self.scroll = self.scroll.saturating_add_signed(rows),
        }
    }

    fn enter(&mut self) {
        let is_group =
            self.selected.as_ref().is_some_and(|selected| self.listing.totals(&self.board, selected.row).flows > 1);
        match self.tab {
            _ if self.is_helping => self.is_helping = false,
            Tab::Flows if is_group => self.set_open(None),
            Tab::Flows => self.go_to(Tab::Path),
            Tab::Path => (self.path.is_open, self.scroll) = (!self.path.is_open, 0),
            _ => {}
        }
    }

    fn escape(&mut self) {
        match self.tab {
            _ if self.is_helping => self.is_helping = false,
            Tab::Path if self.path.is_open => self.enter(),
            Tab::Flows if self.selected.as_ref().is_some_and(|selected| selected.row.member.is_some()) => {
                self.set_open(Some(false))
            }
            Tab::Flows => self.edit_search(KeyCode::Esc),
            _ => self.go_to(Tab::Flows),
        }
    }

    /// `None` opens a closed group, and closes an open one.
    fn set_open(&mut self, open: Option<bool>) {
        let Some(row) = self.selected.as_ref().map(|selected| selected.row).filter(|_| self.tab == Tab::Flows) else {
            return;
        };
        let key = self.board.groups.slots[row.group as usize].key;
        self.cursor.hold(&self.board, &self.listing, row);
        if open.unwrap_or(!self.open_groups.contains(&key)) {
            self.open_groups.insert(key)
        } else {
            self.open_groups.remove(&key)
        };
    }

    fn sort(&mut self) {
        use Order::*;
        self.board.order =
            after(&[Newest, Source, Destination, Packets, Bytes, Retransmissions, Handshake], self.board.order, 1);
        self.board.regroup();
        self.notice = Some((
            Tone::Strong,
            format!("Sorted by {}, with failing flows first", format!("{:?}", self.board.order).to_lowercase()),
        ));
    }

    fn group(&mut self) {
        self.board.grouping =
            after(&[Grouping::Cause, Grouping::Service, Grouping::Pod, Grouping::None], self.board.grouping, 1);
        self.board.regroup();
        self.open_groups.clear();
        let text = match self.board.grouping {
            Grouping::Cause => "Grouped by cause",
            Grouping::Service => "Grouped by Service",
            Grouping::Pod => "Grouped by pod",
            Grouping::None => "Not grouped",
        };
        self.notice = Some((Tone::Strong, text.to_owned()));
    }

    fn ask_why(&mut self) {
        let refusal = match self.selected.as_ref().and_then(|selected| selected.tuple) {
            _ if self.is_asking => return,
            _ if self.status.position.is_some() => "why needs the node, and this is a recording",
            None => "Select a flow first",
            Some(tuple) if tuple.protocol == Protocol::Icmp => "why makes TCP and UDP connections, and this is a ping",
            Some(tuple) => {
                self.requests.push(Request::Why(tuple));
                (self.is_asking, self.notice) = (
                    true,
                    Some((Tone::Strong, format!("why is connecting from {} to {}…", tuple.src.address, tuple.dst))),
                );
                return;
            }
        };
        self.notice = Some((Tone::Doubtful, refusal.to_owned()));
    }
}

fn motion(code: KeyCode) -> Option<Move> {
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
