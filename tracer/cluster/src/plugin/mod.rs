//! `kubectl podpath`: runs podpath's commands on the nodes that they concern.
//!
//! Each command first makes a plan from the API alone. The caller can ask the user about it, and then starts it.

pub mod check;
mod directory;
pub mod doctor;
pub mod inbound;
pub mod trace;
pub mod why;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use podpath_model::{
    Filter,
    spec::{Briefing, TraceOptions},
};
use tokio::sync::{Notify, watch};

use crate::{
    launch::{AgentPod, in_parallel},
    remote::Feed,
};

/// A cluster of up to this many nodes is traced whole, and more than this many pods need the user's consent.
pub const FEW_NODES: usize = 5;
/// For the pods of a command that ends by itself.
const SHORT_DEADLINE: Duration = Duration::from_secs(15 * 60);

/// The pods that a plan needs.
pub struct PodsNeeded {
    pub nodes: Vec<String>,
    /// Where to start them, unless the user says otherwise.
    pub namespace: String,
    /// After this long they can be ended, whatever happens.
    pub deadline: Duration,
}

/// The arguments that make podpath on a node write a recording to stdout. The plugin adds the API's names itself.
fn arguments(command: &str) -> Vec<String> {
    [command, "--no-api", "-o", "-"].map(str::to_owned).into()
}

/// A briefing that never changes, and has no focus.
fn briefing(url_path: &str) -> watch::Receiver<Briefing> {
    watch::channel(Briefing { url_path: url_path.to_owned(), focus: None }).1
}

/// A node does not know the names of other nodes' pods, so it gets those in its briefing, as addresses.
fn record_arguments(filter: &Filter, options: TraceOptions) -> Vec<String> {
    let mut arguments = arguments("record");
    arguments.extend(["--max-size=1PB", "--every-connection", "--dns-names"].map(str::to_owned));
    arguments.extend(options.always_follows.then(|| "--always-follow".to_owned()));
    arguments.extend(options.echoes.then(|| "--echo-size-tests".to_owned()));
    arguments.extend(filter.hosts.iter().map(|host| format!("--host={host}")));
    arguments.extend(filter.ports.iter().map(|port| format!("--port={port}")));
    arguments.extend(filter.protocols.iter().map(|protocol| format!("--proto={protocol}")));
    arguments
}

/// Starts recording in every pod that could be launched, all at once. The results keep their order.
async fn start_recording(
    pods: Vec<Result<AgentPod>>,
    filter: &Filter,
    options: TraceOptions,
    arrivals: &Arc<Notify>,
) -> Vec<Result<Feed>> {
    start_all(pods, record_arguments(filter, options), briefing(""), arrivals).await
}

/// The same for the servers' nodes of a `why`, which also send its full-size packets back.
async fn start_echoing(pods: Vec<Result<AgentPod>>, filter: &Filter, arrivals: &Arc<Notify>) -> Vec<Result<Feed>> {
    start_recording(pods, filter, TraceOptions { echoes: true, ..TraceOptions::FOR_WHY }, arrivals).await
}

async fn start_all(
    pods: Vec<Result<AgentPod>>,
    arguments: Vec<String>,
    briefing: watch::Receiver<Briefing>,
    arrivals: &Arc<Notify>,
) -> Vec<Result<Feed>> {
    let start = |pod: Result<AgentPod>| {
        let (arguments, briefing, arrivals) = (arguments.clone(), briefing.clone(), arrivals.clone());
        async move { Feed::start(pod?, arguments, briefing, arrivals).await }
    };
    in_parallel(pods.len(), pods.into_iter().map(start).collect()).await
}

/// Returns the feeds that started, and adds a notice for each node whose feed did not.
fn keep_started(nodes: &[String], results: Vec<Result<Feed>>, notices: &mut Vec<String>) -> Vec<Feed> {
    let mut feeds = Vec::new();
    for (node, result) in nodes.iter().zip(results) {
        match result {
            Ok(feed) => feeds.push(feed),
            Err(error) => notices.push(format!("going on without {node}: {error:#}")),
        }
    }
    feeds
}
