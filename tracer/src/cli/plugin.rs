//! `kubectl podpath`: its options, and the wiring of podpath-cluster to the session.

use std::{
    io::{self, IsTerminal},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::{Arg, Args, Command};
use podpath_analysis::Cluster;
use podpath_cluster::{
    api::Connection,
    launch::{AgentPods, DEFAULT_IMAGE, LaunchOptions},
    plugin::{FEW_NODES, PodsNeeded, check, doctor, inbound, trace, why},
    remote::Remote,
};
use podpath_model::{
    Header, Record,
    spec::{FilterSpec, PodSpec, TraceOptions, WhyRequest},
};
use podpath_view::words::shell_word;
use tokio::runtime::Runtime;

use super::{
    Common,
    check::Nodes,
    notice, parse_duration,
    source::{Collected, Ready, Source},
};

pub const HEADING: &str = "Cluster";
const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args, Clone, Default, PartialEq)]
#[group(id = "cluster")]
pub struct Options {
    /// The kubeconfig context
    #[arg(long, global = true, help_heading = HEADING)]
    context: Option<String>,
    /// Trace on these nodes; for `why`, beside the pod's own [default: those involved]
    #[arg(long, global = true, help_heading = HEADING, value_delimiter = ',')]
    node: Vec<String>,
    /// Any image with a shell and gzip [default: busybox:1.37]
    #[arg(long, global = true, help_heading = HEADING)]
    image: Option<String>,
    /// Where to start the privileged pods [default: the namespace of -n, or the context's]
    #[arg(long, global = true, help_heading = HEADING, value_name = "NAMESPACE")]
    launch_namespace: Option<String>,
    /// How long a node gets to start its pod [default: 30s]
    #[arg(long, global = true, help_heading = HEADING, value_parser = parse_duration, value_name = "TIME")]
    start_timeout: Option<Duration>,
    /// For a node that is full or under pressure. A critical class, such as system-node-critical, can evict other pods
    #[arg(long, global = true, help_heading = HEADING, value_name = "NAME")]
    priority_class: Option<String>,
    /// Start pods on more than five nodes without asking
    #[arg(short, long, global = true, help_heading = HEADING)]
    yes: bool,
}

impl Options {
    pub fn is_given(&self) -> bool {
        *self != Self::default()
    }
}

impl Common {
    /// Empty for all. Test pods are started in the launch namespace.
    pub(super) fn namespaces_to_check(&self) -> Vec<String> {
        let of_test_pods = self.cluster.launch_namespace.iter().filter(|_| !self.namespace.is_empty());
        self.namespace.iter().chain(of_test_pods).cloned().collect()
    }
}

/// Hides the options that mean nothing under the name that the binary runs by.
pub fn adapt_help(command: Command, is_plugin: bool) -> Command {
    let is_hidden = |option: &Arg| {
        if is_plugin {
            ["host_root", "no_api"].contains(&option.get_id().as_str())
        } else {
            option.get_help_heading() == Some(HEADING)
        }
    };
    let hide =
        |command: Command| command.mut_args(|option| if is_hidden(&option) { option.hide(true) } else { option });
    let command = hide(command).mut_subcommands(hide);
    if is_plugin { command.bin_name("kubectl podpath") } else { command }
}

/// Owns the pods of one run. Dropping it deletes them, after an error, a signal or a panic too.
pub struct Plugin<'a> {
    common: &'a Common,
    runtime: &'a Runtime,
    pods: Option<Arc<AgentPods>>,
}

/// A node's name, and what `doctor` read there.
type Examined = (String, Result<(Header, Vec<Record>)>);

impl<'a> Plugin<'a> {
    /// It must be dropped outside the runtime's `block_on`.
    pub fn new(common: &'a Common, runtime: &'a Runtime) -> Self {
        Self { common, runtime, pods: None }
    }

    pub async fn why(&mut self, mut request: WhyRequest) -> Result<Box<dyn Source>> {
        let connection = self.connect().await?;
        if let PodSpec::Inbound(client) = request.pod {
            match inbound::plan(&connection, client, request, &self.common.cluster.node).await? {
                inbound::Planned::Trace(plan) => {
                    let pods = self.allow_pods(&connection, &plan.pods_needed).await?;
                    return Ok(Box::new(plan.start(&pods).await?));
                }
                inbound::Planned::AskInstead(other, reason) => {
                    notice(reason);
                    request = *other;
                }
            }
        }
        match why::plan(&connection, request, &self.common.cluster.node).await? {
            why::Planned::NoAddress(header, records) => Ok(Box::new(Collected::new(vec![(*header, records)]))),
            why::Planned::Trace(plan) => {
                let pods = self.allow_pods(&connection, &plan.pods_needed).await?;
                Ok(Box::new(plan.start(&pods).await?))
            }
        }
    }

    pub async fn trace(
        &mut self,
        filter: FilterSpec,
        options: TraceOptions,
        duration: Option<Duration>,
    ) -> Result<Remote> {
        let connection = self.connect().await?;
        let plan = trace::plan(&connection, filter, &self.common.cluster.node, duration).await?;
        let pods = self.allow_pods(&connection, &plan.pods_needed).await?;
        plan.start(&pods, options).await
    }

    /// `check_count` can refuse the number of nodes before any pod is started.
    pub async fn doctor(&mut self, check_count: impl FnOnce(usize) -> Result<()>) -> Result<Vec<Examined>> {
        let connection = self.connect().await?;
        let needed = doctor::plan(&connection, &self.common.cluster.node).await?;
        check_count(needed.nodes.len())?;
        let pods = self.allow_pods(&connection, &needed).await?;
        let results = doctor::examine(&pods, &needed.nodes).await;
        Ok(needed.nodes.into_iter().zip(results).collect())
    }

    pub async fn check(&mut self, with_test_pods: bool) -> Result<Box<dyn Nodes>> {
        let connection = self.connect().await?;
        let plan = check::plan(&connection, &self.common.cluster.node, &self.common.namespaces_to_check()).await?;
        let pods = self.allow_pods(&connection, &plan.pods_needed).await?;
        let show_progress = |done: usize, count: usize| {
            if count > FEW_NODES && done * 10 / count > (done - 1) * 10 / count {
                notice(format_args!("started on {done} of {count} nodes"));
            }
        };
        Ok(Box::new((plan.pods_needed.nodes.clone(), plan.start(&pods, with_test_pods, show_progress).await)))
    }

    async fn connect(&self) -> Result<Connection> {
        let common = self.common;
        let mut connection = Connection::open(
            common.kubeconfig.as_deref(),
            common.cluster.context.as_deref(),
            common.default_namespace(),
        )
        .await?;
        connection.searches_all_namespaces = common.all_namespaces;
        Ok(connection)
    }

    /// Asks the user first, if many pods are needed.
    async fn allow_pods(&mut self, connection: &Connection, needed: &PodsNeeded) -> Result<Arc<AgentPods>> {
        let options = &self.common.cluster;
        let count = needed.nodes.len();
        ensure!(count > 0, "no node is involved. Name some with --node");
        if count > FEW_NODES && !options.yes {
            confirm(count).await?;
        }
        let launch = LaunchOptions {
            namespace: options.launch_namespace.as_ref().unwrap_or(&needed.namespace).clone(),
            image: options.image.as_deref().unwrap_or(DEFAULT_IMAGE).to_owned(),
            deadline: needed.deadline,
            start_timeout: options.start_timeout.unwrap_or(DEFAULT_START_TIMEOUT),
            priority_class: options.priority_class.clone(),
        };
        let nodes = if count > FEW_NODES { format!("{count} nodes") } else { needed.nodes.join(", ") };
        notice(format_args!("starting podpath on {nodes}, in the namespace {}", launch.namespace));
        Ok(self.pods.insert(AgentPods::new(connection, launch)).clone())
    }
}

impl Drop for Plugin<'_> {
    fn drop(&mut self) {
        let Some(pods) = &self.pods else { return };
        let remaining = self.runtime.block_on(pods.delete_all());
        if !remaining.is_empty() {
            notice(format_args!(
                "these pods end by themselves, but could not be deleted: kubectl delete pod -n {} {}",
                shell_word(&pods.options.namespace),
                remaining.join(" ")
            ));
        }
    }
}

async fn confirm(count: usize) -> Result<()> {
    ensure!(
        io::stdin().is_terminal(),
        "this starts a privileged pod on each of {count} nodes. Give --yes, or name fewer with --node"
    );
    eprint!("Start a privileged pod on each of {count} nodes? [y/N] ");
    let line = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
    let answer = line.transpose()?.unwrap_or_default().trim().to_lowercase();
    ensure!(answer == "y" || answer == "yes", "nothing was started");
    Ok(())
}

impl Source for Remote {
    fn headers(&self) -> Vec<Header> {
        Remote::headers(self)
    }

    fn cluster(&self) -> Cluster {
        Remote::cluster(self)
    }

    fn ready(&mut self) -> Ready<'_> {
        Box::pin(async {
            Remote::ready(self).await;
            Ok(())
        })
    }

    fn read(&mut self, sink: &mut dyn FnMut(usize, Record)) -> Result<()> {
        Remote::read(self, sink)
    }

    fn take_notices(&mut self) -> Vec<String> {
        Remote::take_notices(self)
    }

    fn stop(&mut self) {
        Remote::stop(self);
    }

    fn has_ended(&self) -> bool {
        Remote::has_ended(self)
    }
}
