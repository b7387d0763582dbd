//! Debian's packages for any suite and architecture, through the machine's own mirror. Nothing is installed.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use xshell::{Cmd, Shell, cmd};

use crate::setup;

#[derive(Clone, Copy, PartialEq)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];

    /// The name that Debian, OCI and krew use.
    pub fn platform(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }
}

/// The name that `uname -m` prints.
impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        })
    }
}

/// An apt with its own lists and cache, so that the machine's are not touched.
pub struct Archive<'a> {
    shell: &'a Shell,
    state: TempDir,
    architecture: Architecture,
}

impl<'a> Archive<'a> {
    /// Uses the mirror of the machine's apt source that has this `label`.
    pub fn open(shell: &'a Shell, (label, suite): (&str, &str), architecture: Architecture) -> Result<Self> {
        let mirrors =
            || cmd!(shell, "apt-get indextargets --format '$(REPO_URI)'").arg(format!("Label: {label}")).quiet().read();
        if mirrors()?.is_empty() {
            setup::as_root(shell, "apt-get").args(["--quiet", "update"]).ignore_status().run()?;
        }
        let mirrors = mirrors()?;
        let mirror = mirrors.lines().next().with_context(|| format!("apt has no source labelled {label}"))?;
        let archive = Self { shell, state: tempfile::tempdir_in(setup::cache(shell)?)?, architecture };
        let (_inside, keyring) =
            (shell.push_dir(archive.state.path()), "/usr/share/keyrings/debian-archive-keyring.gpg");
        shell.write_file(
            "sources.list",
            format!("deb [arch={} signed-by={keyring}] {mirror} {suite} main\n", architecture.platform()),
        )?;
        shell.write_file("status", "")?;
        shell.create_dir("lists/partial")?;
        shell.create_dir("archives/partial")?;
        archive.command("apt-get").args(["-qq", "update"]).run()?;
        Ok(archive)
    }

    fn command(&self, program: &str) -> Cmd<'a> {
        let paths = [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("State::status", "status"),
            ("Cache", "."),
        ];
        let folders = paths.map(|(name, path)| format!("-oDir::{name}={}", self.state.path().join(path).display()));
        let architecture = format!("-oAPT::Architecture={}", self.architecture.platform());
        self.shell
            .cmd(program)
            .args(folders)
            .args([&architecture, "-oAPT::Sandbox::User=root", "-oDebug::NoLocking=true"])
            .quiet()
    }

    pub fn names(&self, prefix: &str) -> Result<String> {
        Ok(self.command("apt-cache").args(["pkgnames", prefix]).read()?)
    }

    pub fn unpack(&self, package: &str, root: &Path) -> Result<()> {
        let _inside = self.shell.push_dir(self.state.path().join("archives"));
        self.command("apt-get").args(["-qq", "download", package]).run()?;
        self.unpack_downloads(root)
    }

    pub fn unpack_with_dependencies(&self, packages: &[&str], root: &Path) -> Result<()> {
        self.command("apt-get")
            .args(["-qq", "install", "--download-only", "--no-install-recommends"])
            .args(packages)
            .run()?;
        self.unpack_downloads(root)
    }

    fn unpack_downloads(&self, root: &Path) -> Result<()> {
        let (shell, root) = (self.shell, self.shell.create_dir(root)?);
        let files = shell.read_dir(self.state.path().join("archives"))?;
        let mut packages = files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "deb"));
        Ok(packages.try_for_each(|package| cmd!(shell, "dpkg-deb --extract {package} {root}").quiet().run())?)
    }
}

/// A folder in the cache that has these packages of that suite, with all that they need.
pub fn tree(
    shell: &Shell,
    (name, suite): (&str, &str),
    architecture: Architecture,
    packages: &[&str],
) -> Result<PathBuf> {
    let folder = setup::cache(shell)?.join(format!("{name}-{architecture}"));
    if !folder.exists() {
        let scratch = tempfile::tempdir_in(setup::cache(shell)?)?;
        Archive::open(shell, ("Debian", suite), architecture)?
            .unpack_with_dependencies(packages, &scratch.path().join("tree"))?;
        std::fs::rename(scratch.path().join("tree"), &folder)?;
    }
    Ok(folder)
}
