//! Boots other kernels in QEMU and runs the lab's tests there. The VMs have no network card and no shared files.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    Binaries,
    debian::{self, Architecture},
    initramfs::{self, STATUS_MARK},
    kernel::{Kernel, Series},
    setup,
};

const TIME_LIMIT: &str = "60m";
const KERNEL_OPTIONS: &str = "quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check random.trust_cpu=on";

/// The kernels of a routine run, the slowest first.
const ROUTINE: [Series; 4] = [Series::V6_12, Series::V5_10, Series::V6_1, Series::V6_18];
/// These take much the same paths through podpath as the first two, so a routine run gives them only the ENI scenarios.
const BRIEF: ([Series; 2], &str) = ([Series::V6_1, Series::V6_18], "scenario::eni-");

/// An empty list means a routine run: every kernel, without the extended tests.
pub fn test(shell: &Shell, binaries: &Binaries, series: &[Series], filter: Option<&str>) -> Result<()> {
    setup::packages(shell, setup::VM_PACKAGES)?;
    let is_routine = series.is_empty();
    let series = if is_routine { &ROUTINE } else { series };
    let kernels = series
        .iter()
        .map(|series| Ok((series, series.fetch(shell, Architecture::X86_64)?)))
        .collect::<Result<Vec<_>>>()?;
    let scratch = shell.create_temp_dir()?;
    let files_for = |filter: &str, folder: &str| {
        let folder = shell.create_dir(scratch.path().join(folder))?;
        anyhow::Ok(fs::read(initramfs::build(shell, binaries, &initramfs::tests(filter), &folder)?)?)
    };
    let whole = files_for(filter.unwrap_or_default(), "whole")?;
    let brief = (is_routine && filter.is_none()).then(|| files_for(BRIEF.1, "brief")).transpose()?;
    let logs = shell.create_dir(binaries.target_dir.join("vm"))?;

    let run = |(series, kernel): &(&Series, Kernel)| {
        // The kernel unpacks concatenated cpio archives in turn, so the modules can be appended.
        let initramfs = scratch.path().join(format!("{series}.cpio"));
        let files = brief.as_ref().filter(|_| BRIEF.0.contains(series)).unwrap_or(&whole);
        fs::write(&initramfs, [&files[..], &fs::read(&kernel.modules)?].concat())?;
        let log = logs.join(format!("{series}.log"));
        let passed =
            boot(&series.to_string(), &Machine::Small { is_basic: is_routine }, &kernel.image, &initramfs, &log)?;
        anyhow::Ok((!passed).then(|| format!("{series} (kernel log: {})", log.display())))
    };
    let next = AtomicUsize::new(0);
    let run_until_none_is_left = || {
        let waiting = std::iter::from_fn(|| kernels.get(next.fetch_add(1, Ordering::Relaxed)));
        waiting.map(run).collect::<Vec<_>>()
    };
    let cores = thread::available_parallelism()?.get();
    let results: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(run_until_none_is_left)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("it does not panic")).collect()
    });
    let failed: Vec<_> = results.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    ensure!(failed.is_empty(), "the lab failed on {}", failed.join(", "));
    Ok(())
}

/// Runs the lab on 6.12 with `arguments`, one on each line, and copies what it leaves in the exported folder to `folder`.
pub fn run_and_export(shell: &Shell, binaries: &Binaries, name: &str, arguments: &str, folder: &Path) -> Result<()> {
    setup::packages(shell, setup::VM_PACKAGES)?;
    let kernel = Series::V6_12.fetch(shell, Architecture::X86_64)?;
    let scratch = shell.create_temp_dir()?;
    let files = initramfs::build(shell, binaries, arguments, scratch.path())?;
    fs::write(&files, [fs::read(&files)?, fs::read(&kernel.modules)?].concat())?;
    let log = shell.create_dir(binaries.target_dir.join("vm"))?.join(format!("{name}.log"));
    let archive = scratch.path().join("exported.tar");
    let passed = boot("6.12", &Machine::Exporting(archive.clone()), &kernel.image, &files, &log)?;
    cmd!(shell, "tar --extract --no-same-owner --file {archive} --directory {folder}").quiet().run()?;
    ensure!(passed, "the lab failed in the VM (kernel log: {})", log.display());
    Ok(())
}

pub enum Machine {
    Small {
        is_basic: bool,
    },
    /// A small machine that sends the files it has made out through a third serial port, into this tar archive.
    Exporting(PathBuf),
    /// A machine with two CPUs, run by the QEMU that is unpacked in this folder.
    Large(PathBuf),
    /// An arm64 machine. Its one serial port carries both the kernel's log and the results.
    Arm,
}

impl Machine {
    /// Before QEMU 8.1, one CPU can run stale code while another patches the kernel for a probe, and the guest panics.
    /// So this takes Debian 13's, whatever the host has.
    pub fn large(shell: &Shell) -> Result<Self> {
        debian::tree(shell, ("qemu", "trixie"), Architecture::X86_64, &["qemu-system-x86"]).map(Self::Large)
    }
}

/// Returns whether the tests passed.
pub fn boot(label: &str, machine: &Machine, image: &Path, initramfs: &Path, log: &Path) -> Result<bool> {
    const X86: &str = "-cpu qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand";
    // The kernel hands an option that it does not know to init, as a variable.
    let (hardware, options) = match machine {
        Machine::Small { is_basic: false } => (format!("{X86} -m 2G"), "console=ttyS0 results=ttyS1"),
        Machine::Small { is_basic: true } => {
            (format!("{X86} -m 2G"), "console=ttyS0 results=ttyS1 lab_options=--basic")
        }
        Machine::Exporting(_) => (format!("{X86} -m 2G"), "console=ttyS0 results=ttyS1 export=ttyS2"),
        Machine::Large(_) => (format!("{X86} -m 6G -smp 2"), "console=ttyS0 results=ttyS1"),
        Machine::Arm => (
            "-M virt -cpu cortex-a72 -m 2G".to_owned(),
            "console=ttyAMA0 loglevel=2 results=ttyAMA0 lab_options=--basic",
        ),
    };
    let program: Vec<PathBuf> = match machine {
        Machine::Small { .. } | Machine::Exporting(_) => vec!["qemu-system-x86_64".into()],
        Machine::Large(tree) => {
            let (libraries, usr) = (tree.join("usr/lib/x86_64-linux-gnu"), |path| tree.join("usr").join(path));
            let loader = [libraries.join("ld-linux-x86-64.so.2"), "--library-path".into(), libraries];
            let firmware = ["-L".into(), usr("share/qemu"), "-L".into(), usr("share/seabios")];
            loader.into_iter().chain([usr("bin/qemu-system-x86_64")]).chain(firmware).collect()
        }
        Machine::Arm => vec!["qemu-system-aarch64".into()],
    };
    let file = |path: &Path| format!("file:{}", path.display());
    let serial_ports = match machine {
        Machine::Small { .. } | Machine::Large(_) => vec![file(log), "stdio".to_owned()],
        Machine::Exporting(archive) => vec![file(log), "stdio".to_owned(), file(archive)],
        Machine::Arm => vec!["stdio".to_owned()],
    };
    let mut qemu = Command::new("timeout")
        .args(["--foreground", TIME_LIMIT])
        .args(program)
        .args(format!("{hardware} -nodefaults -no-reboot -display none -nic none -accel tcg").split(' '))
        .args(["-append", &format!("{KERNEL_OPTIONS} {options}")])
        .args(serial_ports.iter().flat_map(|port| ["-serial", port]))
        .arg("-kernel")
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
            None => println!("[{label}] {line}"),
        }
    }
    Ok(qemu.wait()?.success() && passed)
}
