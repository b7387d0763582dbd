//! A VM with Debian's own programs, for what the routine VMs lack.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    Binaries,
    debian::{self, Architecture},
    kernel::Series,
    vm::{self, Machine},
};

const LAB_TOOLS: [&str; 8] =
    ["busybox-static", "dash", "iproute2", "iptables", "nftables", "ethtool", "conntrack", "util-linux"];

/// A root file system of Debian's packages.
pub fn root(
    shell: &Shell,
    scratch: &Path,
    name: &str,
    architecture: Architecture,
    more: &[&str],
    [podpath, lab]: [&Path; 2],
) -> Result<PathBuf> {
    let (tree, root) =
        (debian::tree(shell, (name, "bookworm"), architecture, &[&LAB_TOOLS, more].concat())?, scratch.join("root"));
    cmd!(shell, "cp -a {tree} {root}").quiet().run()?;
    cmd!(shell, "rm -rf {root}/usr/share/doc {root}/usr/share/man {root}/usr/share/locale").quiet().run()?;
    cmd!(shell, "cp {podpath} {lab} {root}/bin").quiet().run()?;
    Ok(root)
}

pub fn boot(
    shell: &Shell,
    binaries: &Binaries,
    label: &str,
    (series, architecture, machine): (Series, Architecture, Machine),
    files: &Path,
) -> Result<()> {
    let kernel = series.fetch(shell, architecture)?;
    fs::write(files, [fs::read(files)?, fs::read(&kernel.modules)?].concat())?;
    let log = shell.create_dir(binaries.target_dir.join("vm"))?.join(format!("{label}.log"));
    ensure!(vm::boot(label, &machine, &kernel.image, files, &log)?, "the {label} VM reports a failure");
    Ok(())
}
