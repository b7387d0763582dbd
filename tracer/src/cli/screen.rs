//! Runs the TUI beside whatever feeds it. The TUI has a thread of its own, since a terminal can block for ever.

use std::{
    env,
    io::{self, IsTerminal},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use podpath_view::{tui, tui::SharedState};
use ratatui::crossterm::terminal::disable_raw_mode;
use tokio::{sync::watch, time::sleep};

use super::signals::{Ended, Signals};

/// How often the screen's requests are looked at.
pub const REQUEST_INTERVAL: Duration = Duration::from_millis(25);
const HANG_UP_CHECK_INTERVAL: Duration = Duration::from_millis(200);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn is_available() -> bool {
    io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|name| name != "dumb")
}

pub fn lock(shared: &Mutex<SharedState>) -> MutexGuard<'_, SharedState> {
    shared.lock().expect("the screen did not panic")
}

/// Runs until the user quits, `feed` ends, the time is up or a signal comes.
///
/// `feed` is dropped before the screen is waited for, so that a stalled terminal does not keep probes attached.
pub async fn run(
    shared: SharedState,
    signals: &mut Signals,
    duration: Option<Duration>,
    feed: impl AsyncFnOnce(&Mutex<SharedState>) -> Result<()>,
) -> Result<()> {
    let shared = Arc::new(Mutex::new(shared));
    // Nothing is sent. The channel closes when the thread ends, however it ends.
    let (is_showing, showing) = watch::channel(());
    let screen = thread::spawn({
        let shared = shared.clone();
        move || {
            let _showing = showing;
            tui::run(&shared)
        }
    });
    let gone = async || {
        tokio::select! {
            () = is_showing.closed() => {}
            () = hang_up() => {}
        }
        Ok(())
    };
    let feeding = async {
        tokio::select! {
            biased;
            result = gone() => result,
            result = feed(&shared) => result,
        }
    };
    let fed = signals.run(duration, feeding).await.map(drop);

    if let Ok(mut shared) = shared.lock() {
        shared.is_closing = true;
    }
    // The thread never returns from a terminal that has stalled or hung up.
    let closed = signals.run(Some(CLOSE_TIMEOUT), gone()).await?;
    if !matches!(closed, Ended::Finished(())) || !is_showing.is_closed() {
        let _ = disable_raw_mode();
        return fed;
    }
    let shown = screen.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    fed.and(shown.context("cannot use the terminal; pipe the output for plain lines"))
}

/// A terminal that has hung up stops being a terminal, and need not send a signal.
async fn hang_up() {
    while io::stdout().is_terminal() {
        sleep(HANG_UP_CHECK_INTERVAL).await;
    }
}
