//! The lab: small clusters made of network namespaces, the faults to put in them, and what podpath must answer.
//! docs/testing.md explains the files in `topologies` and `scenarios`.

mod bench;
mod checks;
mod datapath;
mod fixtures;
mod joined;
mod kubernetes;
mod lab;
mod mock_api;
mod namespace;
mod pattern;
mod podpath;
mod pods;
mod process;
mod recordings;
mod scenario;
mod servers;
mod stand_ins;
mod sweep;
mod tmux;
mod topology;
mod traffic;
mod usage;

use std::{
    path::PathBuf,
    process::ExitCode,
    sync::OnceLock,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use libtest_mimic::{Arguments, Trial};

use crate::{checks::Needs, scenario::Scenario};

#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    settings: Settings,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args, Debug)]
struct Settings {
    /// The binary under test
    #[arg(long)]
    podpath: PathBuf,
    /// The folder that holds `topologies` and `scenarios`
    #[arg(long)]
    data: PathBuf,
    /// This is a throw-away machine whose kernel must have kprobes
    #[arg(long)]
    in_vm: bool,
    /// Skip the tests that are marked as extended
    #[arg(long)]
    basic: bool,
    /// The prefix in which etcd, Kubernetes and the CNI plugins are installed
    #[arg(long)]
    kubernetes: Option<PathBuf>,
    /// The nginx binary, for the scenarios with real servers
    #[arg(long)]
    nginx: Option<PathBuf>,
    /// The folder with podpath.tar and busybox.tar, for the test with real kubelets
    #[arg(long)]
    images: Option<PathBuf>,
    /// podpath.exe, to be tested under wine
    #[arg(long)]
    windows: Option<PathBuf>,
    /// This is the VM that has Debian's udevd, networkd, firewalld and ufw
    #[arg(long, requires = "in_vm")]
    daemons: bool,
    /// Keep the recordings and their findings in this folder, and run only the tests that make some
    #[arg(long)]
    fixtures: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the scenarios and checks
    Test(Arguments),
    /// Break a lab as a scenario says, then show podpath's diagnosis, or run a command on its node
    Demo { scenario: String, command: Vec<String> },
    /// Measure what tracing costs
    Bench(bench::Options),
    /// Change one piece of a healthy lab at a time, and check that podpath names it
    Sweep(sweep::Options),
    /// Trace for ten minutes, and check that nothing grows
    Soak,
    /// Watch a busy node for ten minutes, in which no row may fail, and then break it for two seconds
    Busy,
    /// Break a lab, and print the TUI's screen with its escape codes
    Screenshot,
    /// Run the real kube-proxy, and print its rules as a file for `tests/kube-proxy`
    KubeProxyRules { mode: kubernetes::Mode },
}

const SLOW_TEST: Duration = Duration::from_secs(20);

static SETTINGS: OnceLock<Settings> = OnceLock::new();

fn settings() -> &'static Settings {
    SETTINGS.get().expect("main sets them first")
}

fn main() -> Result<ExitCode> {
    let Cli { mut settings, command } = Cli::parse();
    settings.podpath = settings.podpath.canonicalize()?;
    SETTINGS.get_or_init(|| settings);
    match command {
        Command::Demo { scenario, command } => {
            lab::isolated(|| Scenario::load(&scenario)?.demonstrate(&command)).map(|()| ExitCode::SUCCESS)
        }
        Command::KubeProxyRules { mode } => lab::isolated(|| mode.print_rules()).map(|()| ExitCode::SUCCESS),
        Command::Bench(options) => lab::isolated(|| bench::run(&options)).map(|()| ExitCode::SUCCESS),
        Command::Sweep(options) => sweep::run(&options),
        Command::Soak => lab::isolated(bench::soak).map(|()| ExitCode::SUCCESS),
        Command::Busy => {
            lab::isolated(|| checks::busy::stays_clear_for(Duration::from_secs(600), Duration::from_secs(60)))
                .map(|()| ExitCode::SUCCESS)
        }
        Command::Screenshot => lab::isolated(checks::screenshot).map(|()| ExitCode::SUCCESS),
        Command::Test(arguments) => test(&arguments),
    }
}

fn test(arguments: &Arguments) -> Result<ExitCode> {
    fn trial(name: String, run: impl Fn() -> Result<()> + Send + Sync + 'static) -> Trial {
        // A failure is told at once, since a VM can be stopped before the summary.
        Trial::test(name.clone(), move || {
            let started = Instant::now();
            let attempt = || lab::isolated(&run).inspect_err(|error| eprintln!("{name} has failed: {error:#}"));
            let mut outcome = attempt();
            // The machine can keep an emulated CPU waiting for longer than the guest's timers allow.
            if outcome.is_err() && settings().in_vm {
                outcome = attempt().inspect(|()| eprintln!("{name} has passed at its second try"));
            }
            if started.elapsed() >= SLOW_TEST {
                eprintln!("{name} took {:.0?}", started.elapsed());
            }
            outcome.map_err(|_| "its error is above".into())
        })
    }
    let in_vm = settings().in_vm;
    let (mut first, mut trials, mut last) = (Vec::new(), Vec::new(), Vec::new());
    for name in Scenario::names()? {
        let scenario = Scenario::load(&name)?;
        let is_skipped =
            scenario.extended && settings().basic || scenario.host_only && in_vm || !scenario.can_run_here()?;
        trials.push(trial(format!("scenario::{name}"), move || scenario.run(&name)).with_ignored_flag(is_skipped));
    }
    for &(name, needs, check) in checks::ALL {
        if settings().fixtures.is_some() && !checks::WITH_FIXTURES.contains(&name) {
            continue;
        }
        let trial = trial(format!("check::{name}"), move || {
            fixtures::name_after(name);
            check()
        });
        match needs {
            Needs::Nothing => trials.push(trial),
            Needs::Extended => trials.push(trial.with_ignored_flag(settings().basic)),
            Needs::Vm => trials.push(trial.with_ignored_flag(!in_vm)),
            Needs::ExtendedVm => trials.push(trial.with_ignored_flag(settings().basic || !in_vm)),
            Needs::Host => trials.push(trial.with_ignored_flag(in_vm)),
            Needs::Kubernetes => trials.push(trial.with_ignored_flag(settings().kubernetes.is_none())),
            Needs::Kubelets => last.push(trial.with_ignored_flag(!in_vm || settings().images.is_none())),
            Needs::Wine => last.push(trial.with_ignored_flag(settings().windows.is_none())),
            Needs::Daemons => last.push(trial.with_ignored_flag(!settings().daemons)),
            Needs::Alone => last.push(trial.with_ignored_flag(in_vm)),
            Needs::FreshVm => first.push(trial.with_ignored_flag(!in_vm)),
            Needs::WholeVm => last.push(trial.with_ignored_flag(!in_vm)),
        }
    }
    let one_by_one = Arguments { test_threads: Some(1), ..arguments.clone() };
    let conclusions = [(&one_by_one, first), (arguments, trials), (&one_by_one, last)]
        .map(|(arguments, trials)| libtest_mimic::run(arguments, trials));
    Ok(if conclusions.iter().any(|conclusion| conclusion.has_failed()) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
