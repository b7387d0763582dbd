//! What `kubectl podpath check` costs the laptop, against simulated nodes.

use std::{
    fs::{self, File},
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::Value;

use crate::{
    checks::plugin_runs::{LAPTOP, start_on_laptop},
    lab,
    mock_api::{plugin, simulated},
    podpath,
    recordings::list,
    usage::Usage,
};

pub fn check() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    println!("\n{:>8}{:>8}{:>10}{:>10}{:>10}", "nodes", "tests", "elapsed", "CPU", "memory");
    [250, 500, 1000].into_iter().try_for_each(|nodes| lab::isolated(|| measure(nodes)))
}

fn measure(nodes: u32) -> Result<()> {
    const ANSWER: &str = "/run/check.json";
    let _api = start_on_laptop(simulated::objects(nodes))?;
    let (started, mut usage) = (Instant::now(), None);
    let mut command = plugin("check --yes --format json");
    let mut child = podpath::spawn_on(LAPTOP, command.stdout(File::create(ANSWER)?).stderr(Stdio::null()))?;
    while child.try_wait()?.is_none() {
        usage = Usage::of(child.id()).ok().or(usage);
        thread::sleep(Duration::from_millis(200));
    }
    let answer: Value = serde_json::from_slice(&fs::read(ANSWER)?)?;
    let failed = list(&answer, "nodes").iter().find(|node| !node["error"].is_null());
    ensure!(child.wait()?.success(), "it has failed: {failed:?}");
    let Usage { peak_mebibytes, processor_time, .. } = usage.context("it ended at once")?;
    let tests = list(&answer, "checks").len();
    println!("{nodes:8}{tests:8}{:>10.1?}{processor_time:>10.1?}{peak_mebibytes:6} MiB", started.elapsed());
    Ok(())
}
