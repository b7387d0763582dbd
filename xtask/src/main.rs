//! `cargo xtask`: every command first installs what it needs.

mod bench;
mod daemons;
mod debian;
mod dist;
mod fixtures;
mod fuzz;
mod guest;
mod initramfs;
mod kernel;
mod screenshot;
mod setup;
mod suite;
mod sweep;
mod vm;

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use xshell::{Cmd, Shell, cmd};

use crate::kernel::Series;

#[derive(Parser)]
enum Task {
    /// Install what building podpath needs: bpf-linker and Rust's sources
    Setup,
    /// Build podpath, break a lab of network namespaces, and show the diagnosis
    Demo {
        /// A file name in tests/scenarios
        #[arg(default_value = "eni-empty-table")]
        scenario: String,
        /// Run this on the lab's node instead, with $PODPATH and $NODE_ROOT set
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Build the static binaries, their archives, the krew manifest and the image, in target/artifacts
    Dist {
        /// Where the archives will be served, for the krew manifest
        #[arg(long)]
        url: Option<String>,
    },
    /// Build those, and try each way of getting podpath onto a node
    DistTest {
        /// [default: all]
        ways: Vec<dist::trial::Way>,
    },
    /// Measure what tracing costs, beside tcpdump
    Bench(bench::Options),
    /// Trace for ten minutes, and check that memory and descriptors stay flat
    Soak,
    /// Watch a busy lab in the TUI for ten minutes, in which no row may fail, and then break it for two seconds
    Busy,
    /// Draw docs/tui.png from a run against a broken lab
    Screenshot,
    /// Fuzz the reader of recordings and the packet parser
    Fuzz {
        /// Seconds for each fuzz target
        #[arg(default_value = "60")]
        seconds: u32,
    },
    /// Run every check: format, lints, unit tests, and the lab on this kernel and in VMs
    Test,
    /// Run the lab's tests on this machine's kernel
    Lab {
        #[command(flatten)]
        prebuilt: Prebuilt,
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Run the lab's tests on other kernels, in QEMU
    Vm {
        #[command(flatten)]
        prebuilt: Prebuilt,
        /// [default: all]
        kernels: Vec<Series>,
        /// Run only the tests whose names contain this
        #[arg(long)]
        filter: Option<String>,
    },
    /// Run the checks that need the real udevd, networkd, firewalld, ufw and OVN, in a VM
    Daemons {
        #[command(flatten)]
        prebuilt: Prebuilt,
        /// udevd, networkd, firewalld, ufw or ovn [default: all]
        filter: Option<String>,
    },
    /// Change one piece of a healthy lab at a time, and score podpath's answers
    Sweep(sweep::Options),
    /// Record the lab's tests into tests/fixtures, on this kernel and on 6.12
    Fixtures {
        #[command(flatten)]
        prebuilt: Prebuilt,
        #[command(flatten)]
        options: fixtures::Options,
    },
}

#[derive(clap::Args)]
struct Prebuilt {
    /// Build nothing, and take podpath and podpath-lab from this folder, such as target/debug
    #[arg(long, value_name = "FOLDER")]
    binaries: Option<PathBuf>,
}

impl Prebuilt {
    fn or_build(self, shell: &Shell) -> Result<Binaries> {
        let Some(folder) = self.binaries else { return Binaries::build(shell) };
        setup::packages(shell, setup::LAB_PACKAGES)?;
        let folder = std::path::absolute(folder)?;
        let target_dir = shell.current_dir().join("target");
        Ok(Binaries { podpath: folder.join("podpath"), lab: folder.join("podpath-lab"), target_dir })
    }
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    // `cargo run` sets these, and ring's build script would start over whenever it sees them come or go.
    for (name, _) in env::vars_os().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start))
    }) {
        // SAFETY: there is no other thread yet.
        unsafe { env::remove_var(name) };
    }
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    match Task::parse() {
        Task::Setup => setup::toolchain(&shell),
        Task::Demo { scenario, command } => {
            Ok(Binaries::build(&shell)?.lab(&shell).args(["demo", &scenario, "--"]).args(command).quiet().run()?)
        }
        Task::Dist { url } => dist::build(&shell, url.as_deref()).map(drop),
        Task::DistTest { ways } => dist::trial::run(&shell, &ways),
        Task::Bench(options) => bench::run(&shell, &options),
        Task::Soak => Ok(Binaries::build(&shell)?.lab(&shell).arg("soak").run()?),
        Task::Busy => {
            Ok(Binaries::build(&shell)?.lab(&shell).arg("--nginx").arg(setup::nginx(&shell)?).arg("busy").run()?)
        }
        Task::Screenshot => screenshot::draw(&shell, &Binaries::build(&shell)?),
        Task::Fuzz { seconds } => fuzz::run(&shell, seconds),
        Task::Test => suite::run(&shell),
        Task::Lab { prebuilt, filter } => Ok(prebuilt.or_build(&shell)?.lab_tests(&shell, &[])?.args(filter).run()?),
        Task::Vm { prebuilt, kernels, filter } => {
            vm::test(&shell, &prebuilt.or_build(&shell)?, &kernels, filter.as_deref())
        }
        Task::Daemons { prebuilt, filter } => daemons::test(&shell, &prebuilt.or_build(&shell)?, filter.as_deref()),
        Task::Sweep(options) => sweep::run(&shell, options),
        Task::Fixtures { prebuilt, options } => fixtures::record(&shell, &prebuilt.or_build(&shell)?, &options),
    }
}

fn target_dir(shell: &Shell) -> Result<PathBuf> {
    let metadata: serde_json::Value =
        serde_json::from_str(&cmd!(shell, "cargo metadata --no-deps --format-version 1").quiet().read()?)?;
    Ok(metadata["target_directory"].as_str().unwrap_or("target").into())
}

/// podpath and the lab. The same two binaries run on every kernel.
#[derive(Clone)]
struct Binaries {
    podpath: PathBuf,
    lab: PathBuf,
    target_dir: PathBuf,
}

impl Binaries {
    fn build(shell: &Shell) -> Result<Self> {
        setup::toolchain(shell)?;
        setup::packages(shell, setup::LAB_PACKAGES)?;
        // One at a time, so that the lab's dependencies add no features to podpath's.
        for package in ["podpath", "podpath-lab"] {
            cmd!(shell, "cargo build --release --locked --package {package}").run()?;
        }
        let target_dir = target_dir(shell)?;
        Ok(Self {
            podpath: target_dir.join("release/podpath"),
            lab: target_dir.join("release/podpath-lab"),
            target_dir,
        })
    }

    fn lab<'a>(&self, shell: &'a Shell) -> Cmd<'a> {
        setup::as_root(shell, &self.lab).arg("--podpath").arg(&self.podpath).args(["--data", "tests"])
    }

    /// The tests mostly wait, so several share a core.
    fn lab_tests<'a>(&self, shell: &'a Shell, options: &[&str]) -> Result<Cmd<'a>> {
        let kubernetes = setup::kubernetes(shell)?.map(|prefix| format!("--kubernetes={}", prefix.display()));
        Ok(self
            .lab(shell)
            .args(kubernetes)
            .arg("--nginx")
            .arg(setup::nginx(shell)?)
            .args(options)
            .args(["test", "--test-threads=4"]))
    }
}
