//! The VM's whole file system: podpath, the lab, and this machine's own copies of the tools that the lab runs.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{Binaries, setup::find_program};

/// The guest prints this and the tests' exit status last.
pub const STATUS_MARK: &str = "lab exit status: ";

/// A guest that is booted with `export=PORT` writes this folder to that serial port, as a tar archive.
pub const EXPORTED_FOLDER: &str = "/export";

const TOOLS: [&str; 13] = [
    "conntrack",
    "ipset",
    "ipvsadm",
    "ip",
    "bridge",
    "tc",
    "nft",
    "ethtool",
    "setpriv",
    "xtables-nft-multi",
    "xtables-legacy-multi",
    "dash",
    "wg",
];
const ALIASES: [(&str, &[&str]); 3] = [
    ("dash", &["sh"]),
    (
        "xtables-nft-multi",
        &["iptables-nft", "iptables-nft-restore", "iptables-nft-save", "ip6tables-nft", "ip6tables-nft-restore"],
    ),
    ("xtables-legacy-multi", &["iptables-legacy", "iptables-legacy-restore", "ip6tables-legacy"]),
];
/// What iptables and nft open as they run.
const DATA: [&str; 2] = ["/usr/lib/x86_64-linux-gnu/xtables", "/etc/protocols"];

/// `arguments` are the lab's, one on each line.
pub fn build(shell: &Shell, binaries: &Binaries, arguments: &str, scratch: &Path) -> Result<PathBuf> {
    let root = scratch.join("root");
    fs::create_dir_all(root.join("bin"))?;
    let tools = TOOLS.iter().map(|name| find_program(name).with_context(|| format!("{name} is missing")));
    let mut programs = tools.collect::<Result<Vec<_>>>()?;
    programs.extend([
        binaries.podpath.clone(),
        binaries.lab.clone(),
        find_program("busybox").context("busybox is missing")?,
    ]);
    let (programs, bin) = (&programs, root.join("bin"));
    cmd!(shell, "cp -L {programs...} {bin}").quiet().run()?;

    let linked = cmd!(shell, "ldd {programs...}").quiet().ignore_status().ignore_stderr().read()?;
    let mut files: Vec<_> =
        linked.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':')).collect();
    files.extend(DATA.iter().filter(|path| Path::new(path).exists()));
    files.sort_unstable();
    files.dedup();
    cmd!(shell, "cp -RL --parents {files...} {root}").quiet().run()?;
    for (program, names) in ALIASES {
        names.iter().try_for_each(|name| symlink(program, bin.join(name)))?;
    }
    pack(shell, &root, arguments)
}

pub fn tests(filter: &str) -> String {
    format!("test\n--test-threads=2\n--color=never\n--\n{filter}")
}

/// Packs `root`, which has the tools, `/bin/podpath` and `/bin/podpath-lab`, into an archive beside it. The guest runs
/// the lab with `arguments`, one on each line.
pub fn pack(shell: &Shell, root: &Path, arguments: &str) -> Result<PathBuf> {
    for folder in ["sbin", "dev", "proc", "sys", "run", "tmp", "var", "lab", "mnt", "applets"] {
        fs::create_dir_all(root.join(folder))?;
    }
    cmd!(shell, "cp -R tests/topologies tests/scenarios tests/kube-proxy deploy {root}/lab").quiet().run()?;
    if shell.path_exists("tests/real-rules") {
        cmd!(shell, "cp -RL tests/real-rules {root}/lab").quiet().run()?;
    }
    // A root made of Debian's packages may have kmod's.
    if !root.join("sbin/modprobe").is_symlink() {
        symlink("/bin/busybox", root.join("sbin/modprobe"))?;
    }
    symlink("/run", root.join("var/run"))?;
    fs::write(root.join("lab/arguments"), arguments)?;
    fs::write(root.join("init"), init_script())?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
    let _inside = shell.push_dir(root);
    cmd!(shell, "sh -ec 'find . | cpio --create --format newc --owner 0:0 --quiet > ../files.cpio'").quiet().run()?;
    Ok(root.with_file_name("files.cpio"))
}

/// Like a debug pod, the guest has no tracefs or bpffs. It first moves to a bind mount of its root, since runc cannot
/// pivot from an initramfs.
fn init_script() -> String {
    format!(
        r#"#!/bin/sh
export PATH=/bin:/sbin:/usr/bin:/usr/sbin:/applets
if [ "$1" != moved ]; then
    /bin/busybox --install -s /applets
    mount --bind / /mnt && cd /mnt && mount --move . / && exec chroot . /init moved
fi
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts && mount -t devpts devpts /dev/pts
mkdir /dev/shm /dev/mqueue && mount -t tmpfs tmpfs /dev/shm
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t securityfs securityfs /sys/kernel/security
modprobe br_netfilter
# Otherwise one test's IPIP tunnel would put a tunl0 in the namespaces of all the others.
echo 2 > /proc/sys/net/core/fb_tunnels_only_for_init_net
ulimit -n 16384
{{
    stty -onlcr <&1
    uname -r
    set --
    while read -r argument || [ "$argument" ]; do set -- "$@" "$argument"; done < /lab/arguments
    podpath-lab --podpath /bin/podpath --data /lab --in-vm $lab_options "$@"
    echo "{STATUS_MARK}$?"
}} > "/dev/$results" 2>&1
if [ "$export" ]; then
    mkdir -p {EXPORTED_FOLDER}
    {{ stty raw <&1; tar -c -C {EXPORTED_FOLDER} .; }} > "/dev/$export"
fi
poweroff -f
"#
    )
}
