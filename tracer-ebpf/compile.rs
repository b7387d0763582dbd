//! Builds a package's kernel programs from a build script.
//!
//! aya-build is not used because it needs `RUSTC_BOOTSTRAP` exported by the user and replays the inner build's
//! progress as warnings.

use std::{env, path::PathBuf, process::Command};

/// The calling crate finds the object at `env!("BPF_PROGRAMS")`, which is also the path returned.
pub fn programs(package: &str, folder: &str) -> PathBuf {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let target_dir = PathBuf::from(variable("OUT_DIR")).join("ebpf");
    let architecture = format!("--cfg=bpf_target_arch=\"{}\"", variable("CARGO_CFG_TARGET_ARCH"));
    let status = Command::new(variable("CARGO"))
        .args(["build", "--package", package, "--features=programs", "--bin=programs", "--profile=ebpf"])
        .args(["--target=bpfel-unknown-none", "-Zbuild-std=core", "--target-dir"])
        .arg(&target_dir)
        // BPF has no prebuilt `core`, and building one is not stable yet.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", [&architecture, "-Clink-arg=--btf"].join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(
        status.success(),
        "the kernel programs did not build. They need bpf-linker and rust-src, which `cargo xtask setup` installs"
    );
    let object = target_dir.join("bpfel-unknown-none/ebpf/programs");
    println!("cargo::rustc-env=BPF_PROGRAMS={}", object.display());
    println!("cargo::rerun-if-changed={folder}");
    object
}
