//! Takes over the terminal, draws frames and reads keys.

use std::{io, sync::Mutex, time::Duration};

use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyEventKind},
};

use super::{Next, Screen, SharedState, Theme};

const FRAME_INTERVAL: Duration = Duration::from_millis(250);
/// The second frame after a key comes sooner, to show the result of any request that the key made.
const FRAME_INTERVAL_AFTER_KEY: Duration = Duration::from_millis(50);

/// Runs until the user quits or `is_closing` is set. The terminal is restored then, and after a panic of any thread.
pub fn run(shared: &Mutex<SharedState>) -> io::Result<()> {
    let mut terminal = ratatui::try_init()?;
    let result = show(&mut terminal, shared);
    // If this fails, dropping the terminal would print the error to a terminal that is gone, and that panics.
    let _ = terminal.show_cursor();
    std::mem::forget(terminal);
    match ratatui::try_restore().and(result) {
        Err(error) if is_hang_up(&error) => Ok(()),
        result => result,
    }
}

fn show(terminal: &mut DefaultTerminal, shared: &Mutex<SharedState>) -> io::Result<()> {
    let mut screen = Screen::new(Theme::from_environment());
    let mut interval = FRAME_INTERVAL;
    while let Ok(mut state) = shared.lock()
        && !state.is_closing
    {
        screen.refresh(&mut state);
        drop(state);
        terminal.draw(|frame| screen.draw(frame))?;

        let has_input = event::poll(interval)?;
        if has_input && handle_input(&mut screen)? == Next::Quit {
            break;
        }
        interval = if has_input { FRAME_INTERVAL_AFTER_KEY } else { FRAME_INTERVAL };
    }
    Ok(())
}

/// Handles the keys that have queued up, until one of them needs a frame.
fn handle_input(screen: &mut Screen) -> io::Result<Next> {
    while event::poll(Duration::ZERO)? {
        if let Event::Key(key) = event::read()?
            && key.kind != KeyEventKind::Release
            && let next @ (Next::Refresh | Next::Quit) = screen.press(key)
        {
            return Ok(next);
        }
    }
    Ok(Next::Refresh)
}

/// A terminal that has hung up, as when an SSH connection breaks, fails every call with EIO.
#[cfg(unix)]
fn is_hang_up(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EIO)
}

#[cfg(not(unix))]
fn is_hang_up(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}
