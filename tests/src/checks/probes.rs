//! `why` cannot make its connection, or loses the pod that it makes it from.

use std::{fs, thread};

use anyhow::Result;
use serde_json::json;

use super::expect;
use crate::{
    lab::{self, Lab},
    namespace::Namespace,
    podpath::{self, eventually},
    traffic::Traffic,
};

pub fn source_ports_used_up() -> Result<()> {
    const PORTS: usize = 4;
    let _lab = Lab::build("eni")?;
    Namespace("cart").shell(&format!("echo 40000 {} > /proc/sys/net/ipv4/ip_local_port_range", 40_000 + PORTS - 1))?;
    let traffic: Traffic = "cart tcp 172.20.0.10:80".parse()?;
    let _held = (0..PORTS).map(|_| traffic.connect()).collect::<Result<Vec<_>>>()?;
    traffic.must_fail()?;
    let expected = json!({"verdict": "no-path", "cause": "source-ports-used-up", "fix": ["ip_local_port_range"]});
    expect(&podpath::why("n1", "shop/cart shop/orders")?, expected)?;

    // Connections to another target can share those ports.
    "cart tcp 172.20.0.11:80".parse::<Traffic>()?.must_work()?;
    expect(&podpath::why("n1", "shop/cart shop/web")?, json!({"verdict": "delivered"}))
}

pub fn pod_deleted_during_why() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    Namespace("vpc").shell("nft add rule inet vpc forward tcp dport 8080 counter drop")?;
    // In the order of a container runtime: the CNI removes the veth and its result, and then the namespace goes.
    let delete_pod = || {
        eventually("the first SYN", || Ok(!Namespace("vpc").shell("nft list ruleset")?.contains("packets 0 ")))?;
        Namespace("n1").shell("ip link delete eni3f1c9a2b7d0")?;
        fs::remove_file(lab::root_of("n1").join("var/lib/cni/results/aws-cni-cart-eth0"))?;
        lab.remove_pod("cart")
    };
    let finding = thread::scope(|scope| {
        let deletion = scope.spawn(delete_pod);
        let finding = podpath::why("n1", "shop/cart shop/orders --timeout 30");
        deletion.join().expect("it does not panic").and(finding)
    })?;
    expect(&finding, json!({"verdict": "unknown", "cause": "pod-gone", "summary": ["shop/cart is gone"]}))
}
