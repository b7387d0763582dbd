//! A real kubelet and containerd for a node of the lab. They change the whole machine, so only a VM runs them.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::json;

use super::{KUBECONFIG, WORK, installed};
use crate::{lab, process::Process, settings};

pub const BUSYBOX: &str = concat!("lab.test/busybox:", env!("CARGO_PKG_VERSION"));
pub const PODPATH: &str = concat!("lab.test/podpath:", env!("CARGO_PKG_VERSION"));

/// Node `number` has room for one pod outside the host's network, which gets `address`.
pub fn start(number: u8, address: &str) -> Result<Process> {
    let (node, images) = (format!("n{number}"), settings().images.as_ref().context("no --images was given")?.display());
    let (var, plugins, kubelet) = (lab::root_of(&node).join("var"), installed("lib/cni")?, installed("bin/kubelet")?);
    fs::create_dir_all(var.join("cni"))?;
    let ipam = json!({"type": "static", "addresses": [{"address": format!("{address}/24")}], "routes": [{"dst": "0.0.0.0/0", "gw": format!("10.244.{number}.1")}]});
    let network = json!({"cniVersion": "1.0.0", "name": "cbr0", "plugins": [{"type": "bridge", "bridge": "cni0", "mtu": 1430, "ipam": ipam}]});
    fs::write(var.join("cni/cbr0.conflist"), network.to_string())?;
    let runtime = format!(
        r#"version = 2
        state = "/var/state"
        grpc.address = "/var/containerd.sock"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{BUSYBOX}"
        disable_apparmor = true
        containerd = {{ snapshotter = "native" }}
        cni = {{ bin_dir = "{}", conf_dir = "/var/cni" }}"#,
        plugins.display()
    );
    fs::write(var.join("containerd.toml"), runtime)?;
    // A kubelet removes unknown pods from its cgroup root, so each node needs a root of its own.
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +cpuset +hugetlb +memory +pids")?;
    fs::create_dir(Path::new("/sys/fs/cgroup").join(&node))?;
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///var/containerd.sock",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupRoot": format!("/{node}"),
        "enforceNodeAllocatable": [],
        "localStorageCapacityIsolation": false,
        "makeIPTablesUtilChains": false,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "resolvConf": "",
    });
    fs::write(var.join("kubelet.json"), config.to_string())?;
    let script = format!(
        "hostname {node}; mount --bind {} /var; ln -s /run /var/run; mount --make-rshared /
        touch /etc/resolv.conf /etc/hosts; echo root:x:0:0::/root:/bin/sh > /etc/passwd; echo root:x:0: > /etc/group
        containerd --config /var/containerd.toml &
        for image in busybox podpath; do
            until ctr -a /var/containerd.sock -n k8s.io image import --snapshotter native --base-name lab.test/$image {images}/$image.tar; do sleep 1; done
        done
        exec {} --config /var/kubelet.json --kubeconfig {KUBECONFIG} --node-ip 192.168.50.{number}",
        var.display(),
        kubelet.display(),
    );
    let log = File::create(Path::new(WORK).join(&node).with_extension("log"))?;
    Process::start(
        &node,
        Command::new("unshare").args(["--mount", "--uts", "sh", "-ec", &script]).stdout(log.try_clone()?).stderr(log),
    )
}
