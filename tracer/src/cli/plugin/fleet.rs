//! The pods of one run, from the question whether to start them to their deletion.

use std::{
    collections::VecDeque,
    io::{self, IsTerminal},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use podpath_analysis::shell_word;
use podpath_cluster::{
    api,
    api::RUNTIME,
    launch::{AgentPod, DEFAULT_IMAGE, Launcher},
};

use crate::cli::{Common, notice, ticker::Ticker};

pub const NODES_WITHOUT_ASKING: usize = 5;
/// For the pods of a command that ends by itself.
pub const SHORT_DEADLINE: Duration = Duration::from_secs(15 * 60);
const START_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const LAUNCHES_AT_ONCE: usize = 16;

/// Also returns the namespace of `-n`, or the context's.
pub fn connect(common: &Common) -> Result<(Client, String)> {
    let file = match common.kubeconfig()? {
        Some(file) => file,
        None => Kubeconfig::read()
            .map_err(|_| anyhow!("cannot read $KUBECONFIG or ~/.kube/config. Check with `kubectl config view`"))?,
    };
    let options = KubeConfigOptions { context: common.cluster.context.clone(), ..KubeConfigOptions::default() };
    RUNTIME.block_on(async {
        let mut config =
            Config::from_custom_kubeconfig(file, &options).await.context("check `kubectl config get-contexts`")?;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        let namespace = common.namespace.first().unwrap_or(&config.default_namespace).clone();
        Ok((api::client(config).map_err(|error| anyhow!("cannot use the context's credentials: {error}"))?, namespace))
    })
}

pub struct AgentPods {
    launcher: Arc<Launcher>,
    namespace: String,
    is_confirmed: bool,
}

impl AgentPods {
    pub fn new(client: Client, namespace: &str, common: &Common, deadline: Duration) -> Self {
        let options = common.cluster.clone();
        let (namespace, image) = (
            options.launch_namespace.unwrap_or(namespace.to_owned()),
            options.image.unwrap_or(DEFAULT_IMAGE.to_owned()),
        );
        let launcher =
            Launcher::new(client, namespace.clone(), image, deadline, options.start_timeout.unwrap_or(START_TIMEOUT));
        Self { launcher, namespace, is_confirmed: options.yes }
    }

    /// Runs `work` for each node once its pod is ready. The results are in the order of `nodes`.
    pub fn deploy<T: Send + 'static>(
        &self,
        nodes: &[String],
        ticker: &mut Ticker,
        work: impl Fn(&str, AgentPod) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<Result<T>>> {
        ensure!(!nodes.is_empty(), "no node is involved. Name some with --node");
        let count = nodes.len();
        if count > NODES_WITHOUT_ASKING && !self.is_confirmed {
            ensure!(
                io::stdin().is_terminal(),
                "this starts a privileged pod on each of {count} nodes. Give --yes, or name fewer with --node"
            );
            eprint!("Start a privileged pod on each of {count} nodes? [y/N] ");
            let answer = ticker.wait_for(|| io::stdin().lines().next())?.transpose()?.unwrap_or_default();
            ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was started");
        }
        let place = if count > NODES_WITHOUT_ASKING { format!("{count} nodes") } else { nodes.join(", ") };
        notice(format_args!("starting podpath on {place}, in the namespace {}", self.namespace));
        let (queue, work) =
            (Arc::new(Mutex::new(nodes.iter().cloned().enumerate().collect::<VecDeque<_>>())), Arc::new(work));
        let (sender, results) = mpsc::channel();
        for _ in 0..count.min(LAUNCHES_AT_ONCE) {
            let (queue, work, sender, launcher) = (queue.clone(), work.clone(), sender.clone(), self.launcher.clone());
            let mut nodes = std::iter::from_fn(move || queue.lock().ok()?.pop_front());
            thread::spawn(move || {
                nodes.try_for_each(|(index, node)| {
                    sender.send((index, launcher.launch(&node).and_then(|outpost| work(&node, outpost)))).ok()
                })
            });
        }
        drop(sender);
        let mut results: Vec<_> = ticker.wait_for(|| results.into_iter().collect())?;
        ensure!(results.len() == count, "a launch came to no end");
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}

impl Drop for AgentPods {
    fn drop(&mut self) {
        let remaining = self.launcher.clean_up();
        if !remaining.is_empty() {
            let namespace = shell_word(&self.namespace);
            notice(format_args!(
                "these pods end by themselves, but could not be deleted: kubectl delete pod -n {namespace} {}",
                remaining.join(" ")
            ));
        }
    }
}

/// For `podpath` on a node, which is to write a recording to stdout. The names come from this end.
pub fn arguments(command: &str, rest: impl IntoIterator<Item = String>) -> Vec<String> {
    [command, "--no-api", "-o", "-"].into_iter().map(str::to_owned).chain(rest).collect()
}
