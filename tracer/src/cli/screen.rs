//! Runs the TUI beside whatever feeds it.

use std::{
    env,
    io::{self, IsTerminal},
    ops::ControlFlow,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use podpath_view::{tui, tui::SharedState};
use ratatui::crossterm::terminal::disable_raw_mode;

use super::ticker::{Ticker, stop_if};

const CLOSING_TIME: Duration = Duration::from_secs(2);

pub fn is_available() -> bool {
    io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// `beat` feeds the desk. It is dropped before the screen is waited for, which a stalled terminal can make slow.
pub fn run(
    desk: SharedState,
    mut ticker: Ticker,
    duration: Option<Duration>,
    mut beat: impl FnMut(&Arc<Mutex<SharedState>>) -> Result<()>,
) -> Result<()> {
    let desk = Arc::new(Mutex::new(desk));
    let screen = thread::spawn({
        let desk = desk.clone();
        move || tui::run(&desk)
    });
    let fed = ticker.run(duration, || {
        // A terminal that has hung up is none any more, and need not have sent a signal.
        if screen.is_finished() || !io::stdout().is_terminal() {
            return Ok(ControlFlow::Break(()));
        }
        beat(&desk).and_then(|()| stop_if(false))
    });
    drop(beat);
    if let Ok(mut desk) = desk.lock() {
        desk.is_closing = true;
    }
    // Its thread never returns from a terminal that has stalled or hung up.
    ticker.run(Some(CLOSING_TIME), || stop_if(screen.is_finished() || !io::stdout().is_terminal()))?;
    if !screen.is_finished() {
        let _ = disable_raw_mode();
        return fed;
    }
    let shown = screen.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    fed.and(shown.context("cannot use the terminal; pipe the output for plain lines"))
}
