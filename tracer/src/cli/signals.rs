//! Ends a piece of work early, on a signal or when its time is up.

use std::{io, time::Duration};

use anyhow::{Result, bail};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC as Signal, ctrl_c};

/// Why [`Signals::run`] returned.
pub enum Ended<T> {
    Finished(T),
    TimeUp,
    Interrupted,
}

/// By default no signal is caught, so that each ends the process as usual.
#[derive(Default)]
pub struct Signals(Vec<Signal>);

impl Signals {
    /// From here on, a signal ends the work that is being run, and not the process.
    pub fn catch() -> io::Result<Self> {
        #[cfg(unix)]
        let signals =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()].map(signal);
        #[cfg(windows)]
        let signals = [ctrl_c()];
        signals.into_iter().collect::<io::Result<_>>().map(Self)
    }

    /// Runs `work` until it ends, the time is up or a signal comes.
    pub async fn run<T>(&mut self, limit: Option<Duration>, work: impl Future<Output = Result<T>>) -> Result<Ended<T>> {
        let next_signal = std::future::poll_fn(|context| {
            let has_come = self.0.iter_mut().any(|signal| signal.poll_recv(context).is_ready());
            if has_come { std::task::Poll::Ready(()) } else { std::task::Poll::Pending }
        });
        tokio::select! {
            biased;
            () = next_signal => Ok(Ended::Interrupted),
            () = tokio::time::sleep(limit.unwrap_or(Duration::MAX)) => Ok(Ended::TimeUp),
            result = work => result.map(Ended::Finished),
        }
    }

    /// Runs work that is of no use unless it finishes, so a signal is an error.
    pub async fn complete<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match self.run(None, work).await? {
            Ended::Finished(value) => Ok(value),
            Ended::TimeUp | Ended::Interrupted => bail!("interrupted"),
        }
    }
}
