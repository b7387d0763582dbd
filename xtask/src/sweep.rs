//! `cargo xtask sweep`, which the lab carries out.

use anyhow::Result;
use xshell::Shell;

use crate::Prebuilt;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    prebuilt: Prebuilt,
    /// The lab's options, such as --seed 2 or --lab eni. `-- --help` lists them
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    options: Vec<String>,
}

pub fn run(shell: &Shell, Options { prebuilt, options }: Options) -> Result<()> {
    Ok(prebuilt.or_build(shell)?.lab(shell).arg("sweep").args(options).run()?)
}
