//! `cargo xtask daemons`: the checks against Debian's udevd, networkd, firewalld, ufw and OVN. Those programs configure
//! the whole machine that they run on, so they are only unpacked here, and started in a VM.

use anyhow::Result;
use xshell::Shell;

use crate::{Binaries, debian::Architecture, guest, initramfs, kernel::Series, setup, vm::Machine};

const PACKAGES: [&str; 8] = ["udev", "systemd", "dbus", "firewalld", "ufw", "procps", "ovn-central", "ovn-host"];

/// What the names of these checks and scenarios have.
const PREFIX: &str = "::daemon-";

pub fn test(shell: &Shell, binaries: &Binaries, filter: Option<&str>) -> Result<()> {
    setup::packages(shell, setup::VM_PACKAGES)?;
    let scratch = shell.create_temp_dir()?;
    let programs = [&*binaries.podpath, &*binaries.lab];
    let root = guest::root(shell, scratch.path(), "daemons-and-ovn", Architecture::X86_64, &PACKAGES, programs)?;
    let tests = initramfs::tests(&format!("{PREFIX}{}", filter.unwrap_or_default()));
    let files = initramfs::pack(shell, &root, &format!("--daemons\n{tests}"))?;
    guest::boot(
        shell,
        binaries,
        "daemons",
        (Series::V6_12, Architecture::X86_64, Machine::Small { is_basic: false }),
        &files,
    )
}
