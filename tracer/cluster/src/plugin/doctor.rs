//! `kubectl podpath doctor`: reads every node's state.

use std::sync::Arc;

use anyhow::Result;
use podpath_model::{Header, Record};

use super::{PodsNeeded, SHORT_DEADLINE, arguments, directory::Directory};
use crate::{
    api::Connection,
    launch::{AgentPod, AgentPods, LAUNCHES_AT_ONCE, in_parallel},
    remote::Feed,
};

/// `named_nodes` is empty for all nodes.
pub async fn plan(connection: &Connection, named_nodes: &[String]) -> Result<PodsNeeded> {
    let namespace = connection.namespace.clone();
    let directory = Directory::read(connection, vec![namespace.clone()]).await?;
    let nodes = if named_nodes.is_empty() { directory.all_nodes()? } else { directory.known_nodes(named_nodes)? };
    Ok(PodsNeeded { nodes, namespace, deadline: SHORT_DEADLINE })
}

/// Returns each node's records, in the order of `nodes`. A pod is deleted as soon as its node is done.
pub async fn examine(pods: &Arc<AgentPods>, nodes: &[String]) -> Vec<Result<(Header, Vec<Record>)>> {
    in_parallel(LAUNCHES_AT_ONCE, nodes.iter().map(|node| examine_node(pods.clone(), node.clone())).collect()).await
}

async fn examine_node(pods: Arc<AgentPods>, node: String) -> Result<(Header, Vec<Record>)> {
    let pod = pods.launch(node).await?;
    let result = read(pod.clone()).await;
    pod.delete().await;
    result
}

pub(super) async fn read(pod: AgentPod) -> Result<(Header, Vec<Record>)> {
    Feed::start(pod, arguments("doctor"), super::briefing(""), Arc::default()).await?.collect().await
}
