//! `kubectl podpath check`: the agents that take orders on the nodes, and the traces that follow.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use futures::future::join_all;
use podpath_model::{
    Header, NodeState, Record,
    connectivity::{Order, Reply},
    spec::{PodSpec, TargetSpec, WhyRequest},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    time::timeout,
};

use super::{PodsNeeded, SHORT_DEADLINE, directory::Directory, doctor, why};
use crate::{
    api::Connection,
    launch::{AgentPod, AgentPods, Conversation, LAUNCHES_AT_ONCE, in_parallel},
    remote::Remote,
};

/// The longest plan takes half of this.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: u64 = 4 << 20;
/// Two, so that one can dial the other.
const TEST_PODS_OF_A_NODE: usize = 2;

pub struct Plan {
    pub pods_needed: PodsNeeded,
    directory: Directory,
}

/// Each list is in the order of [`PodsNeeded::nodes`].
pub struct Agents {
    directory: Directory,
    agents: Vec<Result<Agent>>,
}

struct Agent {
    pod: AgentPod,
    conversation: Conversation,
}

/// `named_nodes` is empty for all nodes, and `namespaces` for the pods of all.
pub async fn plan(connection: &Connection, named_nodes: &[String], namespaces: &[String]) -> Result<Plan> {
    let mut watched = namespaces.to_vec();
    for system in ["kube-system", "default"].map(str::to_owned) {
        if !watched.is_empty() && !watched.contains(&system) {
            watched.push(system);
        }
    }
    let directory = Directory::read(connection, watched).await?;
    let nodes = if named_nodes.is_empty() { directory.all_nodes()? } else { directory.known_nodes(named_nodes)? };
    // Each further node takes a second or so for its upload.
    let deadline = SHORT_DEADLINE + Duration::from_secs(nodes.len() as u64);
    Ok(Plan { pods_needed: PodsNeeded { nodes, namespace: connection.namespace.clone(), deadline }, directory })
}

impl Plan {
    /// `report` is told how many nodes are done, each time that one is.
    pub async fn start(self, pods: &Arc<AgentPods>, with_test_pods: bool, report: fn(usize, usize)) -> Agents {
        let (nodes, done) = (&self.pods_needed.nodes, Arc::new(AtomicUsize::new(0)));
        let start = |node: &String| {
            let (pods, node, done, count) = (pods.clone(), node.clone(), done.clone(), nodes.len());
            async move {
                let agent = Agent::start(pods, node, if with_test_pods { TEST_PODS_OF_A_NODE } else { 0 }).await;
                report(done.fetch_add(1, Ordering::Relaxed) + 1, count);
                agent
            }
        };
        let agents = in_parallel(LAUNCHES_AT_ONCE, nodes.iter().map(start).collect()).await;
        let mut agents = Agents { directory: self.directory, agents };
        agents.refresh();
        agents
    }
}

impl Agent {
    async fn start(pods: Arc<AgentPods>, node: String, test_pods: usize) -> Result<Self> {
        let test_pods = join_all((0..test_pods).map(|_| pods.launch_test_pod(&node)));
        let (pod, test_pods) = tokio::join!(pods.clone().launch(node.clone()), test_pods);
        let mut pod = pod?;
        test_pods.into_iter().collect::<Result<()>>().context("a test pod does not run")?;
        let conversation = pod.converse(&["agent".to_owned(), "--no-api".to_owned()]).await?;
        Ok(Self { pod, conversation })
    }

    async fn ask(&mut self, order: Order) -> Result<Reply> {
        let Conversation { input, output, last_message } = &mut self.conversation;
        // A failure to write shows in what is read.
        let _ = input.send(serde_json::to_string(&order)?);
        let mut line = String::new();
        // The node sends nothing beyond the line, so the buffer can go with it.
        if BufReader::new(output.take(MAX_REPLY_BYTES)).read_line(&mut line).await? == 0 {
            bail!("{}", last_message.await?);
        }
        serde_json::from_str(&line).context("podpath there gave an answer that makes no sense")
    }
}

impl Agents {
    /// Only its API cache is filled in.
    pub fn api(&self) -> &NodeState {
        &self.directory.state
    }

    /// Takes in what has changed in the API.
    pub fn refresh(&mut self) {
        let changes = std::iter::from_fn(|| self.directory.changes.try_recv().ok()).collect();
        self.directory.state.apply(&Record::Api(changes));
    }

    /// Asks all at once. A node that has failed once fails each later order in the same way.
    pub async fn ask(&mut self, orders: Vec<Option<Order>>) -> Vec<Option<Result<Reply>>> {
        let ask = async |(agent, order): (&mut Result<Agent>, Option<Order>)| {
            let order = order?;
            if let Ok(running) = agent {
                let reply = timeout(REPLY_TIMEOUT, running.ask(order)).await;
                match reply.context("podpath there stopped answering").flatten() {
                    Ok(reply) => return Some(Ok(reply)),
                    Err(error) => *agent = Err(error),
                }
            }
            agent.as_ref().err().map(|error| Err(anyhow!("{error:#}")))
        };
        join_all(self.agents.iter_mut().zip(orders).map(ask)).await
    }

    fn pod(&self, node: usize) -> Result<AgentPod> {
        self.agents[node].as_ref().map(|agent| agent.pod.clone()).map_err(|error| anyhow!("{error:#}"))
    }

    /// The request's pod and target are addresses, or its target is a DNS name. The pod's node comes first.
    pub async fn why(&self, request: &WhyRequest, nodes: &[usize]) -> Result<Remote> {
        let mut addresses: Vec<_> = request.backends.iter().map(|backend| backend.address).collect();
        if let PodSpec::Address(source) = request.pod {
            addresses.push(source);
        }
        if let Some(TargetSpec::Address(target)) = request.target {
            addresses.push(target.address);
        }
        let others = nodes[1..].iter().filter_map(|&node| self.pod(node).ok()).collect();
        why::in_pods(request, addresses, self.pod(nodes[0])?, others, &self.directory.as_record()).await
    }

    /// What `doctor` reads on each of these nodes.
    pub async fn examine(&self, nodes: &[usize]) -> Vec<Result<(Header, Vec<Record>)>> {
        let read = |&node: &usize| {
            let pod = self.pod(node);
            async move { doctor::read(pod?).await }
        };
        in_parallel(LAUNCHES_AT_ONCE, nodes.iter().map(read).collect()).await
    }
}
