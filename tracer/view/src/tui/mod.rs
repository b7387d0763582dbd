//! The full-screen view, of live flows or of recordings.
//!
//! It runs on a thread of its own, and holds the desk only while it takes what a frame needs, so a slow terminal never
//! stalls capture.

mod board;
mod compare;
mod cursor;
mod finding;
mod frame;
mod grid;
mod groups;
mod help;
mod keys;
mod listing;
mod node;
mod path;
mod picture;
mod screen;
mod status;
mod table;
mod theme;

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use podpath_analysis::{
    Cluster, Finding,
    playback::{Move, Position},
};
use podpath_model::Tuple;
use ratatui::crossterm::event::{self, Event, KeyEventKind};

pub use self::{keys::Next, screen::Screen, theme::Theme};

const FRAME_INTERVAL: Duration = Duration::from_millis(250);
/// Long enough for a request to have been carried out.
const FRAME_INTERVAL_AFTER_KEY: Duration = Duration::from_millis(50);

/// What the screen shares with the thread that feeds it.
pub struct SharedState {
    pub cluster: Cluster,
    /// If the records come from recordings.
    pub position: Option<Position>,
    pub requests: Vec<Request>,
    pub replies: Vec<Reply>,
    pub is_closing: bool,
}

impl SharedState {
    pub fn new(cluster: Cluster, position: Option<Position>) -> Self {
        Self { cluster, position, requests: Vec::new(), replies: Vec::new(), is_closing: false }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    /// Make a connection like this one, and explain it.
    Why(Tuple),
    Save,
    Move(Move),
}

#[derive(Clone)]
pub enum Reply {
    Answer(Arc<Finding>),
    Done(String),
    Failed(String),
}

/// Runs until the user quits or the desk closes. The terminal is restored then, and after a panic of any thread.
pub fn run(desk: &Mutex<SharedState>) -> io::Result<()> {
    let mut terminal = ratatui::try_init()?;
    let mut screen = Screen::new(Theme::from_environment());
    let mut show = || {
        let mut interval = FRAME_INTERVAL;
        while let Ok(mut desk) = desk.lock()
            && !desk.is_closing
        {
            screen.refresh(&mut desk);
            drop(desk);
            terminal.draw(|frame| screen.draw(frame))?;
            // Keys that have queued up share a frame, unless one depends on what the one before has selected.
            let mut wait = std::mem::replace(&mut interval, FRAME_INTERVAL);
            while event::poll(std::mem::take(&mut wait))? {
                interval = FRAME_INTERVAL_AFTER_KEY;
                match event::read()? {
                    Event::Key(key) if key.kind != KeyEventKind::Release => match screen.press(key) {
                        Next::Quit => return Ok(()),
                        Next::Refresh => break,
                        Next::Key => {}
                    },
                    _ => {}
                }
            }
        }
        Ok(())
    };
    let result = show();
    // Dropping it would print an error to a terminal that may be gone, which panics.
    let _ = terminal.show_cursor();
    std::mem::forget(terminal);
    ratatui::try_restore().and(result).or_else(|error| if is_hang_up(&error) { Ok(()) } else { Err(error) })
}

fn is_hang_up(error: &io::Error) -> bool {
    error.raw_os_error() == Some(5)
}

#[cfg(test)]
mod tests;
