//! Debian's kernels, downloaded once through the machine's own mirror and kept in the user's cache.

use std::{fmt, path::PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::setup;

#[derive(Clone, Copy, ValueEnum)]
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

    pub fn fetch(self, shell: &Shell) -> Result<Kernel> {
        let parent = shell.create_dir(setup::cache(shell)?.join("kernels"))?;
        let folder = parent.join(self.to_string());
        if !folder.exists() {
            let scratch = tempfile::tempdir_in(&parent)?;
            let _inside = shell.push_dir(scratch.path());
            self.download(shell)
                .with_context(|| format!("cannot download Linux {self}; the VMs need a Debian 12 or later host"))?;
            repack(shell)?;
            std::fs::rename(scratch.path().join("kernel"), &folder)?;
        }
        Ok(Kernel { image: folder.join("vmlinuz"), modules: folder.join("modules.cpio") })
    }

    /// Unpacks the newest cloud kernel of the series into `package`, with an apt state of its own.
    fn download(self, shell: &Shell) -> Result<()> {
        let (label, suite) = self.source();
        let mirrors =
            || cmd!(shell, "apt-get indextargets --format '$(REPO_URI)'").arg(format!("Label: {label}")).quiet().read();
        if mirrors()?.is_empty() {
            setup::as_root(shell, "apt-get").args(["--quiet", "update"]).ignore_status().run()?;
        }
        let mirrors = mirrors()?;
        let mirror = mirrors.lines().next().with_context(|| format!("apt has no source labelled {label}"))?;
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        shell.write_file("sources.list", format!("deb [arch=amd64 signed-by={keyring}] {mirror} {suite} main\n"))?;
        shell.write_file("status", "")?;
        shell.create_dir("lists/partial")?;
        let here = shell.current_dir();
        let paths = [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("State::status", "status"),
            ("Cache", "."),
        ];
        let options = &paths.map(|(name, path)| format!("-oDir::{name}={}", here.join(path).display()));
        let quiet = ["-qq", "-oAPT::Sandbox::User=root"];

        eprintln!("downloading Linux {self}");
        cmd!(shell, "apt-get {options...} {quiet...} update").quiet().run()?;
        let prefix = format!("linux-image-{self}.");
        let names = cmd!(shell, "apt-cache {options...} pkgnames {prefix}").quiet().read()?;
        let numbers = |name: &&str| {
            name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect::<Vec<u32>>()
        };
        let package = names
            .lines()
            .filter(|name| name.ends_with("-cloud-amd64"))
            .max_by_key(numbers)
            .context("the mirror has none")?;
        cmd!(shell, "apt-get {options...} {quiet...} download {package}").quiet().run()?;
        Ok(cmd!(shell, "sh -c 'dpkg-deb --extract ./*.deb package'").quiet().run()?)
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
        find kernel -type f | grep -Ev '^kernel/(net/(netfilter|ipv[46]|bridge|sched|802|llc|core)|lib|crypto/crc)|/net/(dummy|veth|vxlan)' | xargs rm
        find kernel -name '*.xz' -exec xz --decompress {} +
        cd ../../..
        "$0" --basedir . "$release"
        find . | cpio --create --format newc --quiet > ../kernel/modules.cpio
    "#;
    Ok(cmd!(shell, "sh -ec {script} {depmod}").quiet().run()?)
}
