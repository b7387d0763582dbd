//! Starts podpath on nodes, in privileged pods. Kubernetes does the scheduling and the transport, and what comes back
//! is a recording.

mod binary;
mod exec;
mod manifest;
mod refusal;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{DeleteParams, ListParams, PostParams},
};
use tokio::time::{Instant, sleep, timeout};

pub use self::{manifest::DEFAULT_IMAGE, refusal::explain};
use super::api::RUNTIME;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const CLEAN_UP_TIME: Duration = Duration::from_secs(10);

pub struct Launcher {
    pods: Api<Pod>,
    namespace: String,
    image: String,
    /// The kubelet ends the pod after this long, whatever happens.
    deadline: Duration,
    /// How long a node gets for each step.
    patience: Duration,
    binaries: binary::Binaries,
    /// Every pod that has been asked for. `None` once they have been deleted.
    names: Mutex<Option<Vec<String>>>,
}

/// A running pod that has the binary.
#[derive(Clone)]
pub struct AgentPod {
    launcher: Arc<Launcher>,
    name: String,
}

impl Launcher {
    pub fn new(client: Client, namespace: String, image: String, deadline: Duration, patience: Duration) -> Arc<Self> {
        let (pods, names) = (Api::namespaced(client, &namespace), Mutex::new(Some(Vec::new())));
        Arc::new(Self { pods, namespace, image, deadline, patience, binaries: binary::Binaries::default(), names })
    }

    pub fn launch(self: &Arc<Self>, node: &str) -> Result<AgentPod> {
        let outpost = AgentPod {
            launcher: self.clone(),
            name: format!("podpath-{:010x}", getrandom::u64().expect("there is a source of randomness") >> 24),
        };
        self.names
            .lock()
            .expect("no holder panics")
            .as_mut()
            .ok_or(anyhow!("it was interrupted"))?
            .push(outpost.name.clone());
        let pod = manifest::pod(&outpost.name, node, &self.image, self.deadline, self.patience);
        RUNTIME.block_on(async {
            let created = timeout(self.patience, self.pods.create(&PostParams::default(), &pod))
                .await
                .map_err(|_| anyhow!("the API did not answer"))?;
            created.map_err(|error| refusal::of_pod(error, &self.namespace))?;
            self.await_running(&outpost.name).await
        })?;
        let machine = outpost.run("uname -m", &[])?;
        let packed = self.binaries.packed(machine.trim())?;
        outpost.run(&manifest::receive_script(packed.len()), &packed).map(|_| outpost)
    }

    async fn await_running(&self, name: &str) -> Result<()> {
        let started = Instant::now();
        loop {
            let pod = timeout(self.patience, self.pods.get(name))
                .await
                .map_err(|_| anyhow!("the API did not answer"))?
                .map_err(explain)?;
            match refusal::progress(&pod, &self.image)? {
                refusal::Progress::Running => return Ok(()),
                _ if started.elapsed() < self.patience => sleep(POLL_INTERVAL).await,
                refusal::Progress::Unnoticed => bail!(
                    "the node never answered: its kubelet did not take the pod up in {:?}. It is down, or cannot reach the API",
                    self.patience
                ),
                refusal::Progress::Starting => bail!(
                    "the pod did not start in {:?}; pulling {} may be slow. --start-timeout waits longer",
                    self.patience,
                    self.image
                ),
            }
        }
    }

    /// Deletes its pods, and those that an earlier run had to leave to their deadline. Returns the names of any that remain.
    pub fn clean_up(&self) -> Vec<String> {
        let Some(mut names) = self.names.lock().expect("no holder panics").take().filter(|names| !names.is_empty())
        else {
            return Vec::new();
        };
        RUNTIME.block_on(async {
            let finished = ListParams::default()
                .labels(&format!("{}={}", manifest::LABEL.0, manifest::LABEL.1))
                .fields("status.phase!=Running,status.phase!=Pending");
            let earlier = timeout(CLEAN_UP_TIME / 5, self.pods.list(&finished)).await.ok().and_then(Result::ok);
            names.extend(earlier.into_iter().flatten().filter_map(|pod| pod.metadata.name));
            let remaining =
                futures::future::join_all(names.into_iter().map(async |name| self.delete(&name).await.then_some(name)));
            remaining.await.into_iter().flatten().collect()
        })
    }

    /// Returns whether it may remain. It has no grace period, so that it goes even from a node that never answers.
    async fn delete(&self, name: &str) -> bool {
        match timeout(CLEAN_UP_TIME, self.pods.delete(name, &DeleteParams::default().grace_period(0))).await {
            Ok(Ok(_)) => false,
            // What could not be made need not be deleted.
            Ok(Err(kube::Error::Api(status))) => !status.is_not_found() && self.pods.get(name).await.is_ok(),
            _ => true,
        }
    }
}

impl AgentPod {
    pub fn dismiss(self) {
        RUNTIME.block_on(self.launcher.delete(&self.name));
    }
}
