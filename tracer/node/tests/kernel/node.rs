//! A node with one pod, in namespaces that have no link to the machine's network.

use std::{
    io::Write,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use podpath_model::NetnsId;
use podpath_node::{kernel::Host, live::NodeWatcher};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

const SETUP: &str = "
mount --make-rprivate /
mount -t tmpfs run /run
ip link set lo up
ip netns add pod
ip link add veth0 type veth peer eth0 netns pod
ip address add 10.0.0.1/24 dev veth0
ip link set veth0 up
ip -n pod address add 10.0.0.2/24 dev eth0
ip -n pod link set eth0 up
ip -n pod route add default via 10.0.0.1
";

pub struct Node {
    pub watcher: NodeWatcher,
    pub pod: NetnsId,
}

impl Node {
    /// Runs `test` on a new thread, so that its namespaces and its changes to capabilities end with it.
    pub fn run(test: fn(Self) -> Result<()>) -> Result<()> {
        let isolated = move || {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)?;
            shell(SETUP)?;
            let files = tempfile::tempdir()?;
            let watcher = NodeWatcher::start(Host::open(Some(files.path()))?, "n1".to_owned())?;
            let pod = watcher.state().pod_namespaces().next().context("the pod was not found")?;
            test(Self { watcher, pod })
        };
        thread::spawn(isolated).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

pub fn shell(script: &str) -> Result<()> {
    let mut child = Command::new("sh").arg("-e").stdin(Stdio::piped()).spawn()?;
    child.stdin.take().expect("it is piped").write_all(script.as_bytes())?;
    ensure!(child.wait()?.success(), "this script failed:\n{script:.500}");
    Ok(())
}

/// Runs `work` while the calling thread, and any thread that it starts, lacks a capability.
pub fn without<T>(capability: CapabilitySet, work: impl FnOnce() -> T) -> Result<T> {
    let all = capabilities(None)?;
    let mut fewer = all;
    fewer.effective.remove(capability);
    set_capabilities(None, fewer)?;
    let result = work();
    set_capabilities(None, all)?;
    Ok(result)
}
