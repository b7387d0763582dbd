//! `why from:apiserver` and `why from:here`: a client beyond the nodes dials, while they record.

mod api_server;
mod here;
mod webhook;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use podpath_analysis::flow::{REPLY_TIMEOUT, REPLY_TIMEOUT_IN_TRANSIT};
use podpath_model::{
    Endpoint, Filter, InboundAttempt, InboundClient, ObjectName, ProbeStep, Protocol, Record, SocketOutcome,
    spec::{PodSpec, TraceOptions, WhyRequest},
};
use podpath_recording::MAX_NODES;
use tokio::time::{Instant, sleep, sleep_until};

use self::webhook::Webhook;
use super::{PodsNeeded, SHORT_DEADLINE, directory::Directory, keep_started, start_recording};
use crate::{
    api::Connection,
    launch::{AgentPod, AgentPods},
    remote::{Purpose, Remote},
};

/// The nodes record for this long before and after the attempt, so that they are sure to cover it.
const MARGIN: Duration = Duration::from_millis(400);

pub enum Planned {
    Trace(Box<Plan>),
    /// There is nothing to dial. This request finds out why, and the notice says so.
    AskInstead(Box<WhyRequest>, String),
}

pub struct Plan {
    pub pods_needed: PodsNeeded,
    connection: Connection,
    course: Course,
    timeout: Duration,
    api_cache: Record,
}

/// What is dialled, and where it can arrive.
#[derive(Default)]
struct Course {
    dials: Vec<Dial>,
    nodes: Vec<String>,
    webhooks: Vec<Webhook>,
    notices: Vec<String>,
}

struct Dial {
    /// Its outcome is still to come.
    attempt: InboundAttempt,
    /// Set if the API server dials.
    proxy: Option<api_server::Proxy>,
}

fn attempt(client: InboundClient, asked: Endpoint, name: Option<ObjectName>) -> InboundAttempt {
    InboundAttempt {
        client,
        from: Vec::new(),
        local_port: None,
        asked,
        name,
        dialled: asked,
        node_port: None,
        backends: Vec::new(),
        outcome: SocketOutcome::Waiting,
        status: None,
        webhook: None,
    }
}

/// `named_nodes` is empty for the nodes that the connection can come to.
pub async fn plan(
    connection: &Connection,
    client: InboundClient,
    request: WhyRequest,
    named_nodes: &[String],
) -> Result<Planned> {
    ensure!(request.target.is_some(), "{client} needs a TARGET");
    ensure!(request.protocol != Protocol::Udp && request.count == 1, "{client} takes neither --udp nor --count");
    // Any pod's connection to the target could be taken for the client's, unless the pod is known.
    let directory = Directory::read(connection, Vec::new()).await?;
    let request = directory.settle(request, connection.default_namespace(), &[]).await?;
    let target = request.target.as_ref().context("settling keeps the target")?;
    ensure!(!target.is_ping(), "{client} cannot ping. Give a port, as in {target}:443");

    let mut course = match client {
        InboundClient::ApiServer => api_server::course(connection, &directory, &request).await?,
        InboundClient::Here => here::course(&directory, target).await?,
    };
    if course.dials.is_empty() {
        let node = named_nodes.first().cloned().map_or_else(|| directory.all_nodes(), |node| Ok(vec![node]))?;
        let node = node.into_iter().next().context("the cluster has no node")?;
        let notice = format!("{target} has no ready endpoint for the API server to dial, so podpath asks from {node}");
        return Ok(Planned::AskInstead(WhyRequest { pod: PodSpec::Node(Some(node)), ..request }.into(), notice));
    }
    let mut nodes = directory.known_nodes(if named_nodes.is_empty() { &course.nodes } else { named_nodes })?;
    if nodes.len() > MAX_NODES {
        course.notices.push(format!("tracing only {MAX_NODES} of the {} nodes. --node chooses them", nodes.len()));
        nodes.truncate(MAX_NODES);
    }
    Ok(Planned::Trace(Box::new(Plan {
        pods_needed: PodsNeeded { nodes, namespace: connection.namespace.clone(), deadline: SHORT_DEADLINE },
        connection: connection.clone(),
        course,
        timeout: request.timeout.unwrap_or(REPLY_TIMEOUT),
        api_cache: directory.as_record(),
    })))
}

impl Plan {
    /// Returns once the attempts are over, with the nodes' records still to be read.
    pub async fn start(mut self, pods: &Arc<AgentPods>) -> Result<Remote> {
        let nodes = self.pods_needed.nodes.clone();
        let launched = pods.launch_all(&nodes).await;
        // These handshakes come first, so that the recordings do not have them.
        self.check_certificates(&nodes, &launched).await;
        let arrivals = Arc::default();
        let results = start_recording(launched, &self.filter(), TraceOptions::FOR_WHY, &arrivals).await;
        let mut feeds = keep_started(&nodes, results, &mut self.course.notices);
        if feeds.is_empty() {
            bail!(
                "no node can be traced: {}",
                self.course.notices.pop().unwrap_or_default().replace("going on without ", "")
            );
        }

        sleep(MARGIN).await;
        let started = Instant::now();
        let dial = async |Dial { attempt, proxy }: Dial| match proxy {
            Some(proxy) => proxy.dial(&self.connection, attempt, self.timeout).await,
            None => here::dial(attempt, self.timeout).await,
        };
        let attempts = try_join_all(self.course.dials.into_iter().map(dial)).await?;
        // A node takes silence for a failure only after a wait of its own.
        if attempts.iter().any(|attempt| attempt.outcome == SocketOutcome::Waiting) {
            sleep_until(started + REPLY_TIMEOUT_IN_TRANSIT).await;
        }
        sleep(MARGIN).await;

        // This tells the nodes' analyses that their own findings are not the answer.
        feeds.iter_mut().for_each(|feed| feed.insert(Record::Probe(ProbeStep::Done)));
        attempts.into_iter().for_each(|attempt| feeds[0].insert(Record::Probe(ProbeStep::Inbound(attempt.into()))));
        let mut remote = Remote::new(feeds, arrivals, &self.api_cache, Purpose::Why, self.course.notices);
        remote.stop();
        Ok(remote)
    }

    /// NAT changes the addresses on the way in ways that are not known here, so the nodes filter by port.
    fn filter(&self) -> Filter {
        let mut ports = Vec::new();
        for Dial { attempt, .. } in &self.course.dials {
            ports.extend(attempt.backends.iter().chain([&attempt.dialled]).map(|endpoint| endpoint.port));
            ports.extend(attempt.node_port);
        }
        ports.sort_unstable();
        ports.dedup();
        Filter { ports, protocols: vec![Protocol::Tcp], ..Filter::default() }
    }

    /// Each backend is asked from its own node, which no network policy or security group keeps out.
    async fn check_certificates(&mut self, nodes: &[String], launched: &[Result<AgentPod>]) {
        let Course { dials, webhooks, notices, .. } = &mut self.course;
        for Dial { attempt, proxy } in dials.iter_mut().filter(|_| !webhooks.is_empty()) {
            let position = nodes.iter().position(|node| proxy.as_ref().is_some_and(|proxy| proxy.node == *node));
            let checked = match position.and_then(|position| launched[position].as_ref().ok()) {
                Some(pod) => webhook::check(webhooks, pod, attempt.dialled).await,
                None => Err(anyhow::anyhow!("its node is not traced")),
            };
            match checked {
                Ok(check) => attempt.webhook = check,
                Err(error) => notices.push(format!("not checked: the certificate of {}: {error:#}", attempt.dialled)),
            }
        }
    }
}
