//! `check` against the founding faults of the AWS VPC CNI, with real kubelets, containerd and runc.

use std::net::IpAddr;

use anyhow::{Context, Result};
use serde_json::json;

use super::{
    cluster::{await_pod, logs, run_check},
    connectivity::{must_be_clean, must_name},
};
use crate::{
    kubernetes::{
        self, create,
        kubelet::{self, BUSYBOX},
        object,
    },
    lab::Lab,
    namespace::Namespace,
    scenario,
    topology::{self, Topology},
};

/// What breaks n1, and the cause that names it.
const FAULTS: [(&str, &str); 3] = [
    ("ip route flush table 2", "empty-route-table"),
    ("ip rule del pref 1536", "missing-source-rule"),
    ("ip link set eni3f1c9a2b7d0 address 06:1b:77:c4:9e:02", "stale-gateway-mac"),
];

pub fn check_names_the_founding_faults() -> Result<()> {
    // These pods serve no DNS.
    let without_dns = |text: &str| text.lines().filter(|line| !line.contains(":dns")).collect::<Vec<_>>().join("\n");
    let mut topology: Topology = topology::load("topologies", "eni", without_dns)?;
    let mut pods = std::mem::take(&mut topology.pods);
    pods.values_mut().for_each(|pod| pod.addresses.retain(IpAddr::is_ipv4));
    let _lab = Lab::from_topology(&topology)?;
    Namespace("n1").shell("ip address add 192.168.50.1/32 dev lo")?;
    Namespace("vpc").shell("ip route add 192.168.50.1 via 10.0.1.10 dev n1-eth0")?;
    let _control_plane = kubernetes::start_control_plane().with_context(logs)?;
    kubernetes::route_api_service()?;
    let network = kubelet::scripted_network(pods.values())?;
    let _kubelets = [kubelet::start("n1", "10.0.1.10", &network)?, kubelet::start("n2", "10.0.2.10", &network)?];

    create("default", [object("v1", "Namespace", "shop", json!({}))])?;
    let names = || pods.values().map(|pod| (pod.name.trim_start_matches("shop/"), &pod.node));
    let containers = json!([{"name": "main", "image": BUSYBOX, "command": ["sleep", "inf"]}]);
    let pod = |(name, node)| object("v1", "Pod", name, json!({"spec": {"nodeName": node, "containers": containers}}));
    create("shop", names().map(pod))?;
    names().try_for_each(|(name, _)| await_pod("shop", name, "Running"))?;

    // Each run would also name the fault before it, unless its command had mended that.
    for (fault, cause) in FAULTS {
        Namespace("n1").shell(fault)?;
        let answer = run_check("")?;
        must_name(&answer, json!({"cause": cause, "node": "n1", "patterns": [{"traced": true}]}))?;
        scenario::mend(&answer["findings"][0])?;
        println!("{cause}: ok");
    }
    must_be_clean(&run_check("")?)
}
