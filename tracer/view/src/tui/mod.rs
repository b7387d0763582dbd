//! The full-screen view of live flows or of recordings.
//!
//! It runs on its own thread. It locks the shared state only to copy what a frame needs, so a slow terminal never
//! stalls capture.

mod format;
mod keys;
mod layout;
mod panes;
mod rows;
mod screen;
mod tab;
mod terminal;
mod theme;
mod widgets;

use std::sync::Arc;

use podpath_analysis::{
    Cluster, Finding,
    playback::{Move, Position},
};
use podpath_model::Tuple;

pub use self::{keys::Next, screen::Screen, terminal::run, theme::Theme};

/// What the screen shares with the thread that feeds it.
pub struct SharedState {
    pub cluster: Cluster,
    /// Where the replay stands. `None` for live flows.
    pub position: Option<Position>,
    /// From the screen to the feeding thread.
    pub requests: Vec<Request>,
    /// From the feeding thread to the screen.
    pub replies: Vec<Reply>,
    /// The feeding thread sets this to make [`run`] return.
    pub is_closing: bool,
}

impl SharedState {
    pub fn new(cluster: Cluster, position: Option<Position>) -> Self {
        Self { cluster, position, requests: Vec::new(), replies: Vec::new(), is_closing: false }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    /// A flow has been opened, so its next packets should be seen at every hop.
    Follow,
    /// Make a connection like this one, and explain it.
    Why(Tuple),
    /// Save the recent records as a recording.
    Save,
    /// Play, pause or seek in a replay.
    Move(Move),
}

#[derive(Clone)]
pub enum Reply {
    /// What `why` has found.
    Answer(Arc<Finding>),
    /// A request has succeeded. The text is shown to the user.
    Done(String),
    /// A request has failed. The text says why.
    Failed(String),
}

#[cfg(test)]
mod tests;
