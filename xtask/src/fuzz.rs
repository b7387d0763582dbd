//! `cargo xtask fuzz`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::setup;

pub fn run(shell: &Shell, seconds: u32) -> Result<()> {
    setup::toolchain(shell)?;
    if setup::find_program("cargo-fuzz").is_none() {
        cmd!(shell, "cargo install --locked cargo-fuzz").run()?;
    }
    for sample in shell.read_dir("tracer/recording/samples")? {
        let unpacked = cmd!(shell, "gzip --decompress --stdout {sample}").quiet().output()?.stdout;
        shell.write_file(
            shell.create_dir("tests/fuzz/corpus/recording")?.join(sample.file_stem().unwrap_or_default()),
            unpacked,
        )?;
    }
    let time = format!("-max_total_time={seconds}");
    // The sanitizers need a nightly compiler. Overflows and bounds are still checked.
    ["packet", "recording"].into_iter().try_for_each(|target| {
        Ok(cmd!(shell, "cargo fuzz run --fuzz-dir tests/fuzz --sanitizer none {target} -- {time} -timeout=20").run()?)
    })
}
