//! `kubectl podpath`: the same commands, run on the nodes that they concern and joined here.

mod doctor;
mod fleet;
mod live;
mod why;

use std::time::Duration;

use clap::{Arg, Args, Command};

pub use self::{
    doctor::run as doctor,
    fleet::AgentPods,
    live::trace,
    why::{again, run as why},
};
use super::parse_duration;

const HEADING: &str = "Cluster";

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
    /// Start pods on more than five nodes without asking
    #[arg(short, long, global = true, help_heading = HEADING)]
    yes: bool,
}

impl Options {
    pub fn is_given(&self) -> bool {
        *self != Self::default()
    }
}

/// Hides the options that mean nothing under the name that the binary runs by.
pub fn adapt(command: Command, is_plugin: bool) -> Command {
    let is_foreign = |option: &Arg| {
        if is_plugin {
            ["host_root", "no_api"].contains(&option.get_id().as_str())
        } else {
            option.get_help_heading() == Some(HEADING)
        }
    };
    let command = command.mut_args(|option| if is_foreign(&option) { option.hide(true) } else { option });
    if is_plugin { command.bin_name("kubectl podpath") } else { command }
}
