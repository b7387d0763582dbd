//! Boots other kernels in QEMU and runs the lab's tests there. The VMs have no network card and no shared files.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Result, ensure};
use xshell::Shell;

use crate::{
    Binaries,
    initramfs::{self, STATUS_MARK},
    kernel::{Kernel, Series},
    setup,
};

const TIME_LIMIT: &str = "30m";
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check random.trust_cpu=on";

/// Paired by how long they take. To keep the run short, the last two skip the extended scenarios.
const ROUTINE: [Series; 4] = [Series::V6_1, Series::V6_12, Series::V5_10, Series::V6_18];

/// An empty list means every kernel.
pub fn test(shell: &Shell, binaries: &Binaries, series: &[Series], filter: Option<&str>) -> Result<()> {
    setup::packages(shell, setup::VM_PACKAGES)?;
    let is_routine = series.is_empty();
    let series = if is_routine { &ROUTINE } else { series };
    let kernels = series.iter().map(|series| Ok((series, series.fetch(shell)?))).collect::<Result<Vec<_>>>()?;
    let scratch = shell.create_temp_dir()?;
    let files = fs::read(initramfs::build(shell, binaries, filter, scratch.path())?)?;
    let logs = shell.create_dir(binaries.target_dir.join("vm"))?;

    let run = |(series, kernel): &(&Series, Kernel)| {
        // The kernel unpacks archives one after the other.
        let initramfs = scratch.path().join(format!("{series}.cpio"));
        fs::write(&initramfs, [&files[..], &fs::read(&kernel.modules)?].concat())?;
        let log = logs.join(format!("{series}.log"));
        let passed = boot(
            **series,
            is_routine && matches!(series, Series::V5_10 | Series::V6_18),
            &kernel.image,
            &initramfs,
            &log,
        )?;
        anyhow::Ok((!passed).then(|| format!("{series} (kernel log: {})", log.display())))
    };
    let mut failed = Vec::new();
    for batch in kernels.chunks(thread::available_parallelism()?.get()) {
        let results: Vec<_> = thread::scope(|scope| {
            let machines: Vec<_> = batch.iter().map(|kernel| scope.spawn(|| run(kernel))).collect();
            machines.into_iter().map(|machine| machine.join().expect("it does not panic")).collect()
        });
        failed.extend(results.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten());
    }
    ensure!(failed.is_empty(), "the lab failed on {}", failed.join(", "));
    Ok(())
}

/// Returns whether the tests passed.
fn boot(series: Series, is_basic: bool, image: &Path, initramfs: &Path, log: &Path) -> Result<bool> {
    // The kernel hands an option that it does not know to init, as a variable.
    let options = format!("{KERNEL_OPTIONS}{}", if is_basic { " lab_options=basic" } else { "" });
    let mut qemu = Command::new("timeout")
        .args([
            "--foreground",
            TIME_LIMIT,
            "qemu-system-x86_64",
            "-nodefaults",
            "-no-reboot",
            "-display",
            "none",
            "-nic",
            "none",
        ])
        .args([
            "-accel",
            "tcg",
            "-cpu",
            "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand",
            "-m",
            "2G",
            "-append",
            &options,
        ])
        .args(["-serial", &format!("file:{}", log.display()), "-serial", "stdio", "-kernel"])
        .arg(image)
        .arg("-initrd")
        .arg(initramfs)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().expect("it is piped")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        match line.strip_prefix(STATUS_MARK) {
            Some(status) => passed = status == "0",
            None if line.is_empty() => {}
            None => println!("[{series}] {line}"),
        }
    }
    Ok(qemu.wait()?.success() && passed)
}
