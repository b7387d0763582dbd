//! `check`, on a node and in the plugin, and `diff` of what it records.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    expect, must_contain,
    plugin_runs::{lab_objects, run, start_on_laptop},
};
use crate::{
    kubernetes::{node, object},
    lab::Lab,
    mock_api::MockApi,
    namespace::Namespace,
    pattern, podpath, recordings,
    recordings::list,
    scenario::{self, Scenario},
    traffic::Traffic,
};

const DROP_LARGE: &str = "nft add table bridge narrow
    nft add chain bridge narrow on '{ type filter hook forward priority 0; }'
    nft add rule bridge narrow on ip saddr 192.168.50.2 meta length gt 1300 drop";

/// Only n1 has kube-proxy's rules, so the pod on n2 asks the DNS server that it runs itself.
fn start(objects: Vec<Value>) -> Result<MockApi> {
    Namespace("orders").shell(
        "own=$(ip -4 -brief address show eth0 | grep -o '[0-9.]*/' | tr -d /)
        iptables-nft -t nat -A OUTPUT -p udp --dport 53 -j DNAT --to-destination $own:5353",
    )?;
    start_on_laptop(objects)
}

fn in_plugin(api: &MockApi, options: &str) -> Result<Value> {
    run(api, &format!("check --format json {options}"))?.finding()
}

fn on_node(options: &str) -> Result<Value> {
    podpath::run("n1", &mut podpath::command("n1", &format!("check --format json {options}")))?.finding()
}

/// Without the tests that passed.
fn show(answer: &Value) -> String {
    let mut answer = answer.clone();
    answer["checks"].as_array_mut().into_iter().for_each(|checks| checks.retain(|check| check["result"] != "passed"));
    for finding in answer["findings"].as_array_mut().into_iter().flatten() {
        *finding = json!([finding["cause"], finding["node"], finding["summary"], finding["patterns"]]);
    }
    pattern::show(&answer)
}

pub(super) fn must_be_clean(answer: &Value) -> Result<()> {
    let has_passed = |check: &Value| check["result"] == "passed";
    ensure!(list(answer, "findings").is_empty() && list(answer, "checks").iter().all(has_passed), "{}", show(answer));
    Ok(())
}

pub(super) fn must_name(answer: &Value, expected: Value) -> Result<()> {
    ensure!(list(answer, "findings").len() == 1 && list(answer, "unexplained").is_empty(), "{}", show(answer));
    expect(&answer["findings"][0], expected)
}

/// Each is named with no hint given, and its command leaves nothing to find.
pub fn names_the_founding_fault(scenario: &str, cause: &str) -> Result<()> {
    let _lab = Scenario::load(scenario)?.stage()?;
    let api = start(vec![node(1), node(2)])?;
    let path = recordings::new_path();
    let answer = in_plugin(&api, &format!("-o {}", path.display()))?;
    must_name(&answer, json!({"cause": cause, "patterns": [{"traced": true}]}))?;
    expect(&recordings::report(&[&path])?["findings"][0], json!({"cause": cause}))?;
    if list(&answer["findings"][0], "commands").is_empty() {
        return Ok(());
    }
    must_name(&on_node("")?, json!({"cause": cause}))?;
    scenario::mend(&answer["findings"][0])?;
    must_be_clean(&in_plugin(&api, "")?)
}

pub fn passes_and_touches_no_application() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let api = start(vec![node(1), node(2)])?;
    let sockets = || Namespace("cart").shell("cat /proc/net/tcp /proc/net/tcp6 | grep -c ' 0A '");
    let listening = sockets()?;
    for pod in ["cart", "web", "orders"] {
        Namespace(pod).shell("iptables-nft -A INPUT -p tcp --dport 8080")?;
    }
    let answer = in_plugin(&api, "192.0.2.80:8080")?;
    must_be_clean(&answer)?;
    let kinds = ["gateway", "same-node", "other-pod", "other-node", "dns", "outside"];
    for (kind, eni) in kinds.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
        expect(&answer, json!({"checks": [{"kind": kind, "node": "n1", "eni": eni, "family": "ipv4"}]}))?;
    }
    expect(&answer, json!({"checks": [{"kind": "other-pod", "family": "ipv6", "detail": ["full size"]}]}))?;
    must_be_clean(&on_node("")?)?;
    for pod in ["cart", "web", "orders"] {
        must_contain(&Namespace(pod).shell("iptables-nft-save -c")?, &["[0:0] -A INPUT -p tcp"])?;
    }
    ensure!(sockets()? == listening, "a listener was left");

    let junit = run(&api, "check -o junit")?;
    ensure!(junit.status == Some(0), "{junit:#?}");
    must_contain(&junit.stdout, &["failures=\"0\" errors=\"0\"", "name=\"ENI 1 to pods on other nodes\""])?;
    run(&api, "check shop/orders")?.must_complain(&["example.com:443"])?;
    podpath::run("n1", &mut podpath::command("n1", "check --test-pods"))?.must_complain(&["kubectl podpath check"])
}

/// Faults that no node's state shows.
pub fn finds_size_direction_and_loss() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let api = start([lab_objects(), vec![object("v1", "Node", "n3", json!({}))]].concat())?;
    api.state().stalled_nodes.insert("n3".to_owned());
    Namespace("fabric").shell(DROP_LARGE)?;
    "cart tcp-bulk 10.96.0.20:80".parse::<Traffic>()?.must_fail()?;
    let answer = in_plugin(&api, "--start-timeout 2")?;
    expect(&answer, json!({"findings": [{"cause": "mtu-black-hole", "patterns": [{"symptom": "size"}]}]}))?;
    expect(&answer, json!({"nodes": [{"name": "n3", "error": ["never answered"]}]}))?;

    Namespace("fabric").shell("nft flush chain bridge narrow on")?;
    Namespace("n2").shell("iptables-nft -A FORWARD -i flannel.1 -p tcp --syn -m comment --comment audit -j DROP")?;
    let answer = in_plugin(&api, "--node n1,n2")?;
    let patterns = json!([{"text": ["IPv4 traffic to pods on other nodes"]}]);
    must_name(&answer, json!({"cause": "firewall-rule", "node": "n2", "patterns": patterns, "commands": []}))?;
    let markdown = run(&api, "check --node n1,n2 -o markdown")?;
    must_contain(&markdown.stdout, &["| FROM |", "## 1. n2: ", "```mermaid"])?;

    Namespace("n2").shell("iptables-nft -F FORWARD")?;
    Namespace("fabric").shell("nft add rule bridge narrow on ip saddr 192.168.50.1 numgen inc mod 3 0 drop")?;
    let outcome = run(&api, "check --node n1,n2 --format json")?;
    let answer: Value = serde_json::from_str(&outcome.stdout)?;
    ensure!(outcome.status != Some(0), "{}", show(&answer));
    expect(&answer, json!({"checks": [{"result": "failed", "detail": "some tries failed"}]}))
}

/// A policy's denial, a node's closed ports and a pod that goes away are no faults.
pub fn takes_what_is_meant() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let spec = json!({"podSelector": {"matchLabels": {"app": "orders"}}, "policyTypes": ["Ingress"], "ingress": [
        {"ports": [{"protocol": "UDP", "port": 5353}]},
    ]});
    let policy = object(
        "networking.k8s.io/v1",
        "NetworkPolicy",
        "closed",
        json!({"metadata": {"namespace": "shop"}, "spec": spec}),
    );
    let mut objects = [lab_objects(), vec![policy]].concat();
    objects[3]["status"]["podIPs"] = json!([{"ip": "10.244.2.7"}, {"ip": "fd00:244:2::7"}]);
    let api = start(objects)?;
    Namespace("n2").shell(
        "nft add table inet guard
        nft add chain inet guard on '{ type filter hook forward priority 0; }'
        nft add rule inet guard on oifname cni0 meta l4proto tcp ct state new drop
        nft add chain inet guard in '{ type filter hook input priority 0; }'
        nft add rule inet guard in meta l4proto tcp ct state new drop",
    )?;
    let answer = run(&api, "check --format json")?;
    let answer: Value = serde_json::from_str(&answer.stdout)?;
    ensure!(list(&answer, "checks").iter().all(|check| check["result"] != "failed"), "{}", show(&answer));
    expect(&answer, json!({"checks": [{"result": "denied", "destination": "shop/orders-7d9f"}]}))?;
    expect(&answer, json!({"checks": [{"result": "passed", "kind": "other-node", "destination": "n2"}]}))
}

pub fn diff() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let record = |arguments: &str| {
        let path = recordings::new_path();
        podpath::run("n1", podpath::command("n1", arguments).arg("-o").arg(&path)).map(|_| path)
    };
    let compare = |files: [&std::path::Path; 2], status| {
        let outcome = recordings::offline("diff --format json", &files)?;
        ensure!(outcome.status == Some(status), "{outcome:#?}");
        anyhow::Ok(serde_json::from_str::<Value>(&outcome.stdout)?)
    };
    let (good, checked) = (record("why shop/cart shop/orders:80")?, record("check")?);
    let same = compare([&good, &record("why shop/cart shop/orders:80")?], 0)?;
    ensure!(list(&same, "differences").is_empty(), "{same:#}");

    // The last three are off the connection's way.
    Namespace("n1").shell(
        "ip route flush table 2; echo 1 > /proc/sys/net/ipv4/conf/eth0/arp_ignore
        iptables-nft -A FORWARD -d 10.0.2.0/24 -j ACCEPT
        ip route add 203.0.113.0/24 dev eth0; iptables-nft -A FORWARD -d 203.0.113.9 -j DROP
        echo 1 > /proc/sys/net/ipv4/conf/lo/arp_ignore",
    )?;
    let bad = record("why shop/cart shop/orders:80")?;
    let answer = compare([&good, &bad], 1)?;
    let differences = json!([
        {"part": "sysctl", "name": "net/ipv4/conf/eth0/arp_ignore", "good": "0", "bad": "1"},
        {"part": "route", "good": "table 2: default via 10.0.1.1 dev eth1", "bad": null},
        {"part": "firewall", "good": null, "bad": ["10.0.2.0/24", "ACCEPT"]},
    ]);
    let first_hop = json!({"good": ["table 2: default via 10.0.1.1 dev eth1"], "bad": ["table 2: no route"]});
    expect(
        &answer,
        json!({"failing": {"cause": "empty-route-table"}, "first_hop": first_hop, "differences": differences}),
    )?;
    ensure!(list(&answer, "differences").len() == 3, "{answer:#}");
    must_contain(&recordings::offline("diff", &[&good, &bad])?.stdout, &["first hop", "- table 2: default"])?;
    expect(&compare([&checked, &record("check")?], 1)?, json!({"differences": [differences[1]]}))?;
    recordings::offline("diff", &[&good, "/run/nothing".as_ref()])?.must_complain(&["/run/nothing"])
}
