//! `cargo xtask fixtures`: records the lab's tests into `tests/fixtures`, on this kernel and on one that has kprobes.

use std::fs;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    Binaries,
    debian::Architecture,
    initramfs,
    kernel::Series,
    setup,
    vm::{self, Machine},
};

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

    setup::packages(shell, setup::VM_PACKAGES)?;
    let kernel = Series::V6_12.fetch(shell, Architecture::X86_64)?;
    let scratch = shell.create_temp_dir()?;
    let tests = initramfs::tests(options.filter.as_deref().unwrap_or_default());
    let arguments = format!("--fixtures={}\n{tests}", initramfs::EXPORTED_FOLDER);
    let files = initramfs::build(shell, binaries, &arguments, scratch.path())?;
    fs::write(&files, [fs::read(&files)?, fs::read(&kernel.modules)?].concat())?;
    let log = shell.create_dir(binaries.target_dir.join("vm"))?.join("fixtures.log");
    let archive = scratch.path().join("fixtures.tar");
    let passed = vm::boot("6.12", &Machine::Exporting(archive.clone()), &kernel.image, &files, &log)?;
    cmd!(shell, "tar --extract --no-same-owner --file {archive} --directory {folder}").quiet().run()?;
    anyhow::ensure!(passed, "some tests failed in the VM (kernel log: {})", log.display());
    Ok(())
}
