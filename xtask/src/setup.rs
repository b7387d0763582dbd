//! Installs what is missing, and touches nothing that is there.

use std::{ffi::OsStr, path::PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::debian::{Architecture, Archive};

/// The release that works with the LLVM inside the rustc of rust-toolchain.toml.
const BPF_LINKER: &str = "bpf-linker@0.10.3";

/// Debian packages, each with a program that shows it is there.
pub const LAB_PACKAGES: &[(&str, &str)] = &[
    ("iproute2", "ip"),
    ("iptables", "iptables-nft"),
    ("nftables", "nft"),
    ("ipset", "ipset"),
    ("ethtool", "ethtool"),
    ("procps", "sysctl"),
    ("openssl", "openssl"),
    ("conntrack", "conntrack"),
    ("curl", "curl"),
    ("dnsmasq-base", "dnsmasq"),
    ("redis-tools", "redis-cli"),
    ("wrk", "wrk"),
    ("tmux", "tmux"),
    ("tshark", "tshark"),
    ("util-linux", "setpriv"),
];
pub const VM_PACKAGES: &[(&str, &str)] = &[
    ("qemu-system-x86", "qemu-system-x86_64"),
    ("busybox-static", "busybox"),
    ("cpio", "cpio"),
    ("kmod", "depmod"),
    ("xz-utils", "xz"),
    ("dash", "dash"),
    ("ipset", "ipset"),
    ("ipvsadm", "ipvsadm"),
    ("wireguard-tools", "wg"),
];

/// Also looks where only root's `PATH` does.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
}

pub fn as_root(shell: &Shell, program: impl AsRef<OsStr>) -> Cmd<'_> {
    if nix::unistd::geteuid().is_root() { shell.cmd(program.as_ref()) } else { shell.cmd("sudo").arg(program) }
}

pub fn packages(shell: &Shell, wanted: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> =
        wanted.iter().filter(|(_, program)| find_program(program).is_none()).map(|(package, _)| *package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let apt = || as_root(shell, "env").args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--yes"]);
    // A broken third-party source fails the update without mattering to the install.
    let installed = apt()
        .arg("update")
        .ignore_status()
        .run()
        .and_then(|()| apt().args(["install", "--no-install-recommends"]).args(&missing).run());
    installed.with_context(|| format!("install these packages, or your system's equivalents: {}", missing.join(" ")))
}

/// Where what is downloaded for the tests is kept.
pub fn cache(shell: &Shell) -> Result<PathBuf> {
    let home = shell.var("XDG_CACHE_HOME").or_else(|_| shell.var("HOME").map(|home| home + "/.cache"))?;
    Ok(shell.create_dir(PathBuf::from(home).join("podpath"))?)
}

/// The prefix that has etcd, Kubernetes and the CNI plugins. Without micromamba there is none, and their tests are skipped.
pub fn kubernetes(shell: &Shell) -> Result<Option<PathBuf>> {
    let prefix = cache(shell)?.join("kubernetes");
    let is_installed = || {
        ["etcd", "kube-apiserver", "kube-proxy", "kubectl", "cnitool"]
            .iter()
            .all(|name| prefix.join("bin").join(name).exists())
    };
    if !is_installed() && find_program("micromamba").is_some() {
        let packages =
            ["etcd", "kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34", "cni-plugins"];
        cmd!(shell, "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge {packages...}").run()?;
    }
    Ok(is_installed().then(|| prefix.clone()))
}

pub fn toolchain(shell: &Shell) -> Result<()> {
    let rustlib = PathBuf::from(cmd!(shell, "rustc --print sysroot").quiet().read()?).join("lib/rustlib");
    if !rustlib.join("src/rust/library/core").is_dir() {
        rust_sources(shell, rustlib).context("BPF needs Rust's sources, to build `core` from")?;
    }
    if find_program("bpf-linker").is_none() {
        cmd!(shell, "cargo install --locked {BPF_LINKER}").run()?;
    }
    Ok(())
}

/// Machines that get their packages through a conda mirror often cannot reach rustup's server, so that comes first.
fn rust_sources(shell: &Shell, rustlib: PathBuf) -> Result<()> {
    if find_program("micromamba").is_none() {
        return Ok(cmd!(shell, "rustup component add rust-src").run()?);
    }
    let version = cmd!(shell, "rustc --version").quiet().read()?;
    let version = version.split(' ').nth(1).context("rustc gave no version")?;
    let scratch = shell.create_temp_dir()?;
    let prefix = scratch.path().join("prefix");
    cmd!(shell, "micromamba create --yes --quiet --no-deps --prefix {prefix} --channel conda-forge rust-src={version}")
        .run()?;
    Ok(cmd!(shell, "cp -RL {prefix}/lib/rustlib/src {rustlib}").run()?)
}

/// It is only unpacked, since installing it would start a server on this machine.
pub fn nginx(shell: &Shell) -> Result<PathBuf> {
    let folder = cache(shell)?.join("nginx");
    let program = folder.join("usr/sbin/nginx");
    if !program.exists() {
        let architecture = if cfg!(target_arch = "aarch64") { Architecture::Aarch64 } else { Architecture::X86_64 };
        Archive::open(shell, ("Debian", "bookworm"), architecture)?.unpack("nginx", &folder)?;
    }
    Ok(program)
}
