//! Debian's kernels, downloaded once through the machine's own mirror and kept in the user's cache.

use std::{fmt, path::PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::{
    debian::{Architecture, Archive},
    setup,
};

/// Part of the cached folders' names. It rises when `repack` keeps other modules.
const MODULES_VERSION: u32 = 3;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Series {
    /// No drop reasons, no module BTF
    #[value(name = "5.10")]
    V5_10,
    /// No tcx
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    #[value(name = "6.18")]
    V6_18,
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("none is skipped").get_name())
    }
}

pub struct Kernel {
    pub image: PathBuf,
    /// A cpio archive of the networking modules.
    pub modules: PathBuf,
}

impl Series {
    /// The label of the archive that has it, and the suite.
    fn source(self) -> (&'static str, &'static str) {
        match self {
            Self::V5_10 => ("Debian-Security", "bullseye-security"),
            Self::V6_1 | Self::V6_12 => ("Debian-Security", "bookworm-security"),
            Self::V6_18 => ("Debian", "trixie-backports"),
        }
    }

    pub fn fetch(self, shell: &Shell, architecture: Architecture) -> Result<Kernel> {
        let parent = shell.create_dir(setup::cache(shell)?.join("kernels"))?;
        let folder = parent.join(format!("{self}-{architecture}-{MODULES_VERSION}"));
        if !folder.exists() {
            let scratch = tempfile::tempdir_in(&parent)?;
            let _inside = shell.push_dir(scratch.path());
            self.download(shell, architecture)
                .with_context(|| format!("cannot download Linux {self}; the VMs need a Debian 12 or later host"))?;
            repack(shell)?;
            std::fs::rename(scratch.path().join("kernel"), &folder)?;
        }
        Ok(Kernel { image: folder.join("vmlinuz"), modules: folder.join("modules.cpio") })
    }

    /// Unpacks the newest cloud kernel of the series into `package`.
    fn download(self, shell: &Shell, architecture: Architecture) -> Result<()> {
        eprintln!("downloading Linux {self}");
        let archive = Archive::open(shell, self.source(), architecture)?;
        let names = archive.names(&format!("linux-image-{self}."))?;
        let numbers = |name: &&str| {
            name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect::<Vec<u32>>()
        };
        let package = names
            .lines()
            .filter(|name| name.ends_with(&format!("-cloud-{}", architecture.platform())))
            .max_by_key(numbers)
            .context("the mirror has none")?;
        archive.unpack(package, &shell.current_dir().join("package"))
    }
}

/// Makes `kernel` from `package`. Modules are stored unpacked, since an emulated CPU is slow to do that.
fn repack(shell: &Shell) -> Result<()> {
    let depmod = setup::find_program("depmod").context("depmod is missing")?;
    let script = r#"
        mkdir -p kernel tree/lib/modules
        from=$(find package -type d -path '*/lib/modules/*' -prune)
        release=${from##*/}
        cp "$(find package -type f -name 'vmlinuz*')" kernel/vmlinuz
        mv "$from" tree/lib/modules/
        cd "tree/lib/modules/$release"
        rm -f vmlinuz*
        protocols='netfilter|ipv[46]|bridge|sched|802|llc|core|xfrm|openvswitch|nsh|tls|psample'
        devices='dummy|veth|vxlan|geneve|wireguard|bonding|macvlan|ipvlan|tun'
        find kernel -type f |
            grep -Ev "^kernel/(net/($protocols)|lib|crypto)|/net/($devices)|/crypto/(chacha|poly1305|curve25519|blake2s)" |
            xargs rm
        find kernel -name '*.xz' -exec xz --decompress {} +
        cd ../../..
        "$0" --basedir . "$release"
        find . | cpio --create --format newc --quiet > ../kernel/modules.cpio
    "#;
    Ok(cmd!(shell, "sh -ec {script} {depmod}").quiet().run()?)
}
