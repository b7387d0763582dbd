//! Starts podpath on nodes, in privileged pods. Kubernetes does the scheduling and the transport, and what comes back
//! is a recording.

mod binary;
mod errors;
mod exec;
mod manifest;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{DeleteParams, ListParams, PostParams},
};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

pub(crate) use self::exec::{Conversation, RemoteProcess};
pub use self::manifest::DEFAULT_IMAGE;
use self::{binary::Binaries, errors::Progress, exec::Container};
use crate::api::{Connection, explain};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const DELETE_TIMEOUT: Duration = Duration::from_secs(10);
const LIST_TIMEOUT: Duration = Duration::from_secs(2);
/// Most of a launch is waiting for a kubelet, and a node that is down takes its place for the whole timeout.
pub(crate) const LAUNCHES_AT_ONCE: usize = 128;
/// Each goes through the API server.
const UPLOADS_AT_ONCE: usize = 16;
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);

pub struct LaunchOptions {
    pub namespace: String,
    pub image: String,
    /// The kubelet ends a pod after this long, whatever happens.
    pub deadline: Duration,
    /// How long a node gets for each step of the start.
    pub start_timeout: Duration,
    pub priority_class: Option<String>,
}

/// The pods of one run. The caller must end with [`Self::delete_all`].
pub struct AgentPods {
    pods: Api<Pod>,
    pub options: LaunchOptions,
    binaries: Binaries,
    uploads: Semaphore,
    /// Every pod that has been asked for. `None` once they have been deleted.
    names: Mutex<Option<Vec<String>>>,
}

/// A running pod that has the binary. It gets heartbeats until its last clone is dropped.
#[derive(Clone)]
pub struct AgentPod {
    pub(crate) container: Container,
    _heartbeats: Arc<JoinSet<()>>,
}

/// Runs each job as a task, at most `limit` at a time, and returns the results in the order of the jobs.
pub(crate) async fn in_parallel<T: Send + 'static>(
    limit: usize,
    jobs: Vec<impl Future<Output = T> + Send + 'static>,
) -> Vec<T> {
    let permits = Arc::new(Semaphore::new(limit));
    let mut tasks = JoinSet::new();
    for (index, job) in jobs.into_iter().enumerate() {
        let permits = permits.clone();
        tasks.spawn(async move {
            let _permit = permits.acquire().await;
            (index, job.await)
        });
    }
    let mut results = tasks.join_all().await;
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

impl AgentPods {
    pub fn new(connection: &Connection, options: LaunchOptions) -> Arc<Self> {
        Arc::new(Self {
            pods: Api::namespaced(connection.client.clone(), &options.namespace),
            options,
            binaries: Binaries::default(),
            uploads: Semaphore::new(UPLOADS_AT_ONCE),
            names: Mutex::new(Some(Vec::new())),
        })
    }

    /// The results are in the order of `nodes`.
    pub(crate) async fn launch_all(self: &Arc<Self>, nodes: &[String]) -> Vec<Result<AgentPod>> {
        in_parallel(LAUNCHES_AT_ONCE, nodes.iter().map(|node| self.clone().launch(node.clone())).collect()).await
    }

    /// A plain pod on the pod network, for `check` to test from.
    pub(crate) async fn launch_test_pod(&self, node: &str) -> Result<()> {
        self.create(manifest::test_pod(node, &self.options)).await.map(drop)
    }

    /// Returns the pod's name, once it runs.
    async fn create(&self, mut pod: Pod) -> Result<String> {
        let name = format!("podpath-{:010x}", getrandom::u64().expect("there is a source of randomness") >> 24);
        match &mut *self.names.lock().expect("no holder panics") {
            Some(names) => names.push(name.clone()),
            None => bail!("interrupted"),
        }
        pod.metadata.name = Some(name.clone());
        let created = self.in_time(self.pods.create(&PostParams::default(), &pod)).await?;
        created.map_err(|error| errors::explain_create(error, &self.options.namespace))?;
        self.await_running(&name).await?;
        Ok(name)
    }

    pub(crate) async fn launch(self: Arc<Self>, node: String) -> Result<AgentPod> {
        let pod_name = self.create(manifest::pod(&node, &self.options)).await?;
        let container = Container { pods: self.pods.clone(), pod_name, timeout: self.options.start_timeout };
        let mut heartbeats = JoinSet::new();
        heartbeats.spawn(container.clone().keep_alive());
        let machine = container.run("uname -m", &[]).await?;
        let binary = self.binaries.gzipped(machine.trim()).await?;
        let _turn = self.uploads.acquire().await?;
        container.run(&manifest::upload_script(binary.len()), &binary).await?;
        Ok(AgentPod { container, _heartbeats: heartbeats.into() })
    }

    async fn in_time<T>(&self, request: impl Future<Output = T>) -> Result<T> {
        timeout(self.options.start_timeout, request).await.map_err(|_| anyhow!("the API server did not answer"))
    }

    async fn await_running(&self, name: &str) -> Result<()> {
        let LaunchOptions { image, start_timeout, .. } = &self.options;
        let started = Instant::now();
        loop {
            let pod = self.in_time(self.pods.get(name)).await?.map_err(explain)?;
            match errors::progress(&pod, image)? {
                Progress::Running => return Ok(()),
                _ if started.elapsed() < *start_timeout => {
                    sleep((started.elapsed() / 4).clamp(POLL_INTERVAL, MAX_POLL_INTERVAL)).await
                }
                Progress::Unclaimed => bail!(
                    "the node never answered: its kubelet reported nothing about the pod in {start_timeout:?}. It is \
                     down, or cannot reach the API server"
                ),
                Progress::Starting => bail!(
                    "the pod did not start in {start_timeout:?}; pulling {image} may be slow. --start-timeout waits \
                     longer"
                ),
            }
        }
    }

    /// Deletes this run's pods, and the finished ones that an earlier run left. Returns the names of any that remain.
    pub async fn delete_all(&self) -> Vec<String> {
        let mut names = self.names.lock().expect("no holder panics").take().unwrap_or_default();
        if names.is_empty() {
            return names;
        }
        let finished = ListParams::default()
            .labels(&format!("{}={}", manifest::LABEL_KEY, manifest::LABEL_VALUE))
            .fields("status.phase!=Running,status.phase!=Pending");
        if let Ok(Ok(earlier)) = timeout(LIST_TIMEOUT, self.pods.list(&finished)).await {
            names.extend(earlier.into_iter().filter_map(|pod| pod.metadata.name));
        }
        let deletion = |name: String| {
            let pods = self.pods.clone();
            async move { (!delete(&pods, &name).await).then_some(name) }
        };
        in_parallel(LAUNCHES_AT_ONCE, names.into_iter().map(deletion).collect()).await.into_iter().flatten().collect()
    }
}

impl AgentPod {
    /// From now on the conversation keeps the pod alive. Each connection takes some 200 KiB, and `check` has a pod on
    /// every node.
    pub(crate) async fn converse(&mut self, arguments: &[String]) -> Result<Conversation> {
        let conversation = self.container.converse(arguments).await?;
        self._heartbeats = Arc::default();
        Ok(conversation)
    }

    /// If this fails, [`AgentPods::delete_all`] tries again.
    pub(crate) async fn delete(self) {
        delete(&self.container.pods, &self.container.pod_name).await;
    }
}

/// Returns whether the pod is gone. There is no grace period, so that it goes even from a node that never answers.
async fn delete(pods: &Api<Pod>, name: &str) -> bool {
    let deletion = async {
        match pods.delete(name, &DeleteParams::default().grace_period(0)).await {
            Ok(_) => true,
            // A user who may not delete pods probably could not create this one.
            Err(kube::Error::Api(status)) => status.is_not_found() || pods.get(name).await.is_err(),
            Err(_) => false,
        }
    };
    timeout(DELETE_TIMEOUT, deletion).await.unwrap_or(false)
}
