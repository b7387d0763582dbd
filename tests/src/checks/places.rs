//! podpath finds pods from wherever it is run, with whatever files the runtime has left.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    process::Command,
};

use anyhow::Result;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use serde_json::json;

use super::expect;
use crate::{
    datapath,
    lab::{self, Lab},
    namespace::Namespace,
    podpath,
    process::Process,
    scenario::Scenario,
    settings,
    traffic::Traffic,
};

fn bind(from: &Path, to: &Path) -> Result<()> {
    Ok(mount(Some(from), to, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

/// Runs podpath in a root like that of `kubectl debug node`: its libraries, `/proc`, a bare `/sys`, and `/host`.
pub fn debug_pod() -> Result<()> {
    let _lab = Scenario::load("eni-missing-rule")?.stage()?;
    let _pause = Process::pause("cart")?;
    let (node, image) = (lab::root_of("n1"), Path::new("/run/image"));
    // web was there before the debug pod. cart came later, so its mount has not propagated and only a file is left.
    let mounts = node.join("run/netns");
    fs::create_dir_all(&mounts)?;
    symlink("/run", node.join("var/run"))?;
    ["web", "cart"].into_iter().try_for_each(|pod| File::create(mounts.join(pod)).map(drop))?;
    bind(&Namespace("web").path(), &mounts.join("web"))?;

    for folder in ["host", "proc", "sys", "dev", "usr", "lib", "lib64"] {
        let (outside, inside) =
            (if folder == "host" { node.clone() } else { Path::new("/").join(folder) }, image.join(folder));
        fs::create_dir_all(&inside)?;
        // Only /host is mounted recursively, so /sys has no tracefs or bpffs.
        let flags = if folder == "host" { MsFlags::MS_BIND | MsFlags::MS_REC } else { MsFlags::MS_BIND };
        if outside.exists() {
            mount(Some(&outside), &inside, None::<&str>, flags, None::<&str>)?;
        }
    }
    File::create(image.join("podpath"))?;
    bind(&settings().podpath, &image.join("podpath"))?;

    let why = |pod: &str| {
        let outcome = Namespace("n1").enter(|| {
            unshare(CloneFlags::CLONE_FS)?;
            nix::unistd::chroot(image)?;
            let mut command = Command::new("/podpath");
            command.args(["why", pod, "shop/orders:80", "--format=json"]).current_dir("/").env("NODE_NAME", "node-a");
            podpath::Outcome::of(command.output()?)
        });
        outcome?.finding()
    };
    let observed_route = json!([{"place": "node", "name": "node-a", "step": "route", "basis": "observed"}]);
    expect(&why("shop/cart")?, json!({"cause": "missing-source-rule", "hops": observed_route}))?;
    expect(&why("shop/web")?, json!({"verdict": "delivered", "source": "shop/web"}))
}

pub fn pods_without_records() -> Result<()> {
    let _lab = Scenario::load("eni-empty-table")?.stage()?;
    fs::remove_dir_all(lab::root_of("n1").join("var"))?;
    let pause = Process::pause("web")?;
    expect(
        &podpath::why("n1", "10.0.1.21 shop/orders:80 --timeout 1")?,
        json!({"cause": "empty-route-table", "summary": ["belongs to eth1"]}),
    )?;
    let hops = json!([{"place": "pod", "name": "10.0.1.11"}, {"step": "out", "place": "node"}, {"step": "in", "place": "pod"}]);
    expect(
        &podpath::why("n1", &format!("pid:{} shop/orders:80", pause.id()))?,
        json!({"verdict": "delivered", "hops": hops}),
    )
}

/// With no CNI result, live flows are still named.
pub fn names_from_cgroups() -> Result<()> {
    let _lab = Scenario::load("eni-missing-rule")?.stage()?;
    fs::remove_dir_all(lab::root_of("n1").join("var/lib"))?;
    let cgroup = Path::new("/sys/fs/cgroup/kubepods/burstable/pod0a1b2c3d-cart/1");
    fs::create_dir_all(cgroup)?;
    let pause = Process::pause("cart")?;
    fs::write(cgroup.join("cgroup.procs"), pause.id().to_string())?;
    let mut tracer = podpath::Tracer::start("n1", "--pod shop/cart")?;
    "cart tcp 172.20.0.10:80".parse::<Traffic>()?.must_fail()?;
    tracer.await_finding(&json!({"source": "shop/cart", "verdict": "lost"})).map(drop)
}

/// The pod's socket is given a backend before any packet exists.
pub fn socket_load_balancer() -> Result<()> {
    let _lab = Lab::build("redirect")?;
    let _balancer = datapath::balance_sockets("/sys/fs/cgroup".as_ref())?;
    let finding = podpath::why("n1", "shop/cart 10.96.0.20:80")?;
    expect(
        &finding,
        json!({"verdict": "delivered", "destination": "10.96.0.20:80", "backend": "10.244.2.7:8080", "hops": [{"step": "dnat", "place": "pod"}]}),
    )
}
