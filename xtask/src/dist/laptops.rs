//! The builds for macOS and Windows, made on Linux with zig as the C compiler and the linker.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::{setup, target_dir};

const ZIG_PACKAGES: [&str; 2] = ["cargo-zigbuild==0.24.1", "ziglang==0.17.1"];
/// The system's store of certificates is behind these.
const FRAMEWORKS: [&str; 2] = ["CoreFoundation", "Security"];

/// A system that runs the plugin, and cannot be a node.
#[derive(Clone, Copy)]
pub struct Laptop {
    /// As krew and Go name them.
    pub system: &'static str,
    pub platform: &'static str,
    pub architecture: &'static str,
    pub program: &'static str,
    triple: &'static str,
}

pub const WINDOWS: Laptop = Laptop {
    system: "windows",
    platform: "amd64",
    architecture: "x86_64",
    program: "podpath.exe",
    triple: "x86_64-pc-windows-gnu",
};
const MAC: Laptop = Laptop {
    system: "darwin",
    platform: "arm64",
    architecture: "aarch64",
    program: "podpath",
    triple: "aarch64-apple-darwin",
};
pub const ALL: [Laptop; 3] =
    [WINDOWS, MAC, Laptop { platform: "amd64", architecture: "x86_64", triple: "x86_64-apple-darwin", ..MAC }];

impl Laptop {
    /// Where [`compile`] leaves it.
    pub fn binary(self, shell: &Shell) -> Result<PathBuf> {
        Ok(target_dir(shell)?.join(self.triple).join("dist").join(self.program))
    }
}

pub fn compile(shell: &Shell) -> Result<()> {
    let frameworks = shell.create_dir(target_dir(shell)?.join("frameworks"))?;
    FRAMEWORKS.into_iter().try_for_each(|name| describe_framework(shell, &frameworks, name))?;
    let flags = format!("-Lframework={} -Clink-arg=-Wl,-undefined,dynamic_lookup", frameworks.display());
    Ok(with_zig(shell, "zigbuild", &ALL)?
        .args(["--profile", "dist"])
        .env("CARGO_TARGET_AARCH64_APPLE_DARWIN_RUSTFLAGS", &flags)
        .env("CARGO_TARGET_X86_64_APPLE_DARWIN_RUSTFLAGS", &flags)
        .run()?)
}

/// The code for the two Macs is the same.
pub fn lint(shell: &Shell) -> Result<()> {
    match with_zig(shell, "clippy", &[WINDOWS, MAC]) {
        Ok(clippy) => clippy.args(["--", "--deny", "warnings"]).run()?,
        // Many a mirror of packages has no Rust for other systems.
        Err(error) => eprintln!("SKIPPED: the lints for macOS and Windows: {error:#}"),
    }
    Ok(())
}

/// Rust's standard library takes its random numbers from a library that Debian 12's wine lacks.
pub fn complete_wine(shell: &Shell, folder: &Path) -> Result<()> {
    const SOURCE: &str = "unsigned char SystemFunction036(void *, unsigned long);
        __declspec(dllexport) int ProcessPrng(void *to, unsigned long long n) { return SystemFunction036(to, n); }";
    let (_inside, python) = (shell.push_dir(folder), setup::cache(shell)?.join("zig/bin/python"));
    shell.write_file("random.c", SOURCE)?;
    Ok(cmd!(
        shell,
        "{python} -m ziglang cc -target x86_64-windows-gnu -shared random.c -ladvapi32 -o bcryptprimitives.dll"
    )
    .run()?)
}

fn with_zig<'a>(shell: &'a Shell, command: &str, laptops: &[Laptop]) -> Result<Cmd<'a>> {
    let triples = &Vec::from_iter(laptops.iter().map(|laptop| laptop.triple));
    cmd!(shell, "rustup target add {triples...}").run()?;
    let tools = setup::cache(shell)?.join("zig");
    if !tools.join("bin/cargo-zigbuild").exists() {
        cmd!(shell, "python3 -m venv {tools}").run()?;
        cmd!(shell, "{tools}/bin/pip install --quiet {ZIG_PACKAGES...}").run()?;
    }
    Ok(cmd!(shell, "{tools}/bin/cargo-zigbuild {command} --locked --package podpath")
        .args(triples.iter().map(|triple| format!("--target={triple}")))
        .env("CARGO_ZIGBUILD_PYTHON_PATH", tools.join("bin/python")))
}

/// Apple's SDK may be used only on a Mac. The linker needs no more of a framework than its path, if the symbols are
/// left for the loader to find.
fn describe_framework(shell: &Shell, folder: &Path, name: &str) -> Result<()> {
    let text = format!(
        "--- !tapi-tbd\ntbd-version: 4\ntargets: [x86_64-macos, arm64-macos]\n\
         install-name: /System/Library/Frameworks/{name}.framework/Versions/A/{name}\n...\n"
    );
    Ok(shell.write_file(folder.join(format!("{name}.framework/{name}.tbd")), text)?)
}
