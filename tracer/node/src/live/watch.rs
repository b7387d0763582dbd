//! Keeps the watcher current, on a thread of its own.

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use podpath_model::Record;

use super::NodeWatcher;

/// Files and firewalls send no notice of a change, so they are looked at this often.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// After a refresh the thread rests this many times as long, which bounds its share of a core on a churning node.
const REST_FACTOR: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(2);

/// The thread ends at the first change after the receiver is dropped.
pub fn spawn(mut watcher: NodeWatcher, sender: mpsc::Sender<Record>) {
    thread::spawn(move || {
        loop {
            watcher.await_changes(POLL_INTERVAL);
            let started = Instant::now();
            if let Err(error) = watcher.refresh() {
                log::debug!("reading the node's state: {error}");
            }
            if watcher.take_records().into_iter().any(|record| sender.send(record).is_err()) {
                return;
            }
            thread::sleep((started.elapsed() * REST_FACTOR).min(LONGEST_REST));
        }
    });
}
