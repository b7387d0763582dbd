//! Second networks, which the real reference plugins add to pods as they do for Multus.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use super::expect;
use crate::{
    kubernetes::{add_to_network, use_nodes_cni_folder},
    lab::{self, Lab},
    namespace::Namespace,
    podpath::{self, Tracer},
    scenario::mend,
    servers::Servers,
    traffic::Traffic,
};

const NAS: &str = "172.30.0.9:8080";
const WEB: &str = "172.30.0.6:8080";

/// n1 gets a NIC to a storage network that it has no address or route for, and two pods get `net1` there.
fn build(plugin: Value) -> Result<(Lab, Servers)> {
    let lab = Lab::build("vxlan")?;
    let nas = Namespace("nas");
    nas.create()?;
    // The switch keeps the NAS out of the node's sight.
    Namespace("fabric").shell(
        "ip link add storage up type bridge
         ip link add n1-eth1 up master storage type veth peer name eth1 netns n1
         ip link add nas up master storage type veth peer name eth0 netns nas
         ip -n n1 link set eth1 up; ip -n nas link set eth0 up; ip -n nas address add 172.30.0.9/24 dev eth0",
    )?;
    use_nodes_cni_folder()?;
    for (pod, address) in [("cart", "172.30.0.5/24"), ("web", "172.30.0.6/24")] {
        let mut plugin = plugin.clone();
        plugin["ipam"] = json!({"type": "static", "addresses": [{"address": address}]});
        add_to_network("storage", plugin, &format!("shop/{pod}"), "net1")?;
    }
    // cnitool makes up a container id, and Multus passes the sandbox's on.
    for file in fs::read_dir(lab::root_of("n1").join("var/lib/cni/results"))? {
        let path = file?.path();
        let mut result: Value = serde_json::from_slice(&fs::read(&path)?)?;
        let netns = result["netns"].as_str().and_then(|path| path.rsplit('/').next()).map(str::to_owned);
        result["containerId"] = netns.into();
        fs::write(path, result.to_string())?;
    }
    Ok((lab, Servers::start(nas)?))
}

fn from_cart(target: &str) -> Result<Traffic> {
    format!("cart tcp {target}").parse()
}

fn why(target: &str) -> Result<Value> {
    podpath::why("n1", &format!("shop/cart {target} --timeout 1"))
}

fn healthy_traffic_raises_nothing() -> Result<()> {
    expect(&podpath::doctor("n1")?, json!({"findings": []}))?;
    let by_net1 = json!({"verdict": "delivered", "hops": [{"step": "out", "device": "net1"}, {"device": "eth1"}]});
    expect(&why(NAS)?, by_net1)?;
    let mut tracer = Tracer::record("n1", "--all --pod shop/cart")?;
    [NAS, WEB, "10.96.0.20:80"].into_iter().try_for_each(|target| from_cart(target)?.must_work())?;
    tracer.await_finding(&json!({"source": "shop/cart", "destination": "shop/web:8080"}))?;
    tracer.finish()?.iter().try_for_each(|finding| expect(finding, json!({"verdict": "delivered"})))
}

/// `why` and `doctor` name the fault, and the commands mend it.
fn fault(place: &str, script: &str, target: &str, expected: Value) -> Result<()> {
    Namespace(place).shell(script)?;
    let traffic = from_cart(target)?;
    traffic.must_fail()?;
    from_cart("10.96.0.20:80")?.must_work()?;
    let finding = why(target)?;
    expect(&finding, expected.clone())?;
    expect(&podpath::doctor("n1")?, json!({"findings": [expected]}))?;
    if finding["commands"].as_array().is_none_or(Vec::is_empty) {
        return Ok(());
    }
    mend(&finding)?;
    // An ARP request from before the fix can still fail the first connection after it.
    traffic.must_work().or_else(|_| traffic.must_work())
}

fn down(place: &str, device: &str) -> Value {
    json!({"cause": "link-down", "culprit": {"place": place, "device": device}})
}

fn faults_of_any_kind() -> Result<()> {
    fault("cart", "ip link set net1 down", NAS, down("shop/cart", "net1"))?;
    fault("web", "ip link set net1 down", WEB, down("shop/web", "net1"))?;
    // The node's own routes have no part in it.
    Namespace("n1").shell("ip route del default")?;
    Namespace("nas").shell("iptables-nft -A INPUT -p tcp -j DROP")?;
    expect(&why(NAS)?, json!({"cause": "no-reply", "summary": ["172.30.0.5", "by eth1"]}))?;
    Namespace("n1").shell("ip route add default via 192.168.50.254")?;
    Namespace("nas").shell("iptables-nft -F").map(drop)
}

pub fn bridge() -> Result<()> {
    let _lab = build(json!({"type": "bridge", "bridge": "br-storage"}))?;
    Namespace("n1").shell("ip link set eth1 master br-storage")?;
    healthy_traffic_raises_nothing()?;
    faults_of_any_kind()?;
    fault("n1", "ip link set eth1 down", NAS, down("n1", "eth1"))?;
    let unplug =
        "ip link set $(ip -o link show master br-storage | grep 'netns cart' | grep -o 'veth[0-9a-f]*') nomaster";
    fault("n1", unplug, NAS, json!({"cause": "off-bridge", "culprit": {"bridge": "br-storage"}}))
}

pub fn macvlan() -> Result<()> {
    let _lab = build(json!({"type": "macvlan", "master": "eth1"}))?;
    healthy_traffic_raises_nothing()?;
    faults_of_any_kind()?;
    fault("n1", "ip link set eth1 down", NAS, down("shop/cart", "net1"))
}
