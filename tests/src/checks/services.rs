//! Services under the real kube-proxy's rules. On this machine kube-proxy runs, and the VMs load rules that it saved.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::expect;
use crate::{
    kubernetes::{self, Mode},
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    scenario::has_kprobes,
    traffic::{self, Traffic},
};

pub fn with_kube_proxy(mode: Mode) -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _cluster = mode.start_cluster()?;
    kubernetes::wire_real_pod()?;
    check(mode, "default/real")
}

pub fn with_saved_rules(mode: Mode) -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    mode.load_saved_rules()?;
    check(mode, "shop/cart")?;
    if mode == Mode::Ipvs { expired_ipvs_entry() } else { Ok(()) }
}

fn check(mode: Mode, client: &str) -> Result<()> {
    let (backend, chain) = match mode {
        Mode::IptablesNft => ("iptables-nft table", "KUBE-SEP-"),
        Mode::IptablesLegacy => ("iptables-legacy table", "KUBE-SEP-"),
        Mode::Nftables => ("nftables table kube-proxy", "default/orders/tcp/http__10.244.2.7/8080"),
        Mode::Ipvs => ("IPVS virtual service TCP 10.96.0.2", "IPVS"),
    };
    // IPVS holds no Service names, so there podpath shows addresses.
    let called = |name: &'static str, address: &'static str| if mode == Mode::Ipvs { address } else { name };
    let why = |target: &str, expected: Value| expect(&podpath::why("n1", &format!("{client} {target}"))?, expected);

    let is_seen = has_kprobes() && matches!(mode, Mode::IptablesNft | Mode::Nftables);
    let by = json!({"name": [chain], "text": [backend], "basis": if is_seen { "observed" } else { "inferred" }});
    let hops = json!([{"step": "dnat", "by": by}, {"step": "route", "device": "flannel.1"}, {"step": "wrap"}]);
    why(
        called("default/orders", "10.96.0.20:80"),
        json!({"verdict": "delivered", "source": client, "backend": "10.244.2.7:8080", "hops": hops}),
    )?;
    // A node port, an external address and a load balancer's.
    for (target, name) in [
        ("192.168.50.1:30080", "default/web:30080"),
        ("192.0.2.9:80", "default/web:80"),
        ("192.0.2.10:80", "default/web:80"),
    ] {
        why(target, json!({"verdict": "delivered", "destination": called(name, target), "backend": ["shop/web"]}))?;
    }
    let refused = |cause| json!({"cause": cause, "summary": [backend]});
    why(called("default/empty:http", "10.96.0.22:80"), refused("service-without-endpoints"))?;
    why(
        called("default/local", "10.96.0.23:80"),
        refused(called("service-without-local-endpoints", "service-without-endpoints")),
    )?;
    // Only these modes reject it. In iptables mode it leaves for a gateway that this lab does not have.
    if matches!(mode, Mode::Nftables | Mode::Ipvs) {
        why("10.96.0.20:81", json!({"cause": "service-has-no-such-port", "summary": ["It has TCP 80."]}))?;
    }
    expect(&podpath::why("n1", "shop/web 10.96.0.21:80")?, json!({"cause": "hairpin-off"}))?;
    // Whichever backend the rules pick, the dead one is found.
    let tried = json!([{"address": "10.244.1.99:8080"}, {"address": "10.244.2.7:8080"}]);
    why(
        "10.96.0.24:80",
        json!({"cause": "neighbour-does-not-answer", "backend": "10.244.1.99:8080", "backends": tried}),
    )?;

    let mut tracer = Tracer::record("n1", called("--service default/flaky", "--host 10.96.0.24"))?;
    let traffic: Traffic = "cart tcp 10.96.0.24:80".parse()?;
    let scores = json!([{"address": "10.244.1.99:8080", "answered": 0}, {"address": "10.244.2.7:8080", "failed": 0}]);
    let dead = json!({
        "cause": "neighbour-does-not-answer",
        "backend": "10.244.1.99:8080",
        "backends": scores,
        "evidence": [{"text": ["1 of 2 backends"]}],
    });
    eventually("the live backend to be picked", || Ok(traffic.works_now()))?;
    tracer.repeat_until(&dead, || Ok(_ = traffic.works_now()))?;
    tracer.finish().map(drop)
}

fn expired_ipvs_entry() -> Result<()> {
    let node = Namespace("n1");
    node.shell("ipvsadm --set 1 0 0")?;
    let stream = "cart tcp 10.96.0.20:80".parse::<Traffic>()?.connect()?;
    let port = format!(" {:04X} ", stream.local_addr()?.port());
    eventually("the entry to expire", || Ok(!node.shell("cat /proc/net/ip_vs_conn")?.contains(&port)))?;
    let mut tracer = Tracer::record("n1", "")?;
    ensure!(traffic::echo(&stream).is_err(), "the connection should have been reset");
    tracer.await_finding(&json!({"cause": "ipvs-entry-expired", "summary": ["TCP 10.96.0.20:80"]}))?;
    tracer.finish().map(drop)
}
