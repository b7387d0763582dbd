//! `cargo xtask bench`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use xshell::Shell;

use crate::{Binaries, debian::Architecture, guest, initramfs, kernel::Series, setup, vm::Machine};

#[derive(Args)]
pub struct Options {
    /// Measure in QEMU, which has kprobes [default: 6.12]
    #[arg(long, value_name = "KERNEL", num_args = 0..=1, default_missing_value = "6.12")]
    vm: Option<Series>,
    #[arg(long, default_value = "21")]
    rounds: u8,
    /// Measure only the rows whose names contain this, or `idle`, `why`, `growth`, `large node`, `Services` or `check`
    #[arg(long)]
    only: Vec<String>,
    /// Also measure this pwru
    #[arg(long)]
    pwru: Option<PathBuf>,
    /// Also measure this retis
    #[arg(long)]
    retis: Option<PathBuf>,
}

pub fn run(shell: &Shell, options: &Options) -> Result<()> {
    let binaries = Binaries::build(shell)?;
    let rivals = [(&options.pwru, "--output-file /dev/null"), (&options.retis, "-p generic collect -f")];
    let rivals: Vec<_> = rivals.into_iter().filter_map(|(path, flags)| Some((path.as_ref()?, flags))).collect();
    let mut arguments = vec!["bench".to_owned(), format!("--rounds={}", options.rounds)];
    arguments.extend(options.only.iter().map(|part| format!("--only={part}")));
    let Some(series) = options.vm else {
        // pwru and retis would trace the whole machine and not only the lab, so they run only in a VM.
        anyhow::ensure!(rivals.is_empty(), "pwru and retis are measured only with --vm");
        setup::packages(shell, &[("tcpdump", "tcpdump")])?;
        return Ok(binaries.lab(shell).args(arguments).run()?);
    };
    setup::packages(shell, setup::VM_PACKAGES)?;
    let scratch = shell.create_temp_dir()?;
    let root = guest::root(
        shell,
        scratch.path(),
        "bench",
        Architecture::X86_64,
        &["tcpdump"],
        [&binaries.podpath, &binaries.lab],
    )?;
    shell.write_file(root.join("etc/passwd"), "root:x:0:0::/:/bin/sh\n")?;
    for (path, flags) in rivals {
        shell.copy_file(path, root.join("bin"))?;
        arguments.push(format!("--rival={} {flags}", path.file_name().unwrap_or_default().display()));
    }
    guest::boot(
        shell,
        &binaries,
        "bench",
        (series, Architecture::X86_64, Machine::large(shell)?),
        &initramfs::pack(shell, &root, &arguments.join("\n"))?,
    )
}
