//! Finds, in the API's objects, the pods and nodes that arguments refer to.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use podpath_model::{
    ApiCache, ApiChange, ApiPod, Filter, Kind, NodeState, Object, ObjectName, PodSelector, Protocol, Record,
    spec::{
        NamePattern, ObjectSpec, PodSpec, Scope, Surroundings, TargetSpec, WhyRequest, WorkloadKind, did_you_mean,
        labelled_pods, likeliest_to_fail, misspelt_namespace, service_in_dns,
    },
};
use tokio::time::timeout;

use crate::api::{Changes, Connection};

const LISTING_TIMEOUT: Duration = Duration::from_secs(60);

/// What a POD argument turns out to be.
pub enum Located<'a> {
    Pod(&'a ObjectName, &'a ApiPod),
    Node(String),
}

/// The cluster, as the API server has it.
pub struct Directory {
    connection: Connection,
    /// Only its API cache is filled in.
    pub state: NodeState,
    /// What has changed since it was read.
    pub changes: Changes,
}

/// Refuses the forms of POD that only a node can resolve. It needs no request to the API server.
pub fn check_form(spec: &PodSpec) -> Result<()> {
    match spec {
        PodSpec::Node(None) => bail!("say which node, as in node/NAME. For a pod called so, give pod/node"),
        PodSpec::Netns(_) | PodSpec::Pid(_) => {
            bail!("{spec} means something only on one node. Run podpath on that node, or name a pod")
        }
        PodSpec::Inbound(client) => bail!("only `why` takes {client}"),
        _ => Ok(()),
    }
}

impl Directory {
    /// Lists these namespaces, or all that the user may see if none is given.
    pub async fn read(connection: &Connection, namespaces: Vec<String>) -> Result<Self> {
        let mut changes = connection.watch(namespaces).await?;
        let mut listed = Vec::new();
        let listing = async {
            while let Some(change) = changes.recv().await {
                if *listed.push_mut(change) == ApiChange::Settled {
                    break;
                }
            }
        };
        if timeout(LISTING_TIMEOUT, listing).await.is_err() {
            bail!(
                "the API server has not listed the cluster's objects in {LISTING_TIMEOUT:?}. -v shows its errors. For \
                 `check`, and for `why` with a TARGET by name, -n makes the lists shorter"
            );
        }
        let mut state = NodeState::default();
        state.apply(&Record::Api(listed.into()));
        Ok(Self { connection: connection.clone(), state, changes })
    }

    fn cache(&self) -> &ApiCache {
        &self.state.api_cache
    }

    /// All the objects as one record, for the nodes' analyses.
    pub fn as_record(&self) -> Record {
        Record::Api(self.cache().changes())
    }

    pub async fn locate(&self, spec: &PodSpec) -> Result<Located<'_>> {
        let cache = self.cache();
        if let Some(error) = misspelt_namespace(spec.namespace(), &self.state, Scope::Cluster) {
            return Err(error.into());
        }
        let name = match spec {
            PodSpec::Name(pattern) => {
                match pattern.pick("pod", cache.pods(None).map(|(name, _)| name).collect(), Scope::Cluster, "") {
                    // A finding names a node so.
                    Err(_) if self.has_node(pattern.name()) => return Ok(Located::Node(pattern.name().to_owned())),
                    picked => picked?,
                }
            }
            PodSpec::Labels { namespace, selector } => {
                let pods = labelled_pods(selector, namespace.as_slice(), &self.state, Scope::Cluster)?;
                likeliest_to_fail(pods.into_iter()).context("no pod has those labels")?
            }
            PodSpec::Address(address) if let Some(node) = cache.holder(Kind::Node, *address) => {
                return Ok(Located::Node(node.name.to_string()));
            }
            PodSpec::Address(address) => cache
                .holder(Kind::Pod, *address)
                .with_context(|| format!("no pod or node has the address {address}"))?,
            PodSpec::Node(Some(name)) => return Ok(Located::Node(self.known_node(name)?)),
            PodSpec::Workload(kind, name) => self.pod_of_workload(*kind, name).await?,
            PodSpec::Node(None) | PodSpec::Netns(_) | PodSpec::Pid(_) | PodSpec::Inbound(_) => {
                return Err(check_form(spec).expect_err("it refuses these forms"));
            }
        };
        Ok(Located::Pod(name, cache.pod(name).context("the pod went away")?))
    }

    async fn pod_of_workload(&self, kind: WorkloadKind, name: &NamePattern) -> Result<&ObjectName> {
        // With -A, the names of its pods tell its namespace.
        let mut named_after = self.cache().pods(None).map(|(pod, _)| pod).filter(|pod| kind.names(pod, name));
        let namespace = name.namespace().or_else(|| named_after.next().map(|pod| &*pod.namespace));
        let workload = ObjectName::new(namespace.unwrap_or(&self.connection.namespace), name.name());
        let selector = self.connection.workload_selector(kind, &workload).await?;
        let pods = self.cache().pods(None);
        let own = pods.filter(|(name, pod)| name.namespace == workload.namespace && selector.matches(&pod.labels));
        likeliest_to_fail(own).with_context(|| format!("the {} {workload} has no pod", kind.name()))
    }

    /// Settles the request's target for a client in that namespace, which has these addresses.
    pub async fn settle(
        &self,
        mut request: WhyRequest,
        namespace: Option<&str>,
        source: &[IpAddr],
    ) -> Result<WhyRequest> {
        let around = Surroundings { state: &self.state, scope: Scope::Cluster, namespace, source };
        if let Some(TargetSpec::Object { object: ObjectSpec::Workload(kind, name), port }) = &request.target {
            let name = namespace.map_or(name.clone(), |namespace| name.clone().within(namespace));
            let pod = self.pod_of_workload(*kind, &name).await?;
            request.target = Some(around.pod_of_workload(pod, port.as_deref(), request.protocol)?);
        }
        Ok(request.settled(around)?)
    }

    /// What `--pod` selects.
    pub async fn selector(&self, spec: &PodSpec) -> Result<PodSelector> {
        if let PodSpec::Name(pattern) = spec
            && self.state.all_pods().any(|(name, _)| pattern.matches(name))
        {
            return Ok(PodSelector::by_name(pattern.clone(), &self.state));
        }
        let pattern = match (self.locate(spec).await?, spec) {
            // The names of the workload's pods start so, those to come included.
            (_, PodSpec::Workload(_, name)) => format!("{name}-").parse()?,
            (Located::Pod(name, _), _) => name.into(),
            (Located::Node(name), _) => match self.cache().get(Kind::Node, &ObjectName::new("", &*name)) {
                Some(Object::Node(node)) => return Ok(PodSelector::Addresses(node.addresses.clone())),
                _ => bail!("RBAC does not allow listing nodes. Give the addresses of {name} with --host"),
            },
        };
        Ok(PodSelector::by_name(pattern, &self.state))
    }

    /// The addresses that a connection to the target can end at, each with its node.
    pub fn backends(&self, target: &TargetSpec, protocol: Protocol) -> Vec<(IpAddr, String)> {
        if let TargetSpec::Host { name, .. } = target {
            let Some(service) = service_in_dns(name, Some(&self.connection.namespace)) else { return Vec::new() };
            return self.ready_endpoints(&ObjectName::new(service.namespace().unwrap_or_default(), service.name()));
        }
        let Ok(endpoint) = target.resolve(&self.state, Scope::Cluster, protocol, &[]) else { return Vec::new() };
        match self.state.service_at(protocol, endpoint) {
            Some(service) => self.ready_endpoints(&service.name),
            None => Vec::from_iter(self.node_of(endpoint.address).map(|node| (endpoint.address, node))),
        }
    }

    fn ready_endpoints(&self, service: &ObjectName) -> Vec<(IpAddr, String)> {
        let endpoints = self.cache().endpoints(service).unwrap_or_default();
        let ready = endpoints.into_iter().filter(|endpoint| endpoint.is_ready);
        ready.filter_map(|endpoint| Some((endpoint.address, self.node_of(endpoint.address)?))).collect()
    }

    /// The node that has the address, itself or in one of its pods.
    pub fn node_of(&self, address: IpAddr) -> Option<String> {
        match self.cache().holder(Kind::Pod, address) {
            Some(pod) => self.cache().pod(pod)?.node.clone(),
            None => Some(self.cache().holder(Kind::Node, address)?.name.to_string()),
        }
    }

    /// Checks that the node exists, if the user may list nodes.
    fn known_node(&self, name: &str) -> Result<String> {
        let name = name.trim().to_lowercase();
        let name = name.trim_start_matches("node/");
        if self.cache().is_listed(Kind::Node, "") && !self.has_node(name) {
            let hint = did_you_mean(name, self.cache().all(Kind::Node, None).map(|(node, _)| &*node.name));
            bail!(
                "the cluster has no node called {name:.80}. {}",
                hint.as_deref().unwrap_or("See `kubectl get nodes`")
            );
        }
        Ok(name.to_owned())
    }

    fn has_node(&self, name: &str) -> bool {
        self.cache().get(Kind::Node, &ObjectName::new("", name)).is_some()
    }

    /// The checked names, in order and each once.
    pub fn known_nodes(&self, names: &[String]) -> Result<Vec<String>> {
        let names: BTreeSet<_> = names.iter().map(|name| self.known_node(name)).collect::<Result<_>>()?;
        Ok(names.into_iter().collect())
    }

    /// Every node that runs Linux.
    pub fn all_nodes(&self) -> Result<Vec<String>> {
        ensure!(self.cache().is_listed(Kind::Node, ""), "RBAC does not allow listing nodes. Name them with --node");
        let nodes = self.cache().all(Kind::Node, None);
        let on_linux = nodes.filter(|(_, node)| matches!(node, Object::Node(node) if node.is_linux));
        Ok(on_linux.map(|(name, _)| name.name.to_string()).collect())
    }

    /// The nodes of the pods that the filter selects, and of its Services' backends and likely clients.
    pub fn nodes_for(&self, filter: &Filter) -> Result<Vec<String>> {
        let mut namespaces: Vec<_> = filter.namespaces.iter().map(String::as_str).collect();
        namespaces.extend(filter.services.iter().filter_map(NamePattern::namespace));
        if filter.pods.is_empty() && namespaces.is_empty() {
            return self.all_nodes();
        }
        let is_selected = |name: &ObjectName| match &filter.pods[..] {
            [] => namespaces.contains(&&*name.namespace),
            selectors => selectors.iter().any(|selector| selector.names(name)),
        };
        let selected = self.cache().pods(None).filter(|(name, _)| is_selected(name));
        let mut nodes: BTreeSet<_> = selected.filter_map(|(_, pod)| pod.node.clone()).collect();
        for selector in &filter.pods {
            if let PodSelector::Addresses(addresses) = selector {
                nodes.extend(addresses.iter().filter_map(|&address| self.node_of(address)));
            }
        }
        Ok(nodes.into_iter().collect())
    }
}
