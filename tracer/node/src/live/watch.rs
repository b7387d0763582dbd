//! Keeps the watcher current, on a thread of its own, since reading a large node's state can take a second.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use podpath_model::Record;

use super::NodeWatcher;

/// Files and firewalls send no notice of a change, so they are looked at this often.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// After a refresh the thread sleeps this many times as long, which bounds its share of a core on a churning node.
const PAUSE_FACTOR: u32 = 4;
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// The thread ends, and closes the watcher's sockets, soon after this is dropped.
pub struct WatchThread {
    _is_wanted: Arc<()>,
}

impl WatchThread {
    pub fn spawn(mut watcher: NodeWatcher, sender: mpsc::Sender<Record>) -> Self {
        let is_wanted = Arc::new(());
        let owner = Arc::downgrade(&is_wanted);
        thread::spawn(move || {
            while owner.strong_count() > 0 {
                watcher.await_changes(POLL_INTERVAL);
                let started = Instant::now();
                if let Err(error) = watcher.refresh() {
                    log::debug!("reading the node's state: {error}");
                }
                if watcher.take_records().into_iter().any(|record| sender.send(record).is_err()) {
                    return;
                }
                thread::sleep((started.elapsed() * PAUSE_FACTOR).min(MAX_PAUSE));
            }
        });
        Self { _is_wanted: is_wanted }
    }
}
