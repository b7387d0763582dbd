//! Feeds the TUI from a live trace, and carries out what its keys ask for.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use podpath_analysis::{Cluster, Finding};
use podpath_cluster::{launch::AgentPod, plugin::why};
use podpath_model::{ApiChange, Record, Tuple, spec::WhyRequest};
use podpath_recording::{Limits, Output};
use podpath_view::tui::{Reply, Request, SharedState};
use tokio::{runtime::Handle, task::JoinSet};

use super::{
    Common,
    answer::Answer,
    flows::Trace,
    node, notice, screen,
    session::{Consumer, Session},
};

/// How far back the key that saves can reach. It outlasts a crashing pod's back-off.
pub const RECENT_PAST: Limits = Limits { window: Some(Duration::from_secs(6 * 60)), ..Limits::of(8_000_000) };

/// Where to run `why` for a flow that is on the screen.
#[derive(Clone)]
pub enum Retester {
    Node(Box<Common>),
    /// The trace's own pods, in the order of its nodes.
    Cluster(Vec<AgentPod>),
}

impl Retester {
    /// `source_node` is the number of the node that has the flow's source. `names` are the trace's, from the API.
    async fn run(self, tuple: Tuple, source_node: Option<usize>, names: Arc<[ApiChange]>) -> Result<Finding> {
        let source = match self {
            Self::Node(common) => node::why_with_names(&WhyRequest::repeating(tuple), &names, &common).await?,
            Self::Cluster(mut pods) => {
                let address = tuple.src.address;
                let node = source_node.with_context(|| format!("{address} is on none of the nodes that are traced"))?;
                let own_pod = pods.remove(node);
                Box::new(why::repeat(tuple, own_pod, pods, &Record::Api(names)).await?)
            }
        };
        // Notices would be printed over the screen.
        let answer = Answer::collect(source, None, |_| {}).await?;
        answer.findings.into_iter().next().context("the test ended without a finding")
    }
}

struct LiveScreen<'a> {
    shared: &'a Mutex<SharedState>,
    retester: Retester,
    retests: JoinSet<Result<Finding>>,
    /// The files that have been saved, to be named again once the screen is closed.
    saved: &'a mut Vec<String>,
}

pub async fn run(trace: Trace, duration: Option<Duration>) -> Result<()> {
    let Trace { mut session, cluster, mut signals, retester } = trace;
    let mut saved = Vec::new();
    let saved_names = &mut saved;
    let feed = async move |shared: &Mutex<SharedState>| {
        let mut screen = LiveScreen { shared, retester, retests: JoinSet::new(), saved: saved_names };
        session.run(&mut screen, |_, _| false).await
    };
    let shown = screen::run(SharedState::new(cluster, None), &mut signals, duration, feed).await;
    saved.iter().for_each(|name| notice(format_args!("wrote {name}")));
    shown
}

impl Consumer for LiveScreen<'_> {
    const UPDATE_INTERVAL: Duration = screen::REQUEST_INTERVAL;

    fn with_cluster<T>(&mut self, work: impl FnOnce(&mut Cluster) -> T) -> T {
        work(&mut screen::lock(self.shared).cluster)
    }

    fn update(&mut self, session: &mut Session) -> Result<()> {
        let mut shared = screen::lock(self.shared);
        // The screen reads findings from the flows, so these would only pile up.
        shared.cluster.take_news();
        let requests = std::mem::take(&mut shared.requests);
        drop(shared);

        let failed = |error: anyhow::Error| Reply::Failed(format!("{error:#}"));
        let mut replies: Vec<_> = session.source.take_notices().into_iter().map(Reply::Failed).collect();
        for request in requests {
            match request {
                Request::Why(tuple) => self.start_retest(tuple),
                Request::Save => replies.push(self.save(session).unwrap_or_else(failed)),
                Request::Follow => self.with_cluster(|cluster| {
                    cluster.members.iter_mut().for_each(|member| member.analysis.flows.wants_following = true);
                }),
                Request::Move(_) => {}
            }
        }
        while let Some(result) = self.retests.try_join_next() {
            replies.push(result?.map_or_else(failed, |finding| Reply::Answer(finding.into())));
        }
        if !replies.is_empty() {
            screen::lock(self.shared).replies.extend(replies);
        }
        Ok(())
    }
}

impl LiveScreen<'_> {
    fn start_retest(&mut self, tuple: Tuple) {
        let shared = screen::lock(self.shared);
        let members = &shared.cluster.members;
        let source_node = members.iter().position(|member| member.analysis.state.hosts(tuple.src.address));
        let names = members[0].analysis.state.api_cache.changes();
        let retester = self.retester.clone();
        // Attaching probes blocks, and a probe must stay on one thread, so the test gets a thread of its own.
        self.retests.spawn_blocking(move || Handle::current().block_on(retester.run(tuple, source_node, names)));
    }

    /// Writes the recent past into the current folder.
    fn save(&mut self, session: &mut Session) -> Result<Reply> {
        let node: String = match &screen::lock(self.shared).cluster.members[..] {
            [only] => {
                let letters = only.analysis.state.name.chars();
                letters.filter(|&letter| letter.is_ascii_alphanumeric() || letter == '-').take(40).collect()
            }
            _ => "cluster".to_owned(),
        };
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        let mut output = Output::new(&std::path::absolute(format!("podpath-{node}-{time}.gz"))?, false)?;
        session.recorder.as_mut().expect("the screen's trace has one").save(&mut output)?;
        self.saved.push(output.name());
        Ok(Reply::Done(format!("Saved the recent past as {}", output.name())))
    }
}
