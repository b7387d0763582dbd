//! `cargo xtask dist-test`: each way of getting podpath onto a node does the main job. It is too slow for CI.

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use super::{VERSION, archive_name, compile, image, image_name, laptops};
use crate::{Binaries, debian::Architecture, guest, initramfs, kernel::Series, setup, vm::Machine};

const CLUSTER_TOOLS: [&str; 7] = ["containerd", "runc", "openssl", "mount", "tmux", "ncurses-base", "libc-bin"];
const ARM_TOOLS: [&str; 3] = ["ipset", "ipvsadm", "wireguard-tools"];

#[derive(Clone, Copy, ValueEnum)]
pub enum Way {
    /// The x86-64 archive, unpacked outside the checkout
    Archive,
    /// `cargo install --git`, of the last commit
    Install,
    /// The plugin, the manifest and `kubectl debug`, with real kubelets and containerd in a VM
    Cluster,
    /// `check` and the founding faults, with real kubelets on the lab's ENIs
    Enis,
    /// The lab's basic tests on an arm64 kernel
    Arm64,
    /// The Windows archive under wine, with the real API server
    Windows,
}

pub fn run(shell: &Shell, ways: &[Way]) -> Result<()> {
    setup::packages(shell, setup::VM_PACKAGES)?;
    let (dist, binaries) = (super::build(shell, None)?, Binaries::build(shell)?);
    for way in if ways.is_empty() { Way::value_variants() } else { ways } {
        let scratch = shell.create_temp_dir()?;
        let here = scratch.path();
        let main_job = |podpath| {
            let (lab, data) = (Binaries { podpath, ..binaries.clone() }, shell.current_dir().join("tests"));
            cmd!(shell, "cp -R {data} {here}").quiet().run()?;
            let _outside = shell.push_dir(here);
            anyhow::Ok(lab.lab(shell).args(["test", "scenario::eni-empty-table"]).run()?)
        };
        let unpack_for = |system, architecture: Architecture| {
            let (_inside, archive) = (shell.push_dir(&dist), archive_name(system, &architecture.to_string()));
            cmd!(shell, "sha256sum --check --quiet SHA256SUMS").run()?;
            cmd!(shell, "tar --extract --file {archive} --directory {here}").run()?;
            anyhow::Ok(here.join(format!("podpath-{VERSION}/podpath")))
        };
        let unpack = |architecture| unpack_for("linux", architecture);
        match way {
            Way::Windows => {
                setup::packages(shell, &[("wine", "wine"), ("wine64", "wineserver")])?;
                let program = unpack_for("windows", Architecture::X86_64)?.with_extension("exe");
                laptops::complete_wine(shell, program.parent().context("it is in a folder")?)?;
                binaries.lab_tests(shell, &[&format!("--windows={}", program.display())])?.arg("windows").run()?;
            }
            Way::Archive => main_job(unpack(Architecture::X86_64)?)?,
            Way::Install => {
                let (source, home, path) = (
                    format!("file://{}", shell.current_dir().canonicalize()?.display()),
                    shell.var("HOME")?,
                    shell.var("PATH")?,
                );
                let outside = shell.push_dir(here);
                cmd!(
                    shell,
                    "env -i HOME={home} PATH={path} cargo install --locked --root {here} --git {source} podpath"
                )
                .run()?;
                drop(outside);
                main_job(here.join("bin/podpath"))?;
            }
            Way::Cluster | Way::Enis => {
                let test = if matches!(way, Way::Cluster) { "real-kubelets" } else { "kubelets-on-enis" };
                let root = guest::root(
                    shell,
                    here,
                    "cluster",
                    Architecture::X86_64,
                    &CLUSTER_TOOLS,
                    [&unpack(Architecture::X86_64)?, &binaries.lab],
                )?;
                let from = setup::kubernetes(shell)?.context("Kubernetes' programs need micromamba")?;
                for program in [
                    "bin/etcd",
                    "bin/kube-apiserver",
                    "bin/kubelet",
                    "bin/kubectl",
                    "lib/cni/bridge",
                    "lib/cni/host-local",
                    "lib/cni/loopback",
                ] {
                    let to = root.join("kubernetes").join(program);
                    cmd!(shell, "install -D {from}/{program} {to}").quiet().run()?;
                }
                shell.copy_file(dist.join(image_name()), shell.create_dir(root.join("images"))?.join("podpath.tar"))?;
                image::write(shell, &root.join("images/busybox.tar"), None, &["sleep", "inf"])?;
                let files = initramfs::pack(
                    shell,
                    &root,
                    &format!("--kubernetes=/kubernetes\n--images=/images\n{}", initramfs::tests(test)),
                )?;
                guest::boot(
                    shell,
                    &binaries,
                    "cluster",
                    (Series::V6_12, Architecture::X86_64, Machine::large(shell)?),
                    &files,
                )?;
            }
            Way::Arm64 => {
                setup::packages(shell, &[("qemu-system-arm", "qemu-system-aarch64")])?;
                let programs = [
                    &*unpack(Architecture::Aarch64)?,
                    &compile(shell, "podpath-lab", &[Architecture::Aarch64])?(Architecture::Aarch64),
                ];
                let root = guest::root(shell, here, "lab-and-tunnels", Architecture::Aarch64, &ARM_TOOLS, programs)?;
                guest::boot(
                    shell,
                    &binaries,
                    "arm64",
                    (Series::V6_12, Architecture::Aarch64, Machine::Arm),
                    &initramfs::pack(shell, &root, &initramfs::tests(""))?,
                )?;
            }
        }
    }
    Ok(())
}
