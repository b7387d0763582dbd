//! The beat of a command that runs until it is told to stop.

use std::{ops::ControlFlow, thread, time::Duration};

use anyhow::{Result, ensure};
use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{Signal, SignalKind, signal},
    time::{self, MissedTickBehavior},
};

use super::session::POLL_INTERVAL;

pub struct Ticker {
    runtime: Runtime,
    signals: [Signal; 4],
}

impl Ticker {
    /// From here on, signals stop the beat and not the process.
    pub fn new() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
        let signals = runtime.block_on(async { kinds.map(|kind| signal(kind).expect("these signals can be caught")) });
        Ok(Self { runtime, signals })
    }

    /// Does `work` on a thread of its own, which a signal abandons.
    pub fn wait_for<T: Send + 'static>(&mut self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let worker = thread::spawn(work);
        self.run(None, || stop_if(worker.is_finished()))?;
        ensure!(worker.is_finished(), "interrupted");
        Ok(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }

    /// Calls `beat` until it breaks, the time is up or a signal comes.
    pub fn run(&mut self, duration: Option<Duration>, mut beat: impl FnMut() -> Result<ControlFlow<()>>) -> Result<()> {
        let [interrupt, terminate, hangup, quit] = &mut self.signals;
        self.runtime.block_on(async {
            let mut beats = time::interval(POLL_INTERVAL);
            beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let mut deadline = std::pin::pin!(time::sleep(duration.unwrap_or(Duration::MAX)));
            loop {
                tokio::select! {
                    _ = beats.tick() => if beat()?.is_break() { break },
                    () = &mut deadline => break,
                    _ = interrupt.recv() => break,
                    _ = terminate.recv() => break,
                    _ = hangup.recv() => break,
                    _ = quit.recv() => break,
                }
            }
            Ok(())
        })
    }
}

pub fn stop_if(is_done: bool) -> Result<ControlFlow<()>> {
    Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
}
