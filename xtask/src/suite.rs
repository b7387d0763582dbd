//! `cargo xtask test`, the quickest checks first.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{Binaries, daemons, dist::laptops, setup, vm};

pub fn run(shell: &Shell) -> Result<()> {
    setup::toolchain(shell)?;
    // The firewall's tests need some of these, and come before the lab.
    setup::packages(shell, setup::LAB_PACKAGES)?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy --locked --workspace --all-targets -- --deny warnings").run()?;
    // The kernel programs, as tracer-ebpf/compile.rs builds them. Each architecture has code of its own.
    for (package, architecture) in
        [("podpath-ebpf", "x86_64"), ("podpath-ebpf", "aarch64"), ("podpath-lab-datapath", "x86_64")]
    {
        cmd!(shell, "cargo clippy --locked --package {package} --features programs --bins --target bpfel-unknown-none")
            .args(["-Zbuild-std=core", "--", "--deny", "warnings"])
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_TARGET_DIR", format!("target/lint-{architecture}"))
            .env("RUSTFLAGS", format!("--cfg=bpf_target_arch=\"{architecture}\""))
            .run()?;
    }
    laptops::lint(shell)?;
    cmd!(shell, "cargo test --locked --workspace").run()?;
    let binaries = Binaries::build(shell)?;
    binaries.lab_tests(shell, &[])?.run()?;
    vm::test(shell, &binaries, &[], None)?;
    daemons::test(shell, &binaries, None)
}
