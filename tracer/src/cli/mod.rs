//! The command line. Each command's file only wires the other modules together.

mod answer;
mod doctor;
mod files;
mod filter;
mod flows;
mod lines;
mod minutes;
mod plugin;
mod record;
mod redact;
mod replay;
mod report;
mod screen;
mod session;
mod ticker;
mod why;

use std::{
    env, fmt,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use kube::config::{Kubeconfig, KubeconfigError};
use podpath_cluster::api::{ApiFeed, Credentials};
use podpath_node::{capture::CaptureError, kernel, kernel::Host, live::NodeWatcher};
use podpath_view::clean;

/// Says where a Kubernetes pod's traffic dies, why, and what to change.
///
/// With no command it shows live flows, failing ones first. When piped, it prints a line for each finding.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 nothing fails, 1 a failure was found, 2 podpath could not run or could not tell."
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flows: flows::Options,
    #[command(flatten)]
    common: Common,
}

/// For completions and the man page.
pub fn command() -> clap::Command {
    plugin::adapt(Cli::command(), false)
}

#[derive(Subcommand)]
enum Command {
    /// Make one connection from a pod, follow it and explain it
    Why(why::Options),
    /// List what this kernel lets podpath see, and the faults that show without traffic
    Doctor(session::Saving),
    /// Write a recording for a bug report, until the time is up or Ctrl-C
    Record(record::Options),
    /// Print the findings in recordings, with several nodes' joined
    Report(files::Files),
    /// Show recordings in the TUI
    Replay(files::Files),
    /// Copy recordings with their addresses, MACs and names replaced
    Redact(redact::Options),
}

#[derive(Args, Clone)]
struct Common {
    /// The form of the results
    #[arg(long, global = true, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
    /// Where the node's files are [default: /host if it is there, else /]
    #[arg(long, global = true, value_name = "DIR")]
    host_root: Option<PathBuf>,
    /// The namespace of POD; or show only the flows of the pods and Services in these
    #[arg(short, long, global = true, value_delimiter = ',', value_parser = |text: &str| Ok::<_, String>(text.trim().to_lowercase()))]
    namespace: Vec<String>,
    /// Credentials for the API [default: $KUBECONFIG; on a node, then the pod's own and the node's]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// On a node, do not ask the API for names
    #[arg(long, global = true, conflicts_with = "kubeconfig")]
    no_api: bool,
    /// Show every hop, the evidence and debug lines
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(flatten)]
    cluster: plugin::Options,
    #[arg(skip)]
    is_plugin: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
    /// For `report`: to paste into an issue
    #[value(alias = "md")]
    Markdown,
    /// For `report`: for Wireshark
    Pcapng,
}

#[derive(Clone, Copy)]
enum Exit {
    Healthy = 0,
    Failure = 1,
    CannotTell = 2,
}

pub fn main() -> ExitCode {
    let is_plugin = env::args_os().next().map(PathBuf::from).is_some_and(|path| path.ends_with("kubectl-podpath"));
    let matches = plugin::adapt(Cli::command(), is_plugin).get_matches();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    cli.common.is_plugin = is_plugin;
    if cli.common.verbose {
        let started = Instant::now();
        env_logger::builder()
            .parse_filters("podpath=debug,programs=debug")
            .format(move |out, line| writeln!(out, "[{:.3}] {}", started.elapsed().as_secs_f64(), line.args()))
            .init();
    }
    let is_for_reports = matches!(cli.common.format, Format::Markdown | Format::Pcapng);
    let result = match cli.command {
        Some(_) if cli.flows != flows::Options::default() => {
            Err(anyhow::anyhow!("filters, --all and --duration are for live flows, or go after `record`"))
        }
        Some(Command::Report(_) | Command::Replay(_) | Command::Redact(_)) if !cli.common.namespace.is_empty() => {
            Err(anyhow::anyhow!("-n does not apply to recordings. In `replay`, / filters"))
        }
        _ if !cli.common.is_plugin && cli.common.cluster.is_given() => Err(anyhow::anyhow!(
            "that option is for `kubectl podpath`, which runs this file under the name kubectl-podpath"
        )),
        Some(Command::Report(files)) => report::run(files, &cli.common),
        _ if is_for_reports => Err(anyhow::anyhow!(
            "only `report` has that format. Write a recording with -o, and give it to `podpath report`"
        )),
        Some(Command::Why(options)) if cli.common.is_plugin => plugin::why(&options, &cli.common),
        Some(Command::Why(options)) => why::run(&options, &cli.common),
        Some(Command::Doctor(saving)) if cli.common.is_plugin => plugin::doctor(&saving, &cli.common),
        Some(Command::Doctor(saving)) => doctor::run(&saving, &cli.common),
        Some(Command::Record(options)) => record::run(&options, &cli.common),
        Some(Command::Replay(files)) => replay::run(files),
        Some(Command::Redact(options)) => redact::run(&options),
        None => flows::run(&cli.flows, &cli.common),
    };
    let exit = result.unwrap_or_else(|error| {
        notice(format_args!("podpath: {error:#}"));
        Exit::CannotTell
    });
    ExitCode::from(exit as u8)
}

impl Common {
    fn kubeconfig(&self) -> Result<Option<Kubeconfig>> {
        // The parser's own message can quote a line with a key in it.
        let read = |path: &PathBuf| {
            Kubeconfig::read_from(path).map_err(|error| match error {
                KubeconfigError::ReadConfig(error, _) => anyhow::anyhow!("cannot read {}: {error}", path.display()),
                _ => anyhow::anyhow!("{} is not a valid kubeconfig; `kubectl config view` says where", path.display()),
            })
        };
        self.kubeconfig.as_ref().map(read).transpose()
    }

    fn watcher(&self) -> Result<NodeWatcher> {
        let (given, mut watcher) = (self.kubeconfig()?.map(Box::new).map(Credentials::File), self.local_watcher()?);
        if !self.no_api {
            let candidates = given.map_or_else(|| podpath_node::kube::credentials(&watcher.host), |given| vec![given]);
            watcher.api = ApiFeed::on_node(candidates, watcher.state().node.reachable_addresses().collect());
        }
        Ok(watcher)
    }

    fn local_watcher(&self) -> Result<NodeWatcher> {
        if !kernel::is_privileged() {
            return Err(CaptureError::NoPrivilege.into());
        }
        let root = self.host_root.as_deref();
        let host = Host::open(root)
            .with_context(|| format!("cannot read the node's files at {}", root.unwrap_or("/".as_ref()).display()))?;
        // A pod can be given its node's Kubernetes name. With the host's network it has the host's name anyway.
        let given = env::var("NODE_NAME").ok().filter(|name| !name.is_empty());
        let name =
            given.unwrap_or_else(|| nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned());
        NodeWatcher::start(host, name).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => CaptureError::NoPrivilege.into(),
            _ => anyhow::Error::new(error).context("cannot read the node's network state"),
        })
    }
}

/// A line on stderr. There is nowhere to report a failure to write it.
fn notice(text: impl fmt::Display) {
    let _ = writeln!(io::stderr(), "{}", clean(&text.to_string()));
}

/// A result on stdout. Returns false once nobody reads them any more.
fn print(text: &str) -> Result<bool> {
    match writeln!(anstream::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the result"),
    }
}

/// `30s`, `1m 30s`, `500ms`, or a bare number of seconds.
fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(&text).ok());
    let is_sensible = |duration: &Duration| !duration.is_zero() && duration.as_secs() <= 366 * 24 * 3600;
    duration.filter(is_sensible).ok_or_else(|| "give a time such as 500ms, 10s or 5m, of at most a year".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        [false, true].into_iter().for_each(|is_plugin| plugin::adapt(Cli::command(), is_plugin).debug_assert());
    }
}
