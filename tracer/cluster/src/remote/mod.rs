//! Several nodes' live records as one stream, in the order of a common clock.

mod feed;
mod plan;

use std::time::Duration;

use podpath_analysis::{Analysis, ClockOffset, Cluster, playback};
use podpath_model::{Header, Record, Time};

pub use self::{
    feed::Feed,
    plan::{Directory, PodRef, in_cluster},
};
use crate::api::ApiFeed;

/// The others go on without a node that has been silent for this long.
const MAX_HOLD_UP: Duration = Duration::from_secs(5);

pub struct Remote {
    pub feeds: Vec<Feed>,
    offsets: Vec<ClockOffset>,
    api: Option<ApiFeed>,
}

impl Remote {
    /// Every node's analysis gets `api_cache`, and what the API says from then on.
    pub fn new(mut feeds: Vec<Feed>, api_cache: &Record, api: Option<ApiFeed>) -> Self {
        feeds.iter_mut().for_each(|feed| feed.add_to_state(api_cache.clone()));
        let starts: Vec<_> = feeds.iter().map(|feed| (feed.header.clone(), feed.first_tick)).collect();
        Self { offsets: playback::line_up_live(&starts), feeds, api }
    }

    pub fn headers(&self) -> Vec<Header> {
        self.feeds.iter().map(|feed| feed.header.clone()).collect()
    }

    pub fn cluster(&self) -> Cluster {
        Cluster::new(self.feeds.iter().map(|feed| Analysis::new(&feed.header)).zip(self.offsets.iter().cloned()))
    }

    pub fn stop(&self) {
        self.feeds.iter().for_each(Feed::stop);
    }

    pub fn take_complaints(&mut self) -> Vec<String> {
        self.feeds
            .iter_mut()
            .filter_map(|feed| Some(format!("{} has stopped: {}", feed.header.node, feed.complaint.take()?)))
            .collect()
    }

    pub fn has_ended(&self) -> bool {
        self.feeds.iter().all(Feed::has_ended)
    }

    /// Hands over as much as every node has caught up with.
    pub fn read(&mut self, mut sink: impl FnMut(usize, Record)) {
        if let Some(change) = self.api.as_mut().and_then(|api| api.take(Duration::ZERO)) {
            self.feeds.iter_mut().filter(|feed| !feed.has_ended()).for_each(|feed| feed.add_to_state(change.clone()));
        }
        loop {
            let mut earliest: Option<(Time, usize)> = None;
            for (node, feed) in self.feeds.iter_mut().enumerate() {
                match feed.next_time() {
                    Some(time) => {
                        earliest = earliest.into_iter().chain([(self.offsets[node].common(time), node)]).min()
                    }
                    None if !feed.has_ended() && feed.silence() < MAX_HOLD_UP => return,
                    None => {}
                }
            }
            let Some((_, node)) = earliest else { return };
            self.feeds[node].take_next().into_iter().for_each(|record| sink(node, record));
        }
    }
}
