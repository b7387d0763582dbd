//! `cargo xtask sweep`, which the lab carries out.

use anyhow::Result;
use xshell::Shell;

use crate::{Prebuilt, initramfs::EXPORTED_FOLDER, vm};

/// What an emulated CPU gets through well within a VM's time limit. Options that are given come later, and win.
const VM_OPTIONS: [&str; 3] = ["--sample=30", "--harmless-one-in=4", "--jobs=2"];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    prebuilt: Prebuilt,
    /// Sweep a sample of the labs that need a VM, and keep their cases in target/sweep
    #[arg(long)]
    vm: bool,
    /// The lab's options, such as --seed 2 or --lab eni. `-- --help` lists them
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    options: Vec<String>,
}

pub fn run(shell: &Shell, Options { prebuilt, vm, options }: Options) -> Result<()> {
    let binaries = prebuilt.or_build(shell)?;
    if !vm {
        return Ok(binaries.lab(shell).arg("sweep").args(options).run()?);
    }
    let arguments = format!("sweep\n--keep={EXPORTED_FOLDER}\n{}\n{}", VM_OPTIONS.join("\n"), options.join("\n"));
    let folder = shell.create_dir(binaries.target_dir.join("sweep"))?;
    vm::run_and_export(shell, &binaries, "sweep", &arguments, &folder)
}
