//! What the plugin writes to podpath on a node.

use std::{io, thread};

use anyhow::{Context, Result};
use podpath_model::spec::Briefing;
use tokio::sync::watch::{self, Receiver};

/// The latest briefing. If the plugin did not start this process, it is empty.
#[derive(Clone)]
pub struct Briefings(pub Receiver<Briefing>);

impl Default for Briefings {
    fn default() -> Self {
        Self(watch::channel(Briefing::default()).1)
    }
}

impl Briefings {
    /// Returns once the first has come. Any other line, or the end of the input, stops podpath as a signal would.
    pub fn from_stdin() -> Result<Self> {
        let (sender, receiver) = watch::channel(next().context("the plugin gave no briefing")?);
        thread::spawn(move || {
            while let Some(briefing) = next() {
                sender.send_replace(briefing);
            }
            #[cfg(unix)]
            nix::sys::signal::kill(nix::unistd::getpid(), nix::sys::signal::SIGTERM).expect("this process exists");
        });
        Ok(Self(receiver))
    }
}

fn next() -> Option<Briefing> {
    serde_json::from_str(&io::stdin().lines().next()?.ok()?).ok()
}
