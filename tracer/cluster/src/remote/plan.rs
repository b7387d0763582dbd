//! Works out from the API which nodes a question involves, and what to ask of each.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use anyhow::{Context, Result, bail};
use kube::Client;
use podpath_model::{
    ApiPod, Filter, Kind, NodeState, Object, ObjectName, PodSelector, Protocol,
    spec::{NamePattern, TargetSpec},
};

use crate::{api, api::ApiFeed, launch};

const WORKLOADS: [(&[&str], &str); 3] = [
    (&["deploy", "deployment", "deployments", "deployment.apps"], "Deployment"),
    (&["sts", "statefulset", "statefulsets", "statefulset.apps"], "StatefulSet"),
    (&["ds", "daemonset", "daemonsets", "daemonset.apps"], "DaemonSet"),
];
const LISTING_TIME: Duration = Duration::from_secs(60);
const ELSEWHERE: &str = "Check the namespace (-n) and the context";

/// POD as kubectl's users write it.
pub enum PodRef {
    Pod(NamePattern),
    Address(IpAddr),
    Node(String),
    Workload(&'static str, ObjectName),
}

impl PodRef {
    pub fn parse(text: &str, namespace: &str) -> Result<Self> {
        let text = text.trim().trim_matches(['"', '\'']).to_lowercase();
        if let Ok(address) = text.trim_matches(['[', ']']).parse() {
            return Ok(Self::Address(address));
        }
        let workload =
            |word: &str| WORKLOADS.into_iter().find(|(words, _)| words.contains(&word)).map(|(_, kind)| kind);
        Ok(match text.split('/').collect::<Vec<_>>()[..] {
            ["node" | "nodes", name] => Self::Node(name.to_owned()),
            [word, name] if let Some(kind) = workload(word) => Self::Workload(kind, ObjectName::new(namespace, name)),
            [word, namespace, name] | [namespace, word, name] if let Some(kind) = workload(word) => {
                Self::Workload(kind, ObjectName::new(namespace, name))
            }
            ["pod" | "pods", name] | [name] if !name.contains(':') => {
                Self::Pod(name.parse::<NamePattern>()?.within(namespace))
            }
            ["pod" | "pods", namespace, name] | [namespace, name] if !text.contains(':') => {
                Self::Pod(format!("{namespace}/{name}").parse()?)
            }
            _ => bail!("give NAMESPACE/NAME, NAME, deploy/NAME, node/NAME or an address"),
        })
    }

    /// `None` if it can be in any.
    pub fn namespace(&self) -> Option<String> {
        match self {
            Self::Pod(pattern) => pattern.namespace().map(str::to_owned),
            Self::Workload(_, name) => Some(name.namespace.to_string()),
            Self::Address(_) | Self::Node(_) => None,
        }
    }
}

/// The cluster, as the API has it.
pub struct Directory {
    pub client: Client,
    /// Only its api_cache is filled in.
    pub state: NodeState,
}

impl Directory {
    /// Of these namespaces, or of all if there are none; if that is not allowed, of `home` alone.
    pub fn read(client: Client, mut namespaces: Vec<String>, home: &str) -> Result<(Self, ApiFeed)> {
        if let Err(error) = api::list_a_pod(&client, namespaces.first().map(String::as_str)) {
            let may_narrow =
                namespaces.is_empty() && matches!(&error, kube::Error::Api(status) if status.is_forbidden());
            if may_narrow { api::list_a_pod(&client, Some(home)) } else { Err(error) }.map_err(launch::explain)?;
            namespaces = vec![home.to_owned()];
        }
        let (mut feed, mut state) = (ApiFeed::with_client(client.clone(), namespaces), NodeState::default());
        feed.take(LISTING_TIME).iter().for_each(|record| state.apply(record));
        anyhow::ensure!(
            state.api_cache.is_settled(),
            "the API has not listed the pods in {LISTING_TIME:?}. -n makes the list shorter"
        );
        Ok((Self { client, state }, feed))
    }

    /// Of a workload's pods, one that is not ready is the likeliest to have the fault.
    pub fn pod(&self, question: &PodRef) -> Result<(&ObjectName, &ApiPod)> {
        let api_cache = &self.state.api_cache;
        let name = match question {
            PodRef::Pod(pattern) => pattern
                .pick("pod", api_cache.pods(None).map(|(name, _)| name).collect(), ELSEWHERE)
                .map_err(in_cluster)?,
            PodRef::Address(address) => {
                api_cache.holder(Kind::Pod, *address).with_context(|| format!("no pod has the address {address}"))?
            }
            PodRef::Workload(kind, name) => {
                let selector = api::workload_selector(&self.client, kind, name).map_err(launch::explain)?;
                let pods = api_cache
                    .pods(None)
                    .filter(|(pod, found)| pod.namespace == name.namespace && selector.matches(&found.labels));
                pods.min_by_key(|(_, pod)| (pod.addresses.is_empty(), pod.is_ready))
                    .with_context(|| format!("the {kind} {name} has no pod"))?
                    .0
            }
            PodRef::Node(_) => bail!("a node is no pod"),
        };
        Ok((name, api_cache.pod(name).context("the pod went away")?))
    }

    pub fn selector(&self, question: &PodRef) -> Result<PodSelector> {
        let pattern = match question {
            PodRef::Pod(pattern) if self.state.all_pods().any(|(name, _)| pattern.matches(name)) => pattern.clone(),
            // Its pods to come are called so too.
            PodRef::Workload(_, name) => self.pod(question).and_then(|_| Ok(format!("{name}-").parse()?))?,
            _ => self.pod(question)?.0.into(),
        };
        Ok(PodSelector::by_name(pattern, &self.state))
    }

    /// The addresses that a connection to the target can end at, each with its node.
    pub fn backends(&self, target: &TargetSpec, namespace: &str, protocol: Protocol) -> Vec<(IpAddr, String)> {
        let (state, api_cache) = (&self.state, &self.state.api_cache);
        let of_service = |service: &ObjectName| {
            let endpoints = api_cache.endpoints(service).unwrap_or_default();
            endpoints
                .into_iter()
                .filter(|endpoint| endpoint.is_ready)
                .filter_map(|endpoint| self.located(endpoint.address))
                .collect()
        };
        if let TargetSpec::Host { name, .. } = target {
            let mut labels = name.split('.');
            return of_service(&ObjectName::new(
                labels.clone().nth(1).unwrap_or(namespace),
                labels.next().unwrap_or_default(),
            ));
        }
        let Ok(endpoint) = target.resolve(state, protocol, &[]) else { return Vec::new() };
        match state.service_at(protocol, endpoint) {
            Some(service) => of_service(&service.name),
            None => self.located(endpoint.address).into_iter().collect(),
        }
    }

    fn located(&self, address: IpAddr) -> Option<(IpAddr, String)> {
        let api_cache = &self.state.api_cache;
        let of_pod = api_cache.holder(Kind::Pod, address).and_then(|name| api_cache.pod(name)?.node.clone());
        Some((address, of_pod.or_else(|| Some(api_cache.holder(Kind::Node, address)?.name.to_string()))?))
    }

    /// Each once, and checked if the nodes may be listed.
    pub fn known_nodes(&self, names: &[String]) -> Result<Vec<String>> {
        let (api_cache, names) = (
            &self.state.api_cache,
            names
                .iter()
                .map(|name| name.trim().to_lowercase().trim_start_matches("node/").to_owned())
                .collect::<BTreeSet<_>>(),
        );
        let is_unknown = |name: &&String| {
            api_cache.is_listed(Kind::Node, "")
                && api_cache.get(Kind::Node, &ObjectName::new("", name.as_str())).is_none()
        };
        if let Some(unknown) = names.iter().find(is_unknown) {
            bail!("the cluster has no node called {unknown:.80} (kubectl get nodes)");
        }
        Ok(names.into_iter().collect())
    }

    pub fn all_nodes(&self) -> Result<Vec<String>> {
        let api_cache = &self.state.api_cache;
        anyhow::ensure!(
            api_cache.is_listed(Kind::Node, ""),
            "RBAC does not allow listing nodes. Name them with --node"
        );
        let nodes =
            api_cache.all(Kind::Node, None).filter(|(_, node)| matches!(node, Object::Node(node) if node.is_linux));
        Ok(nodes.map(|(name, _)| name.name.to_string()).collect())
    }

    /// Those of the pods that the filter selects, and of its Services' backends and likely clients.
    pub fn nodes_for(&self, filter: &Filter) -> Result<Vec<String>> {
        let api_cache = &self.state.api_cache;
        let namespaces: Vec<_> = filter
            .namespaces
            .iter()
            .map(String::as_str)
            .chain(filter.services.iter().filter_map(NamePattern::namespace))
            .collect();
        let is_selected = |name: &ObjectName| match &filter.pods[..] {
            [] => namespaces.contains(&&*name.namespace),
            pods => pods.iter().any(|selector| selector.names(name)),
        };
        let nodes: BTreeSet<_> = api_cache
            .pods(None)
            .filter(|(name, _)| is_selected(name))
            .filter_map(|(_, pod)| pod.node.clone())
            .collect();
        if filter.pods.is_empty() && namespaces.is_empty() { self.all_nodes() } else { Ok(nodes.into_iter().collect()) }
    }
}

/// The same message, for names that were looked for in the API.
pub fn in_cluster(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow::anyhow!(
        error
            .to_string()
            .replace("this node knows no", "the cluster has no")
            .replace(", and that the pod runs on this node", "")
    )
}
