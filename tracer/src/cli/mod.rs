//! The command line. Each command's file only wires the other modules together.

#[cfg(target_os = "linux")]
mod agent;
mod answer;
mod arguments;
mod briefing;
mod check;
mod diff;
mod doctor;
mod examples;
mod files;
mod filter;
mod flows;
mod lines;
mod live_screen;
#[cfg_attr(not(target_os = "linux"), path = "not_linux.rs")]
mod node;
mod plugin;
mod record;
mod redact;
mod relay;
mod replay;
mod report;
mod runtime;
mod saving;
mod screen;
mod session;
mod signals;
mod source;
mod why;

use std::{
    env, fmt,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use podpath_model::spec::PodSpec;
use podpath_view::clean;

use self::{briefing::Briefings, plugin::Plugin};

/// Says where a Kubernetes pod's traffic dies, why, and what to change.
///
/// With no command it shows live flows, failing ones first. When piped, it prints a line for each finding.
#[derive(Parser)]
#[command(version)]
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
    command_as(false)
}

fn command_as(is_plugin: bool) -> clap::Command {
    examples::add(plugin::adapt_help(Cli::command(), is_plugin), is_plugin)
}

#[derive(Subcommand)]
enum Command {
    /// Test who reaches what, find the pattern in what fails, and trace it to its cause
    Check(check::Options),
    /// Make one connection from a pod, trace it and explain it
    Why(why::Options),
    /// List what this kernel lets podpath see, and the faults that show without traffic
    Doctor(saving::Saving),
    /// Write a recording for a bug report, until the time is up or Ctrl-C
    Record(record::Options),
    /// Print the findings in recordings, joining those of several nodes
    Report(report::Options),
    /// Show recordings in the TUI
    Replay(files::Files),
    /// Say what differs between a recording that works and one that does not
    Diff(diff::Options),
    /// Copy recordings with their addresses, MACs and names replaced
    Redact(redact::Options),
    /// The plugin runs this on a node.
    #[command(hide = true)]
    Relay { server: std::net::SocketAddr },
    /// So does its `check`.
    #[command(hide = true)]
    Agent,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "General")]
struct Common {
    /// The form of the results. -o takes these words too, as in -o json
    #[arg(long, global = true, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
    /// Where the node's files are [default: /host if it is there, else /]
    #[arg(long, global = true, value_name = "DIR")]
    host_root: Option<PathBuf>,
    /// The namespace of POD; or show only the flows of the pods and Services in these
    #[arg(short, long, global = true, value_delimiter = ',', value_parser = |text: &str| Ok::<_, String>(text.trim().to_lowercase()))]
    namespace: Vec<String>,
    /// Look for a name in every namespace, whatever -n or the context says
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
    /// Credentials for the API server [default: $KUBECONFIG; on a node, then the pod's own and the node's]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// On a node, do not ask the API server for names
    #[arg(long, global = true, conflicts_with = "kubeconfig")]
    no_api: bool,
    /// Show every hop, the evidence and debug lines
    #[arg(short, long, global = true)]
    verbose: bool,
    /// The plugin gives this to podpath on a node, and writes to its input.
    #[arg(long, global = true, hide = true)]
    briefed: bool,
    #[arg(skip)]
    briefings: Briefings,
    #[command(flatten)]
    cluster: plugin::Options,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
    /// For `check` and `report`: to paste into an issue
    #[value(alias = "md")]
    Markdown,
    /// For `check`: for a CI system
    Junit,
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
    let program = PathBuf::from(env::args_os().next().unwrap_or_default());
    // On Windows the name ends in .exe.
    let is_plugin = program.file_stem().is_some_and(|name| name == "kubectl-podpath");
    let exit = parse(is_plugin).and_then(|cli| cli.run(is_plugin)).unwrap_or_else(|error| {
        notice(format_args!("podpath: {error:#}"));
        Exit::CannotTell
    });
    ExitCode::from(exit as u8)
}

fn parse(is_plugin: bool) -> Result<Cli> {
    let command = command_as(is_plugin);
    let arguments = arguments::with_format_option(env::args_os());
    arguments::check_command(&command, &arguments)?;
    let mut cli = Cli::from_arg_matches(&command.get_matches_from(arguments)).unwrap_or_else(|error| error.exit());
    if cli.common.all_namespaces {
        cli.common.namespace.clear();
    }
    if cli.common.briefed {
        cli.common.briefings = Briefings::from_stdin()?;
    }
    if cli.common.verbose {
        let started = Instant::now();
        env_logger::builder()
            .parse_filters("podpath=debug,programs=debug")
            .format(move |out, line| writeln!(out, "[{:.3}] {}", started.elapsed().as_secs_f64(), line.args()))
            .init();
    }
    Ok(cli)
}

impl Cli {
    /// Refuses the options that clap accepts everywhere, but that this command would ignore.
    fn check(&self, is_plugin: bool) -> Result<()> {
        let Self { command, flows, common } = self;
        ensure!(
            command.is_none() || *flows == flows::Options::default(),
            "filters, --all and --duration are for live flows, or go after `record`"
        );
        let takes_no_filter = matches!(command, Some(Command::Replay(_) | Command::Redact(_) | Command::Diff(_)));
        ensure!(
            !takes_no_filter || common.namespace.is_empty(),
            "-n does not apply to this command. In `replay`, / filters"
        );
        ensure!(
            is_plugin || !common.cluster.is_given(),
            "that option is for `kubectl podpath`, which runs this file under the name kubectl-podpath"
        );
        match (common.format, command) {
            (Format::Text | Format::Json, _)
            | (Format::Markdown | Format::Junit, Some(Command::Check(_)))
            | (Format::Markdown | Format::Pcapng, Some(Command::Report(_))) => Ok(()),
            (Format::Junit, _) => bail!("only `check` has that format"),
            _ => bail!("only `report` has that format. Write a recording with -o, and give it to `podpath report`"),
        }
    }

    fn run(self, is_plugin: bool) -> Result<Exit> {
        self.check(is_plugin)?;
        let common = &self.common;
        match self.command {
            Some(Command::Report(options)) => report::run(&options, common),
            Some(Command::Redact(options)) => redact::run(&options),
            Some(Command::Diff(options)) => diff::run(&options, common),
            Some(Command::Agent) => on_runtime(common, false, async |_| node::serve_plugin(common).await),
            Some(Command::Check(options)) => {
                on_runtime(common, is_plugin, async |plugin| check::run(&options, common, plugin).await)
            }
            Some(Command::Relay { server }) => relay::run(server),
            Some(Command::Replay(files)) => on_runtime(common, false, async |_| replay::run(files).await),
            Some(Command::Why(options)) => {
                on_runtime(common, is_plugin, async |plugin| why::run(&options, common, plugin).await)
            }
            Some(Command::Doctor(saving)) => {
                on_runtime(common, is_plugin, async |plugin| doctor::run(&saving, common, plugin).await)
            }
            Some(Command::Record(options)) => {
                on_runtime(common, is_plugin, async |plugin| record::run(&options, common, plugin).await)
            }
            None => on_runtime(common, is_plugin, async |plugin| flows::run(&self.flows, common, plugin).await),
        }
    }
}

/// Runs a command on the runtime, and then deletes any pods that it has started.
fn on_runtime(
    common: &Common,
    is_plugin: bool,
    command: impl AsyncFnOnce(Option<&mut Plugin<'_>>) -> Result<Exit>,
) -> Result<Exit> {
    let runtime = runtime::start().context("cannot start a thread")?;
    let mut plugin = is_plugin.then(|| Plugin::new(common, &runtime));
    let result = runtime.block_on(command(plugin.as_mut()));
    drop(plugin);
    // The process is about to end. Shutting down would wait for tasks that are blocked on a name lookup, a prompt or a
    // silent node, and would make the timers of a `why` that the TUI has left running panic.
    std::mem::forget(runtime);
    result
}

impl Common {
    /// The namespace of names that have none.
    fn default_namespace(&self) -> Option<&str> {
        self.namespace.first().map(String::as_str)
    }
}

fn parse_pod(text: &str) -> Result<PodSpec> {
    text.parse().with_context(|| format!("bad pod {text:.80}"))
}

/// Prints a line on stderr. There is nowhere to report a failure to write it.
fn notice(text: impl fmt::Display) {
    let _ = writeln!(io::stderr(), "{}", clean(&text.to_string()));
}

/// Prints a result on stdout. Returns false if stdout has been closed, as by `head`.
fn print(text: &str) -> Result<bool> {
    match writeln!(anstream::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the result"),
    }
}

/// Takes `30s`, `1m 30s`, `500ms`, or a bare number of seconds.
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
        [false, true].into_iter().for_each(|is_plugin| command_as(is_plugin).debug_assert());
    }
}
