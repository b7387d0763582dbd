//! Measures the memory, CPU time and descriptors that a process uses.

use std::{collections::BTreeMap, fs, time::Duration};

use anyhow::{Context, Result};
use nix::{time::clock_getcpuclockid, unistd::Pid};

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Resident memory, including the process's BPF maps.
    pub mebibytes: u64,
    pub peak_mebibytes: u64,
    pub descriptors: usize,
    pub processor_time: Duration,
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

impl Usage {
    pub fn of(process: u32) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{process}/status"))?;
        let descriptors = fs::read_dir(format!("/proc/{process}/fdinfo"))?.flatten();
        let descriptors: Vec<_> = descriptors.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
        let maps: BTreeMap<_, _> =
            descriptors.iter().filter_map(|info| field(info, "map_id:").zip(field(info, "memlock:"))).collect();
        // The ring buffer is mapped twice, and counted among the maps.
        let own = field(&status, "VmRSS:").context("it has ended")?;
        let mapped_rings = fs::read_to_string(format!("/proc/{process}/smaps"))?
            .split("bpf-map")
            .skip(1)
            .filter_map(|rest| field(rest, "Rss:"))
            .sum::<u64>();
        let total = |kibibytes: u64| (((kibibytes - mapped_rings) << 10) + maps.values().sum::<u64>()) >> 20;
        Ok(Self {
            mebibytes: total(own),
            peak_mebibytes: total(field(&status, "VmHWM:").unwrap_or(own)),
            descriptors: descriptors.len(),
            processor_time: clock_getcpuclockid(Pid::from_raw(process.try_into()?))?.now()?.into(),
        })
    }
}
