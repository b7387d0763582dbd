//! A real kubelet and containerd for a node of the lab. They change the whole machine, so only a VM runs them.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{KUBECONFIG, WORK, installed};
use crate::{lab, pods::Pod, process::Process, settings};

pub const BUSYBOX: &str = concat!("lab.test/busybox:", env!("CARGO_PKG_VERSION"));
pub const PODPATH: &str = concat!("lab.test/podpath:", env!("CARGO_PKG_VERSION"));

/// The real bridge plugin on node `number` of the VXLAN lab. The first pod gets the address `first`.
pub fn bridge_network(number: u8, first: &str) -> Value {
    let range = json!({"subnet": format!("10.244.{number}.0/24"), "rangeStart": first});
    let ipam = json!({"type": "host-local", "ranges": [[range]], "routes": [{"dst": "0.0.0.0/0", "gw": format!("10.244.{number}.1")}]});
    json!({"cniVersion": "1.0.0", "name": "cbr0", "plugins": [{"type": "bridge", "bridge": "cni0", "mtu": 1430, "ipam": ipam}]})
}

/// Installs a CNI plugin that wires each of these pods as the lab would, when the runtime asks for it.
pub fn scripted_network<'a>(pods: impl Iterator<Item = &'a Pod>) -> Result<Value> {
    let mut script =
        "#!/bin/sh -e\n[ $CNI_COMMAND = ADD ] || exit 0\nnetns=${CNI_NETNS##*/}\ncase \"$CNI_ARGS;\" in\n".to_owned();
    let mut name = "";
    for pod in pods {
        let (network, mut result) = pod.cni_result("$CNI_NETNS").context("the pod has no network")?;
        name = network;
        // The runtime takes only the addresses that are said to be on eth0.
        result["ips"].as_array_mut().into_iter().flatten().for_each(|ip| ip["interface"] = 1.into());
        let rules: String = pod.addresses.iter().filter_map(|&address| pod.rule_commands(address)).collect();
        script += &format!(
            "*'K8S_POD_NAME={};'*)\nip -batch - <<END\n{}{rules}END\nip -n $netns -batch - <<END\n{}END\ncat <<END\n{result}\nEND\n;;\n",
            pod.name.rsplit('/').next().unwrap_or_default(),
            pod.node_commands("$netns"),
            pod.own_commands(),
        );
    }
    let path = installed("lib/cni/scripted")?;
    fs::write(&path, script + "esac\n")?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    Ok(json!({"cniVersion": "1.0.0", "name": name, "plugins": [{"type": "scripted"}]}))
}

/// `address` is the node's own, and `network` the CNI's configuration.
pub fn start(node: &str, address: &str, network: &Value) -> Result<Process> {
    let images = settings().images.as_ref().context("no --images was given")?.display();
    let (var, plugins, kubelet) = (lab::root_of(node).join("var"), installed("lib/cni")?, installed("bin/kubelet")?);
    fs::create_dir_all(var.join("cni"))?;
    fs::write(var.join("cni/pods.conflist"), network.to_string())?;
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
    fs::create_dir(Path::new("/sys/fs/cgroup").join(node))?;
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
        exec {} --config /var/kubelet.json --kubeconfig {KUBECONFIG} --node-ip {address}",
        var.display(),
        kubelet.display(),
    );
    let log = File::create(Path::new(WORK).join(node).with_extension("log"))?;
    Process::start(
        node,
        Command::new("unshare").args(["--mount", "--uts", "sh", "-ec", &script]).stdout(log.try_clone()?).stderr(log),
    )
}
