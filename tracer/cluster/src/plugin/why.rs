//! `kubectl podpath why`: the pod's node makes the connection, while the backends' nodes record.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::SystemTime};

use anyhow::{Context, Result};
use podpath_model::{
    Clock, Endpoint, Filter, Header, Kind, MAX_BACKENDS, ProbeStep, Protocol, Record, Time, Tuple, sample_across_nodes,
    spec::{PodSpec, Scope, TargetSpec, WebRequest, WhyRequest},
};
use podpath_recording::MAX_NODES;
use tokio::sync::Notify;

use super::{
    FEW_NODES, PodsNeeded, SHORT_DEADLINE, arguments, briefing,
    directory::{Directory, Located, check_form},
    keep_started, start_echoing,
};
use crate::{
    api::Connection,
    launch::{AgentPod, AgentPods},
    remote::{Feed, Purpose, Remote},
};

/// With more addresses than this, the other nodes record everything.
const MAX_FILTER_ADDRESSES: usize = 200;

pub enum Planned {
    Trace(Box<Plan>),
    /// The pod cannot send, so nothing is started, and these records are all there is.
    NoAddress(Box<Header>, Vec<Record>),
}

pub struct Plan {
    /// The pod's own node comes first.
    pub pods_needed: PodsNeeded,
    /// In terms that the pod's node understands without the API.
    request: WhyRequest,
    /// What the other nodes record.
    filter: Filter,
    api_cache: Record,
    notices: Vec<String>,
}

/// `named_nodes` are to be traced beside the pod's own. If it is empty, the nodes of the target's backends are.
pub async fn plan(connection: &Connection, request: WhyRequest, named_nodes: &[String]) -> Result<Planned> {
    check_form(&request.pod)?;
    let request = request.with_default_namespace(connection.default_namespace());
    let mut connection = connection.clone();
    if let Some(namespace) = request.pod.namespace() {
        namespace.clone_into(&mut connection.namespace);
    }
    let directory = Directory::read(&connection, namespaces_needed(&connection, &request).await).await?;

    let (source, own_node, own_addresses) = match directory.locate(&request.pod).await? {
        Located::Node(name) => (PodSpec::Node(None), name, Vec::new()),
        Located::Pod(name, pod) => match &pod.node {
            Some(node) if !pod.addresses.is_empty() => {
                (PodSpec::Name(name.into()), node.clone(), pod.addresses.clone())
            }
            node => {
                let step = request.no_address(name.to_string(), false, connection.last_warning(name).await);
                return Ok(without_address(node.as_deref().unwrap_or("no node"), step));
            }
        },
    };
    let request =
        directory.settle(request, source.namespace().or(connection.default_namespace()), &own_addresses).await?;
    let backends = match &request.target {
        Some(target) => directory.backends(target, request.protocol),
        None => directory.backends(&"kube-system/kube-dns:53".parse()?, Protocol::Udp),
    };
    let (backend_addresses, backend_nodes): (Vec<_>, Vec<_>) = backends.into_iter().unzip();
    let mut nodes = directory.known_nodes(if named_nodes.is_empty() { &backend_nodes } else { named_nodes })?;
    nodes.retain(|node| *node != own_node);
    nodes.insert(0, own_node);
    let mut notices = Vec::new();
    if nodes.len() > MAX_NODES {
        let count = nodes.len();
        notices.push(format!("tracing only {MAX_NODES} of the {count} nodes that are involved. --node chooses them"));
        nodes.truncate(MAX_NODES);
    }

    let target = match &request.target {
        Some(target) => Some(target_for_node(target, &directory, request.protocol, &own_addresses)?),
        None => None,
    };
    let listed = request
        .target
        .as_ref()
        .map_or(Vec::new(), |target| listed_backends(target, &directory, request.protocol, &own_addresses));
    let backends = sample_across_nodes(&listed, MAX_BACKENDS);
    if backends.len() < listed.len() {
        notices.push(format!(
            "trying only {} of the {} backends, from as many nodes as possible",
            backends.len(),
            listed.len()
        ));
    }
    Ok(Planned::Trace(Box::new(Plan {
        pods_needed: PodsNeeded { nodes, namespace: connection.namespace, deadline: SHORT_DEADLINE },
        request: WhyRequest { pod: source, target, backends, ..request },
        filter: filter_for([backend_addresses, own_addresses].concat()),
        api_cache: directory.as_record(),
        notices,
    })))
}

impl Plan {
    /// Returns once the connection is being made. Only the pod's own node is essential.
    pub async fn start(mut self, pods: &Arc<AgentPods>) -> Result<Remote> {
        let nodes = &self.pods_needed.nodes;
        let mut launched = pods.launch_all(nodes).await;
        let own_pod = launched.remove(0).context(nodes[0].clone())?;
        let arrivals = Arc::default();
        let results = start_echoing(launched, &self.filter, &arrivals).await;
        let others = keep_started(&nodes[1..], results, &mut self.notices);
        connect(own_pod, &self.request, others, arrivals, &self.api_cache, self.notices).await
    }
}

/// Repeats a connection that a live trace has seen, in that trace's pods. `own_pod` is on the source's node.
pub async fn repeat(tuple: Tuple, own_pod: AgentPod, other_pods: Vec<AgentPod>, api_cache: &Record) -> Result<Remote> {
    in_pods(&WhyRequest::repeating(tuple), vec![tuple.src.address], own_pod, other_pods, api_cache).await
}

/// Runs a request that needs no API in pods that are there already. The others record these addresses.
pub(super) async fn in_pods(
    request: &WhyRequest,
    addresses: Vec<IpAddr>,
    own_pod: AgentPod,
    other_pods: Vec<AgentPod>,
    api_cache: &Record,
) -> Result<Remote> {
    let arrivals = Arc::default();
    let other_pods = other_pods.into_iter().take(FEW_NODES).map(Ok).collect();
    let results = start_echoing(other_pods, &filter_for(addresses), &arrivals).await;
    let others = results.into_iter().flatten().collect();
    connect(own_pod, request, others, arrivals, api_cache, Vec::new()).await
}

/// Runs `why` in `own_pod`, now that the other nodes are recording.
async fn connect(
    own_pod: AgentPod,
    request: &WhyRequest,
    mut feeds: Vec<Feed>,
    arrivals: Arc<Notify>,
    api_cache: &Record,
    notices: Vec<String>,
) -> Result<Remote> {
    // This tells the other nodes' analyses that their own findings are not the answer.
    feeds.iter_mut().for_each(|feed| feed.insert(Record::Probe(ProbeStep::Done)));
    let url_path = request.web.as_ref().map_or("", |web| &web.path);
    let arguments = why_arguments(request, !feeds.is_empty());
    feeds.insert(0, Feed::start(own_pod, arguments, briefing(url_path), arrivals.clone()).await?);
    Ok(Remote::new(feeds, arrivals, api_cache, Purpose::Why, notices))
}

fn why_arguments(request: &WhyRequest, has_other_nodes: bool) -> Vec<String> {
    let mut arguments = arguments("why");
    if request.protocol == Protocol::Udp {
        arguments.push("--udp".to_owned());
    }
    if let Some(timeout) = request.timeout {
        arguments.push(format!("--timeout={}ms", timeout.as_millis().max(1)));
    }
    arguments.extend(has_other_nodes.then(|| "--expect-echoes".to_owned()));
    arguments.push(format!("--count={}", request.count));
    arguments.extend(request.is_handshake_only.then(|| "--handshake-only".to_owned()));
    arguments.extend(request.backends.iter().map(|backend| format!("--backends={backend}")));
    arguments.extend(["--".to_owned(), request.pod.to_string()]);
    arguments.extend(request.web.as_ref().map(WebRequest::origin).or(request.target.as_ref().map(ToString::to_string)));
    arguments
}

fn without_address(node: &str, step: ProbeStep) -> Planned {
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let clock = Clock { unix_nanoseconds: now.as_nanos() as u64, ..Clock::default() };
    let header = Header { node: node.to_owned(), clock, ..Header::default() };
    let records = vec![
        Record::Node { name: node.to_owned(), netns: Default::default() },
        Record::Tick(Time::default()),
        Record::Probe(step),
        Record::Probe(ProbeStep::Done),
    ];
    Planned::NoAddress(header.into(), records)
}

/// The namespaces whose objects the answer can need, the pod's own first. Empty if it can need any.
async fn namespaces_needed(connection: &Connection, request: &WhyRequest) -> Vec<String> {
    let Some(own) = request.pod.namespace() else { return Vec::new() };
    let of_target = match &request.target {
        Some(TargetSpec::Address(target)) => match connection.namespace_with(target.address).await {
            Some(namespace) => Some(namespace),
            // Only whole lists show that an address is nobody's, or that it is a Service's external one.
            None => return Vec::new(),
        },
        Some(target) => target.namespace().map(str::to_owned),
        None => Some("default".to_owned()),
    };
    let mut others = BTreeSet::from([of_target.as_deref().unwrap_or(own), "kube-system"]);
    others.remove(own);
    std::iter::once(own).chain(others).map(str::to_owned).collect()
}

/// Resolves the target here, since the node does not ask the API server. What only DNS knows is left to the node.
fn target_for_node(
    target: &TargetSpec,
    directory: &Directory,
    protocol: Protocol,
    source_addresses: &[IpAddr],
) -> Result<TargetSpec> {
    if let TargetSpec::Host { .. } = target {
        return Ok(target.clone());
    }
    let error = match target.resolve(&directory.state, Scope::Cluster, protocol, source_addresses) {
        Ok(endpoint) => return Ok(TargetSpec::Address(endpoint)),
        Err(error) => error,
    };
    if let TargetSpec::Service { name, .. } = target {
        let cache = &directory.state.api_cache;
        let is_hidden_by_rbac = !cache.is_listed(Kind::Service, name.namespace().unwrap_or_default());
        let mut named = cache.all(Kind::Service, None).filter(|(found, _)| name.matches_whole(found));
        let is_headless = named.any(|(found, _)| cache.services().all(|entry| entry.name != *found));
        if is_hidden_by_rbac || is_headless {
            return Ok(target.clone());
        }
    }
    Err(error.into())
}

/// The ready endpoints of the Service's port that the target stands for.
fn listed_backends(
    target: &TargetSpec,
    directory: &Directory,
    protocol: Protocol,
    source_addresses: &[IpAddr],
) -> Vec<(Endpoint, Option<String>)> {
    let state = &directory.state;
    let Ok(endpoint) = target.resolve(state, Scope::Cluster, protocol, source_addresses) else { return Vec::new() };
    let service = state.service_at(protocol, endpoint);
    service.map_or(Vec::new(), |service| state.api_cache.backends(service, endpoint.address.is_ipv4()))
}

fn filter_for(addresses: Vec<IpAddr>) -> Filter {
    if addresses.len() > MAX_FILTER_ADDRESSES {
        return Filter::default();
    }
    Filter { hosts: addresses.into_iter().map(Into::into).collect(), ..Filter::default() }
}
