//! Live flows and `record`, across nodes.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use podpath_cluster::remote::{Directory, Feed, PodRef, Remote, in_cluster};
use podpath_model::{Filter, Record};
use podpath_recording::MAX_NODES;

use super::fleet::{self, AgentPods, NODES_WITHOUT_ASKING, SHORT_DEADLINE};
use crate::cli::{Common, flows, notice, ticker::Ticker};

const LONG_DEADLINE: Duration = Duration::from_secs(24 * 3600);

/// Returns once the nodes that can be reached are tracing.
pub fn trace(options: &flows::Options, common: &Common, ticker: &mut Ticker) -> Result<(Remote, Arc<AgentPods>)> {
    let asking = common.clone();
    let (directory, api, home) = ticker.wait_for(move || {
        let (client, home) = fleet::connect(&asking)?;
        Directory::read(client, Vec::new(), &home).map(|(directory, api)| (directory, api, home))
    })??;
    let select =
        |text: &String| directory.selector(&PodRef::parse(text, &home).with_context(|| format!("bad pod {text:.80}"))?);
    let pods = options.filter.pod.iter().map(select).collect::<Result<Vec<_>>>()?;
    // Beside --pod, -n says where that pod is.
    let namespaces = if pods.is_empty() { &common.namespace[..] } else { &[] };
    let filter = options.filter.with_pods(pods, namespaces, &directory.state).map_err(in_cluster)?;
    let nodes = match directory.all_nodes() {
        _ if !common.cluster.node.is_empty() => directory.known_nodes(&common.cluster.node)?,
        Ok(all) if all.len() <= NODES_WITHOUT_ASKING => all,
        _ => directory.nodes_for(&filter)?,
    };
    anyhow::ensure!(
        nodes.len() <= MAX_NODES,
        "{} nodes are involved, and {MAX_NODES} can be joined. Give a filter or --node",
        nodes.len()
    );

    let deadline = options.duration.map_or(LONG_DEADLINE, |duration| duration + SHORT_DEADLINE);
    let (fleet, arguments) =
        (AgentPods::new(directory.client.clone(), &home, common, deadline), recording_arguments(&filter));
    let started = fleet.deploy(&nodes, ticker, move |_, outpost| Feed::start(outpost, &arguments))?;
    let (mut feeds, mut complaints) = (Vec::new(), Vec::new());
    for (node, feed) in nodes.iter().zip(started) {
        match feed {
            Ok(feed) => feeds.push_mut(feed).header.filter = filter.clone(),
            Err(error) => complaints.push(format!("{node}: {error:#}")),
        }
    }
    if feeds.is_empty() {
        bail!("{}", complaints[0]);
    }
    complaints.iter().for_each(|complaint| notice(format_args!("going on without {complaint}")));
    Ok((Remote::new(feeds, &Record::Api(directory.state.api_cache.changes()), Some(api)), fleet.into()))
}

/// A node does not know the names of other nodes' pods, so those parts of a filter are applied at this end.
pub fn recording_arguments(filter: &Filter) -> Vec<String> {
    let hosts = filter.hosts.iter().map(|host| format!("--host={host}"));
    let ports = filter.ports.iter().map(|port| format!("--port={port}"));
    let protocols = filter.protocols.iter().map(|protocol| format!("--proto={protocol}"));
    fleet::arguments("record", hosts.chain(ports).chain(protocols).chain(["--max-size=1PB".to_owned()]))
}
