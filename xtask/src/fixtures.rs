//! `cargo xtask fixtures`: records the lab's tests into `tests/fixtures`, on this kernel and on one that has kprobes.

use anyhow::Result;
use xshell::Shell;

use crate::{Binaries, initramfs, setup, vm};

const FOLDER: &str = "tests/fixtures";

#[derive(clap::Args)]
pub struct Options {
    /// Record only the tests whose names contain this
    filter: Option<String>,
    /// Record only in the VM
    #[arg(long)]
    vm_only: bool,
}

pub fn record(shell: &Shell, binaries: &Binaries, options: &Options) -> Result<()> {
    let folder = shell.create_dir(FOLDER)?;
    if !options.vm_only {
        let outcome = binaries.lab_tests(shell, &["--fixtures", FOLDER])?.args(&options.filter).run();
        // The lab has written them as root.
        let owner = format!("{}:{}", nix::unistd::getuid(), nix::unistd::getgid());
        setup::as_root(shell, "chown").args(["-R", &owner]).arg(&folder).quiet().run()?;
        outcome?;
    }

    let tests = initramfs::tests(options.filter.as_deref().unwrap_or_default());
    let arguments = format!("--fixtures={}\n{tests}", initramfs::EXPORTED_FOLDER);
    vm::run_and_export(shell, binaries, "fixtures", &arguments, &folder)
}
