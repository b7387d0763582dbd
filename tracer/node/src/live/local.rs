//! The node that podpath runs on, before tracing starts: its state, and the names that arguments can refer to.

use std::{env, io, path::Path};

use anyhow::{Context, Result};
use podpath_model::{
    Filter, Header, NetnsId, NodeState, ObjectName, PodSelector, ProbeStep, Record, Versions,
    spec::{FilterSpec, PodSpec, Scope},
};

use super::{ApiUpdates, NodeWatcher, Origin};
use crate::{
    capture::{self, CaptureError},
    kernel::{self, Host, versions},
    kube::{self, Resolver},
};

pub struct LocalNode {
    pub(crate) watcher: NodeWatcher,
    pub(super) api: ApiUpdates,
}

impl LocalNode {
    /// Reads the calling thread's network namespace. `host_root` is where the node's files are.
    pub fn open(host_root: Option<&Path>) -> Result<Self> {
        if !kernel::is_privileged() {
            return Err(CaptureError::NoPrivilege.into());
        }
        let host = Host::open(host_root).with_context(|| {
            format!("cannot read the node's files at {}", host_root.unwrap_or("/".as_ref()).display())
        })?;
        // A pod can be given its node's Kubernetes name. With hostNetwork it has the node's host name anyway.
        let name = match env::var("NODE_NAME") {
            Ok(name) if !name.is_empty() => name,
            _ => nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
        };
        let watcher = NodeWatcher::start(host, name).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => CaptureError::NoPrivilege.into(),
            _ => anyhow::Error::new(error).context("cannot read the node's network state"),
        })?;
        Ok(Self { watcher, api: ApiUpdates::fixed(&[]) })
    }

    /// Adds the API server's names to what the node itself knows.
    pub fn use_api(&mut self, api: ApiUpdates) {
        self.api = api;
    }

    pub fn host(&self) -> &Host {
        &self.watcher.host
    }

    pub fn state(&self) -> &NodeState {
        self.watcher.state()
    }

    /// Waits briefly for the API server's first lists. It is called only for a name that the node does not know.
    pub(crate) async fn await_api(&mut self) {
        if let Some(record) = self.api.take_listed().await {
            self.watcher.publish(record);
        }
    }

    /// Takes in what the API server has said since.
    pub(crate) fn follow_api(&mut self) {
        if let Some(record) = self.api.take() {
            self.watcher.publish(record);
        }
    }

    /// The DNS settings of a pod in this namespace, or of the node.
    pub(crate) fn resolver(&self, netns: NetnsId, pod: Option<&ObjectName>) -> Option<Resolver> {
        let is_own = |sandbox: &&kube::Sandbox| pod.is_some() && sandbox.pod.as_ref() == pod;
        if netns != self.state().node.id {
            let sandbox = self.watcher.sandboxes().map(|(sandbox, _)| sandbox).find(is_own);
            return Resolver::of_pod(self.host(), Some(netns), sandbox);
        }
        // A pod on the host network can have the cluster's DNS all the same.
        let logged = kube::logged_pods(self.host());
        let mut own = logged.iter().filter(is_own);
        own.find_map(|sandbox| Resolver::of_pod(self.host(), None, Some(sandbox)))
            .or_else(|| Resolver::of_node(self.host()))
    }

    pub fn header(&self, filter: Filter) -> Header {
        let kernel = nix::sys::utsname::uname().map(|names| names.release().to_string_lossy().into_owned());
        let versions = Versions {
            podpath: env!("CARGO_PKG_VERSION").to_owned(),
            kernel: kernel.unwrap_or_default(),
            architecture: env::consts::ARCH.to_owned(),
            os_image: versions::os_image(self.host()),
            systemd: versions::systemd(self.host()),
            cni: versions::cni(self.host()),
        };
        Header {
            node: self.state().name.clone(),
            versions,
            clock: capture::clock(),
            filter,
            redacted: false,
            thinned: None,
        }
    }

    /// The records of `doctor`: the node's whole state, and the request to examine it.
    pub fn examination(&self) -> Vec<Record> {
        let mut records = self.watcher.state_with_snapshots().records();
        records.push(Record::Tick(capture::now()));
        records.extend([ProbeStep::Examination, ProbeStep::Done].map(Record::Probe));
        records
    }

    pub(super) async fn resolve_filter(&mut self, spec: &FilterSpec) -> Result<Filter> {
        let mut pods = Vec::new();
        for pod in &spec.pods {
            pods.push(self.selector(pod).await?);
        }
        if let Ok(filter) = spec.resolve(pods.clone(), self.state(), Scope::Node) {
            return Ok(filter);
        }
        self.await_api().await;
        Ok(spec.resolve(pods, self.state(), Scope::Node)?)
    }

    async fn selector(&mut self, spec: &PodSpec) -> Result<PodSelector> {
        if let Some(selector) = self.selector_of_known_pods(spec) {
            return Ok(selector);
        }
        let origin = self.locate(spec).await;
        // `locate` may have waited for the API server, which also lists the pods of other nodes.
        if let Some(selector) = self.selector_of_known_pods(spec) {
            return Ok(selector);
        }
        let state = self.state();
        Ok(match origin? {
            Origin::Namespace { netns, .. } => {
                let addresses = state.netns(netns.id).iter().flat_map(|netns| netns.reachable_addresses()).collect();
                match spec {
                    PodSpec::Name(pattern) if netns.id == state.node.id => {
                        PodSelector::HostNetwork(pattern.clone(), addresses)
                    }
                    _ => PodSelector::Addresses(addresses),
                }
            }
            // The pod's traffic is shown once it has a sandbox.
            Origin::NoSandbox { name } => PodSelector::by_name((&name).into(), state),
        })
    }

    fn selector_of_known_pods(&self, spec: &PodSpec) -> Option<PodSelector> {
        let PodSpec::Name(pattern) = spec else { return None };
        let is_known = self.state().all_pods().any(|(name, _)| pattern.matches(name));
        is_known.then(|| PodSelector::by_name(pattern.clone(), self.state()))
    }
}
