//! Live flows and `record`, across nodes.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use podpath_model::{
    Filter,
    spec::{FilterSpec, Scope, TraceOptions},
};
use podpath_recording::MAX_NODES;

use super::{
    FEW_NODES, PodsNeeded, SHORT_DEADLINE,
    directory::{Directory, check_form},
    keep_started, record_arguments, start_all,
};
use crate::{
    api::Connection,
    launch::AgentPods,
    remote::{Focusing, Purpose, Remote},
};

/// For the pods of a trace that has no `--duration`.
const LONG_DEADLINE: Duration = Duration::from_secs(24 * 3600);

pub struct Plan {
    pub pods_needed: PodsNeeded,
    filter: Filter,
    directory: Directory,
}

/// `named_nodes` is empty for the nodes that the filter involves.
pub async fn plan(
    connection: &Connection,
    mut spec: FilterSpec,
    named_nodes: &[String],
    duration: Option<Duration>,
) -> Result<Plan> {
    spec.pods.iter().try_for_each(check_form)?;
    let directory = Directory::read(connection, Vec::new()).await?;
    let mut selectors = Vec::new();
    for pod in &spec.pods {
        let pod = connection.default_namespace().map_or(pod.clone(), |namespace| pod.clone().within(namespace));
        selectors.push(directory.selector(&pod).await?);
    }
    // Beside --pod, -n only says where that pod is, as in kubectl.
    if !selectors.is_empty() {
        spec.namespaces.clear();
    }
    let filter = spec.resolve(selectors, &directory.state, Scope::Cluster)?;

    let nodes = match directory.all_nodes() {
        _ if !named_nodes.is_empty() => directory.known_nodes(named_nodes)?,
        Ok(all) if all.len() <= FEW_NODES => all,
        _ => directory.nodes_for(&filter)?,
    };
    let count = nodes.len();
    ensure!(count <= MAX_NODES, "{count} nodes are involved, and {MAX_NODES} can be joined. Give a filter or --node");
    let deadline = duration.map_or(LONG_DEADLINE, |duration| duration + SHORT_DEADLINE);
    let pods_needed = PodsNeeded { nodes, namespace: connection.namespace.clone(), deadline };
    Ok(Plan { pods_needed, filter, directory })
}

impl Plan {
    /// Returns once the nodes that can be reached are tracing.
    pub async fn start(self, pods: &Arc<AgentPods>, options: TraceOptions) -> Result<Remote> {
        let nodes = &self.pods_needed.nodes;
        let arrivals = Arc::default();
        let api_cache = self.directory.as_record();
        let focusing = Focusing::new(self.filter.clone(), self.directory.state, self.directory.changes);
        let arguments = record_arguments(&self.filter, options);
        let results = start_all(pods.launch_all(nodes).await, arguments, focusing.briefing(), &arrivals).await;
        if results.iter().all(Result::is_err)
            && let Some(Err(error)) = results.first()
        {
            bail!("{}: {error:#}", nodes[0]);
        }
        let mut notices = Vec::new();
        let mut feeds = keep_started(nodes, results, &mut notices);
        // The nodes admit more than the filter does. The analyses here take the whole of it from the headers.
        feeds.iter_mut().for_each(|feed| feed.header.filter = self.filter.clone());
        Ok(Remote::new(feeds, arrivals, &api_cache, Purpose::Trace(focusing.into()), notices))
    }
}
