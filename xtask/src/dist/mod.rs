//! `cargo xtask dist`: what a release is made of, in `target/artifacts`.

mod image;
pub mod laptops;
pub mod trial;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use xshell::{Shell, cmd};

use crate::{debian::Architecture, setup, target_dir};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_BINARY_BYTES: u64 = 18_000_000;
const CROSS_COMPILER: &str = "aarch64-linux-gnu-gcc";

/// `address` is where the archives will be served, for the krew manifest.
pub fn build(shell: &Shell, address: Option<&str>) -> Result<PathBuf> {
    setup::toolchain(shell)?;
    setup::packages(shell, &[("crossbuild-essential-arm64", CROSS_COMPILER)])?;
    let folder = target_dir(shell)?.join("artifacts");
    shell.remove_path(&folder)?;
    let (folder, scratch) = (shell.create_dir(folder)?, shell.create_temp_dir()?);
    let binary = |architecture| folder.join(format!("podpath-{architecture}"));
    let compiled = compile(shell, "podpath", &Architecture::ALL)?;
    for architecture in Architecture::ALL {
        shell.copy_file(compiled(architecture), binary(architecture))?;
        let bytes = binary(architecture).metadata()?.len();
        ensure!(bytes < MAX_BINARY_BYTES, "the {architecture} binary has {bytes} bytes");
    }
    let common = scratch.path().join("common");
    cmd!(shell, "cargo run --locked --package podpath --example manual {common}").run()?;
    cmd!(shell, "cp -R README.md LICENSE-MIT LICENSE-APACHE docs deploy {common}").quiet().run()?;
    // krew's index wants a file of just this name.
    shell.write_file(common.join("LICENSE"), "podpath is under LICENSE-MIT or LICENSE-APACHE, at your option.\n")?;

    // Each archive has the Linux binaries that are not its own program, for the plugin to send to the nodes.
    let pack = |system: &str, architecture: &str, platform: &str, own: &Path, program: &str| {
        let name = archive_name(system, architecture);
        let (inside, others) = (scratch.path().join(&name), Architecture::ALL.map(binary));
        let others = others.iter().filter(|other| *other != own);
        cmd!(shell, "cp -R {common} {inside}").quiet().run()?;
        cmd!(shell, "cp {others...} {inside}").quiet().run()?;
        // krew unpacks no links, and makes kubectl-podpath itself.
        shell.copy_file(own, inside.join(program))?;
        let (archive, top) = (folder.join(&name), format!("--transform=s,^\\.,podpath-{VERSION},"));
        cmd!(
            shell,
            "tar --create --gzip --owner=0 --group=0 --sort=name {top} --file {archive} --directory {inside} ."
        )
        .run()?;
        let served_at =
            address.map_or(format!("file://{}", folder.display()), |url| url.trim_end_matches('/').to_owned());
        anyhow::Ok(json!({
            "selector": {"matchLabels": {"os": system, "arch": platform}},
            "uri": format!("{served_at}/{name}"),
            "sha256": sha256(shell, &archive)?,
            "files": [{"from": format!("podpath-{VERSION}/*"), "to": "."}],
            "bin": program,
        }))
    };
    let mut platforms = Vec::new();
    for architecture in Architecture::ALL {
        platforms.push(pack(
            "linux",
            &architecture.to_string(),
            architecture.platform(),
            &binary(architecture),
            "podpath",
        )?);
    }
    laptops::compile(shell)?;
    for laptop in laptops::ALL {
        platforms.push(pack(
            laptop.system,
            laptop.architecture,
            laptop.platform,
            &laptop.binary(shell)?,
            laptop.program,
        )?);
    }
    let spec = json!({"version": format!("v{VERSION}"), "shortDescription": "Say where a pod's traffic dies, and why", "platforms": platforms});
    let manifest = json!({"apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin", "metadata": {"name": "podpath"}, "spec": spec});
    // The manifest is written as JSON, which is also valid YAML.
    shell.write_file(folder.join("podpath.yaml"), format!("{manifest:#}\n"))?;
    image::write(shell, &folder.join(image_name()), Some(&folder), &["sh"])?;

    let _inside = shell.push_dir(&folder);
    let names: Vec<_> = shell.read_dir(".")?.iter().filter_map(|path| Some(path.file_name()?.to_owned())).collect();
    shell.write_file("SHA256SUMS", cmd!(shell, "sha256sum {names...}").quiet().read()? + "\n")?;
    cmd!(shell, "ls -l").quiet().run()?;
    Ok(folder)
}

fn archive_name(system: &str, architecture: &str) -> String {
    format!("podpath-{VERSION}-{system}-{architecture}.tar.gz")
}

fn image_name() -> String {
    format!("podpath-{VERSION}-image.tar")
}

/// Returns where each architecture's binary is. They are built together, since the last step of each has one thread.
fn compile(
    shell: &Shell,
    package: &'static str,
    architectures: &[Architecture],
) -> Result<impl Fn(Architecture) -> PathBuf + use<>> {
    ensure!(cfg!(target_arch = "x86_64"), "a release is built on x86-64");
    let triple = |architecture| format!("{architecture}-unknown-linux-gnu");
    // The standard library is built from the sources that BPF needs anyway.
    cmd!(shell, "cargo build --profile dist --locked --package {package} -Zbuild-std")
        .args(architectures.iter().map(|&architecture| format!("--target={}", triple(architecture))))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", CROSS_COMPILER)
        .run()?;
    let folder = target_dir(shell)?;
    Ok(move |architecture| folder.join(triple(architecture)).join("dist").join(package))
}

fn sha256(shell: &Shell, file: &Path) -> Result<String> {
    Ok(cmd!(shell, "sha256sum {file}").quiet().read()?.split(' ').next().context("sha256sum said nothing")?.to_owned())
}
