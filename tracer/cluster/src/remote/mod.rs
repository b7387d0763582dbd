//! Several nodes' live records as one stream, in the order of a common clock.

mod feed;
mod focus;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use podpath_analysis::{Analysis, ClockOffset, Cluster, playback};
use podpath_model::{Header, Record, Time};
use tokio::sync::Notify;

pub(crate) use self::{feed::Feed, focus::Focusing};
use crate::launch::AgentPod;

/// The others go on without a node that has been silent for this long.
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// How long the nodes get to send their last records, once they have been asked to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Purpose {
    /// Trace until stopped, with the API's names kept current.
    Trace(Box<Focusing>),
    /// The first node runs `why`, and the others trace until it is done.
    Why,
}

pub struct Remote {
    feeds: Vec<Feed>,
    offsets: Vec<ClockOffset>,
    purpose: Purpose,
    arrivals: Arc<Notify>,
    notices: Vec<String>,
    stopped: Option<Instant>,
}

impl Remote {
    /// Every node's analysis starts with the record `api_cache`. `arrivals` is the one that the feeds notify.
    pub(crate) fn new(
        mut feeds: Vec<Feed>,
        arrivals: Arc<Notify>,
        api_cache: &Record,
        purpose: Purpose,
        notices: Vec<String>,
    ) -> Self {
        feeds.iter_mut().for_each(|feed| feed.insert(api_cache.clone()));
        let starts: Vec<_> = feeds.iter().map(|feed| (feed.header.clone(), feed.first_tick)).collect();
        Self { offsets: playback::line_up_live(&starts), feeds, purpose, arrivals, notices, stopped: None }
    }

    pub fn headers(&self) -> Vec<Header> {
        self.feeds.iter().map(|feed| feed.header.clone()).collect()
    }

    /// An analysis for each node, with its place on the common clock.
    pub fn cluster(&self) -> Cluster {
        Cluster::new(self.feeds.iter().map(|feed| Analysis::new(&feed.header)).zip(self.offsets.iter().cloned()))
    }

    /// In the order of the nodes.
    pub fn pods(&self) -> Vec<AgentPod> {
        self.feeds.iter().map(|feed| feed.pod.clone()).collect()
    }

    /// Which nodes could not be traced or have stopped, and why. Each is reported once.
    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }

    /// Waits until a node has sent more records.
    pub async fn ready(&self) {
        self.arrivals.notified().await;
    }

    /// Asks every node to stop. Their last records are still to come.
    pub fn stop(&mut self) {
        self.feeds.iter_mut().for_each(Feed::stop);
        self.stopped.get_or_insert_with(Instant::now);
    }

    pub fn has_ended(&self) -> bool {
        self.feeds.iter().all(Feed::has_ended) || self.stopped.is_some_and(|time| time.elapsed() >= STOP_TIMEOUT)
    }

    /// Hands over the records up to the time that every node has reached.
    ///
    /// It fails when the node that runs `why` does, or when the last node of a trace does.
    pub fn read(&mut self, mut sink: impl FnMut(usize, Record)) -> Result<()> {
        self.pass_on_api_changes();
        while let Some(node) = self.next_node() {
            self.feeds[node].take_batch().into_iter().for_each(|record| sink(node, record));
        }
        let is_why = matches!(self.purpose, Purpose::Why);
        if is_why && self.feeds[0].has_ended() {
            if let Some(error) = self.feeds[0].error.take() {
                bail!("{}: {error}", self.feeds[0].header.node);
            }
            self.stop();
        }
        let mut errors = Vec::new();
        for feed in &mut self.feeds {
            if let Some(error) = feed.error.take() {
                errors.push(format!("{} has stopped: {error}", feed.header.node));
            }
        }
        if !is_why && !errors.is_empty() && self.has_ended() {
            bail!("{}", errors.join("; "));
        }
        self.notices.extend(errors);
        Ok(())
    }

    fn pass_on_api_changes(&mut self) {
        let Purpose::Trace(api) = &mut self.purpose else { return };
        if let Some(changes) = api.take_changes() {
            self.feeds.iter_mut().filter(|feed| !feed.has_ended()).for_each(|feed| feed.insert(changes.clone()));
        }
    }

    /// The node whose next batch ends first. `None` while an earlier batch may still come.
    fn next_node(&mut self) -> Option<usize> {
        let mut earliest: Option<(Time, usize)> = None;
        for (node, feed) in self.feeds.iter_mut().enumerate() {
            match feed.next_time() {
                Some(time) => {
                    let time = self.offsets[node].common(time);
                    if earliest.is_none_or(|(known, _)| time < known) {
                        earliest = Some((time, node));
                    }
                }
                None if !feed.has_ended() && feed.silence() < MAX_SILENCE => return None,
                None => {}
            }
        }
        earliest.map(|(_, node)| node)
    }
}
