//! The node changes while podpath runs.

use std::{
    fs,
    io::{self, Write},
    process::Command,
};

use anyhow::Result;
use serde_json::json;

use super::expect;
use crate::{
    lab::Lab,
    namespace::Namespace,
    podpath::{Tracer, eventually},
    process::Process,
    scenario::has_kprobes,
    traffic::Traffic,
};

pub fn pods_and_devices_come_and_go() -> Result<()> {
    let mut lab = Lab::build("eni")?;
    let mut tracer = Tracer::start("n1", "--all")?;
    let has_tcx = fs::read("/sys/kernel/btf/vmlinux")?.windows(15).any(|name| name == b"BPF_TCX_INGRESS");
    let by_tc = if has_tcx { "tc" } else { "tracepoint" };

    // A tunnel on a port that podpath has not heard of, and a pod that uses it.
    for (node, own, other, pods) in [("n1", 1, 2, "10.0.2.20"), ("n2", 2, 1, "10.0.1.12")] {
        // With IPv6 on, the tunnel would send a multicast report before the other node listens, and be refused.
        Namespace(node).set_sysctl("ipv6/conf/default/disable_ipv6", 1)?;
        Namespace(node).shell(&format!(
            "ip link add late0 up type vxlan id 7 local 10.0.{own}.10 remote 10.0.{other}.10 dstport 9999
             ip address add 10.0.9.{own}/24 dev late0
             ip route add {pods} via 10.0.9.{other}"
        ))?;
    }
    let pod = |name| {
        toml::from_str(&format!(
            "name = '{name}'\nnode = 'n1'\nveth = 'eni-late'\naddresses = ['10.0.1.12']\nwiring.eni = 0"
        ))
    };
    let traffic: Traffic = "late tcp 172.20.0.10:80".parse()?;
    // The second pod gets the first one's address and device name.
    for name in ["shop/first", "shop/second"] {
        lab.add_pod("late", &pod(name)?)?;
        let hops = json!([
            {"step": "in", "device": "eni-late"},
            {"step": "out", "device": "late0", "seen_by": by_tc},
            {"step": "wrap", "tunnel": {"dst": "10.0.2.10:9999", "vni": 7}},
            {"step": "out", "device": "eth0", "seen_by": by_tc},
            {"step": "in", "name": name},
        ]);
        tracer.repeat_until(&json!({"verdict": "delivered", "source": name, "hops": hops}), || traffic.must_work())?;
        // The veth goes only once nothing holds the namespace, podpath included.
        lab.remove_pod("late")?;
        eventually("the pod's veth to go", || Ok(!Namespace("n1").shell("ip link")?.contains("eni-late")))?;
        Namespace("n1").shell("ip rule del to 10.0.1.12")?;
    }

    Namespace("n1").shell("ip link delete late0")?;
    let traffic: Traffic = "web tcp 172.20.0.10:80".parse()?;
    tracer.repeat_until(&json!({"source": "shop/web", "hops": [{"step": "route", "route": "default"}]}), || {
        traffic.must_work()
    })?;
    tracer.finish()?.iter().try_for_each(|finding| expect(finding, json!({"verdict": "delivered"})))
}

pub fn state_stays_current() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let mut tracer = Tracer::record("n1", "")?;
    let traffic: Traffic = "cart tcp 172.20.0.77:80".parse()?;
    Namespace("n1").shell(
        "iptables-nft -t nat -I KUBE-SERVICES -d 172.20.0.77 -p tcp -m comment --comment 'shop/new cluster IP' \
         -m tcp --dport 80 -j DNAT --to-destination 10.0.2.20:8080",
    )?;
    traffic.must_work()?;

    // `ip` keeps running while its input is open, so podpath can name it as the process that made the change.
    let (input, mut commands) = io::pipe()?;
    let daemon = Process::start("n1", Command::new("ip").args(["-batch", "-"]).stdin(input))?;
    writeln!(commands, "rule del pref 1536")?;
    eventually("the rule to go", || Ok(!Namespace("n1").shell("ip rule")?.contains("1536")))?;
    let change = ["rule 1536 (from 10.0.1.21 lookup 2) was deleted".to_owned(), format!("by ip (pid {})", daemon.id())];
    tracer.repeat_until(
        &json!({
            "cause": "missing-source-rule", "destination": "shop/new:80", "changes": [change],
            "fix": ["deleted by ip (pid"], "never": ["networkd"],
        }),
        || traffic.must_fail(),
    )?;

    // A change inside a pod.
    Namespace("cart").shell("ip neighbour replace 169.254.1.1 lladdr 02:00:00:00:00:99 dev eth0 nud permanent")?;
    tracer.repeat_until(&json!({"cause": "stale-gateway-mac", "summary": ["02:00:00:00:00:99"]}), || {
        traffic.must_fail()
    })?;
    tracer.finish().map(drop)
}

pub fn a_failure_attaches_deep_probes() -> Result<()> {
    let _lab = Lab::build("eni")?;
    let mut tracer = Tracer::start("n1", "")?;
    Namespace("n1").shell("iptables-nft -I FORWARD -p tcp -j DROP")?;
    let mut ports = 1000..;
    let mut knock =
        || format!("cart tcp 10.0.2.20:{}", ports.next().unwrap_or_default()).parse::<Traffic>()?.must_fail();
    knock()?;
    tracer
        .await_finding(&json!({"destination": "10.0.2.20:1000", "hops": [{"step": "route", "basis": "inferred"}]}))?;
    let mut hops = vec![json!({"step": "route", "basis": "observed", "rule": 1536})];
    hops.extend(has_kprobes().then(|| json!({"step": "netfilter", "hook": "FORWARD", "verdict": "drop"})));
    tracer.repeat_until(&json!({"hops": hops}), knock)
}
