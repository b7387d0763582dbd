//! Finds the network namespace that a POD argument means.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result, anyhow, bail};
use podpath_model::{
    NetnsId, ObjectName,
    spec::{NamePattern, PodSpec, Scope, Surroundings, WhyRequest, labelled_pods, likeliest_to_fail},
};

use super::{LocalNode, NodeWatcher};
use crate::{
    kernel::{Locator, NetnsHandle},
    kube,
    kube::{LOGS_FOLDER, RESULTS_FOLDER, Sandbox},
};

pub enum Origin {
    /// The node's own namespace or a pod's, and what to call it.
    Namespace { label: String, pod: Option<ObjectName>, netns: NetnsHandle },
    /// A pod that the node knows of, and that has no network namespace.
    NoSandbox { name: ObjectName },
}

impl LocalNode {
    pub(crate) async fn locate(&mut self, spec: &PodSpec) -> Result<Origin> {
        let needs_api = match spec {
            // A pod that is stuck early has left nothing on the node yet.
            PodSpec::Name(pattern) => pick_pod(pattern, &local_pod_names(&self.watcher)).is_err(),
            // The node's Kubernetes name need not be its host name.
            PodSpec::Node(Some(name)) => !name.eq_ignore_ascii_case(&self.state().name),
            PodSpec::Labels { .. } => true,
            _ => false,
        };
        if needs_api {
            self.await_api().await;
        }
        locate(&mut self.watcher, spec)
    }

    /// Settles the request's target for a client with these addresses. `pod` is that client, if it is one.
    pub(crate) async fn settle(
        &mut self,
        request: &WhyRequest,
        pod: Option<&ObjectName>,
        source: &[IpAddr],
    ) -> Result<WhyRequest> {
        let namespace = pod.map(|pod| &*pod.namespace);
        let so_far = Surroundings { state: self.state(), scope: Scope::Node, namespace, source };
        if request.target.as_ref().is_some_and(|target| so_far.needs_api(target)) {
            self.await_api().await;
        }
        Ok(request.clone().settled(Surroundings { state: self.state(), scope: Scope::Node, namespace, source })?)
    }
}

fn locate(watcher: &mut NodeWatcher, spec: &PodSpec) -> Result<Origin> {
    match spec {
        PodSpec::Node(Some(name)) if !name.eq_ignore_ascii_case(&watcher.state().name) => {
            bail!("this node is {}. Run podpath on {name:.80}, or use `kubectl podpath`", watcher.state().name)
        }
        PodSpec::Node(_) => node(watcher),
        PodSpec::Workload(kind, name) => bail!(
            "only `kubectl podpath` can find a {}'s pods. On a node, give the start of a pod's name, as in \
             {name:.80}-, or pod/NAMESPACE/NAME",
            kind.name()
        ),
        PodSpec::Inbound(client) => {
            bail!("only `kubectl podpath why` takes {client}. On a node, filter by the port while the client tries")
        }
        PodSpec::Name(pattern) => by_name(watcher, pattern),
        PodSpec::Labels { namespace, selector } => {
            let state = watcher.state();
            let pods = labelled_pods(selector, namespace.as_slice(), state, Scope::Node)?;
            let here = pods.iter().copied().filter(|(_, pod)| pod.node.as_ref() == Some(&state.name));
            // For a pod of another node, the error says which.
            let pattern = likeliest_to_fail(here).unwrap_or(pods[0].0).into();
            by_name(watcher, &pattern)
        }
        PodSpec::Address(address) if watcher.state().node.owns(*address) => node(watcher),
        PodSpec::Address(address) => {
            if let Some(pod) = watcher.state().pod_at(*address) {
                return pod_origin(watcher, pod.netns, pod.name.clone(), pod.label());
            }
            let recorded = watcher.sandboxes().find(|(sandbox, _)| sandbox.addresses().any(|held| held == *address));
            let name = recorded.and_then(|(sandbox, _)| sandbox.pod.clone());
            named(
                watcher,
                name.with_context(|| format!("no pod on this node has the address {address}. {RUN_ON_ITS_NODE}"))?,
            )
        }
        PodSpec::Netns(path) => {
            let [on_host, local] = Locator::named(path);
            let locator = if on_host.open(&watcher.host).is_ok() { on_host } else { local };
            adopt(watcher, Sandbox::default(), locator, format!("netns:{}", path.display()))
        }
        PodSpec::Pid(pid) => {
            let locator = Locator::of_process(&watcher.host.proc().join(pid.to_string()));
            adopt(watcher, Sandbox::default(), locator, format!("pid:{pid}"))
        }
    }
}

const RUN_ON_ITS_NODE: &str = "Run podpath on the pod's node (kubectl get pod -o wide)";

fn node(watcher: &NodeWatcher) -> Result<Origin> {
    let netns = Locator::own().open(&watcher.host)?;
    Ok(Origin::Namespace { label: watcher.state().name.clone(), pod: None, netns })
}

/// The pods that the CNI's results and the kubelet's log folders name.
fn local_pod_names(watcher: &NodeWatcher) -> BTreeSet<ObjectName> {
    let logged = kube::logged_pods(&watcher.host);
    let sandboxes = watcher.sandboxes().map(|(sandbox, _)| sandbox).chain(&logged);
    sandboxes.filter_map(|sandbox| sandbox.pod.clone()).collect()
}

fn pick_pod(pattern: &NamePattern, names: &BTreeSet<ObjectName>) -> Result<ObjectName> {
    Ok(pattern.pick("pod", names.iter().collect(), Scope::Node, RUN_ON_ITS_NODE)?.clone())
}

fn by_name(watcher: &mut NodeWatcher, pattern: &NamePattern) -> Result<Origin> {
    let mut names = local_pod_names(watcher);
    if let Ok(name) = pick_pod(pattern, &names) {
        return named(watcher, name);
    }
    let state = watcher.state();
    // A finding names the node so.
    if pattern.name().eq_ignore_ascii_case(&state.name) {
        return node(watcher);
    }
    let (here, elsewhere): (Vec<_>, Vec<_>) =
        state.api_cache.pods(None).partition(|(_, pod)| pod.node.as_ref().is_none_or(|node| *node == state.name));
    names.extend(here.into_iter().map(|(name, _)| name.clone()));
    if !names.iter().any(|name| pattern.matches(name))
        && let Some((name, pod)) = elsewhere.iter().find(|(name, _)| pattern.matches(name))
    {
        bail!(
            "{name} runs on {}. Run podpath there, or use `kubectl podpath why`",
            pod.node.as_deref().unwrap_or_default()
        );
    }
    if names.is_empty() {
        bail!(
            "no pod is listed in {} or {}. Run podpath on a node; in a pod, mount the node's files at /host or \
             give --host-root. An address, netns:NAME or pid:N works without those files",
            watcher.host.display(RESULTS_FOLDER),
            watcher.host.display(LOGS_FOLDER),
        );
    }
    named(watcher, pick_pod(pattern, &names)?)
}

fn named(watcher: &mut NodeWatcher, name: ObjectName) -> Result<Origin> {
    let label = name.to_string();
    // While a sandbox is being replaced there can be two. The one with an address is the one in use.
    let pods = watcher.state().pods.iter().filter(|pod| pod.name.as_ref() == Some(&name));
    if let Some(pod) = pods.max_by_key(|pod| !pod.addresses.is_empty()) {
        return pod_origin(watcher, pod.netns, Some(name), label);
    }
    let is_this_pod = |sandbox: &Sandbox| sandbox.pod.as_ref() == Some(&name);
    let recorded: Vec<_> = watcher.sandboxes().filter(|(sandbox, _)| is_this_pod(sandbox)).cloned().collect();
    if let Some(netns) = recorded.iter().find_map(|(_, netns)| *netns) {
        return pod_origin(watcher, Some(netns), Some(name), label);
    }
    let sandboxes = kube::logged_pods(&watcher.host).into_iter().filter(is_this_pod);
    for sandbox in sandboxes.chain(recorded.into_iter().map(|(sandbox, _)| sandbox)) {
        if let Some(process) = sandbox.pod_uid.as_deref().and_then(|uid| kube::process_of(&watcher.host, uid)) {
            return adopt(watcher, sandbox, Locator::of_process(&process), label);
        }
    }
    Ok(Origin::NoSandbox { name })
}

fn adopt(watcher: &mut NodeWatcher, sandbox: Sandbox, locator: Locator, label: String) -> Result<Origin> {
    let netns = locator.open(&watcher.host).map_err(|error| {
        anyhow!("cannot open the network namespace of {label}: {error}. `ip netns list` and `lsns -t net` show those that exist")
    })?;
    let sandbox_pod = sandbox.pod.clone();
    if watcher.state().netns(netns.id).is_none() {
        watcher.adopt(sandbox, locator)?;
    }
    let pod = watcher.state().pod_in(netns.id).and_then(|pod| pod.name.clone()).or(sandbox_pod);
    let label = pod.as_ref().map_or(label, ObjectName::to_string);
    pod_origin(watcher, Some(netns.id), pod, label)
}

fn pod_origin(watcher: &NodeWatcher, netns: Option<NetnsId>, pod: Option<ObjectName>, label: String) -> Result<Origin> {
    if netns == Some(watcher.state().node.id) {
        return Ok(Origin::Namespace { label, pod, netns: Locator::own().open(&watcher.host)? });
    }
    if netns.is_some_and(|id| watcher.state().pod_in(id).is_none()) {
        bail!(
            "{label} is not wired to the network namespace that podpath runs in. {RUN_ON_ITS_NODE}; \
             in a pod, podpath needs hostNetwork: true"
        );
    }
    match netns.and_then(|id| watcher.open(id)) {
        Some(netns) => Ok(Origin::Namespace { label, pod, netns }),
        None => bail!(
            "the network namespace of {label} cannot be opened from here. In a pod, podpath needs hostPID: true, \
             or the node's files mounted at /host"
        ),
    }
}
