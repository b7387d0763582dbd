//! Every way into a node, with real kubelets, containerd, runc and CNI plugins.

use std::{fs, os::unix::fs::symlink, time::Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{expect, must_contain};
use crate::{
    kubernetes::{
        self, KUBECONFIG, WORK, create, kubectl,
        kubelet::{self, BUSYBOX, PODPATH},
        node, object, plugin, plugin_pods, service,
    },
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    recordings, settings,
};

const BLOCK: &str = "FORWARD -p tcp --dport 8080 -m comment --comment audit -j DROP";
const START_TIMEOUT: &str = "--start-timeout 2m";

pub fn real_kubelets() -> Result<()> {
    // The kubelets make the pods, and none of those serves DNS.
    let is_kept = |line: &&str| !line.contains("wiring =") && !line.contains(". udp . 53");
    let _lab = Lab::build_edited("vxlan", |text| text.lines().filter(is_kept).collect::<Vec<_>>().join("\n"))?;
    let _control_plane = kubernetes::start_control_plane().with_context(logs)?;
    kubernetes::route_api_service()?;
    let _kubelets = [
        kubelet::start("n1", "192.168.50.1", &kubelet::bridge_network(1, "10.244.1.5"))?,
        kubelet::start("n2", "192.168.50.2", &kubelet::bridge_network(2, "10.244.2.7"))?,
    ];
    start_pods().with_context(logs)?;
    let parts: [(_, fn() -> _); 7] = [
        ("check", check),
        ("why", why),
        ("live", live),
        ("doctor", doctor),
        ("by hand", by_hand),
        ("screen", screen),
        ("abandoned", abandoned),
    ];
    let (started, mut failures) = (Instant::now(), 0);
    // Starting all this is slow, so one part's failure does not stop the rest.
    for (name, part) in parts {
        let result = part().inspect_err(|_| failures += 1);
        println!(
            "{name}, at {:.0?}: {}",
            started.elapsed(),
            result.map_or_else(|error| format!("{error:#}"), |()| "ok".to_owned())
        );
        ["n1", "n2"].into_iter().try_for_each(|node| Namespace(node).shell("iptables-nft -F FORWARD").map(drop))?;
    }
    ensure!(failures == 0, "{failures} parts failed");
    Ok(())
}

pub(super) fn logs() -> String {
    Namespace("n1").shell(&format!("tail -n 25 {WORK}/*.log | cut -c1-400")).unwrap_or_default()
}

pub(super) fn await_pod(namespace: &str, name: &str, phase: &str) -> Result<()> {
    let mut pod = Value::Null;
    let waited = eventually(name, || {
        pod = serde_json::from_str(&kubectl(&format!("get --raw /api/v1/namespaces/{namespace}/pods/{name}"), "")?)?;
        Ok(pod["status"]["phase"] == phase)
    });
    waited.with_context(|| format!("{}\n{}", pod["status"], logs()))
}

/// Starts the manifest's pod first, so that the other pods' namespaces are made after its mounts.
fn start_pods() -> Result<()> {
    let pod =
        kubernetes::manifest("pod.yaml")?.replace(": NODE\n", ": n1\n").replace(": IMAGE\n", &format!(": {PODPATH}\n"));
    kubectl(
        "create --validate=false -f -",
        &[kubernetes::manifest("rbac.yaml")?, kubernetes::manifest("plugin-rbac.yaml")?, pod].join("---\n"),
    )?;
    await_pod("podpath", "podpath", "Running")?;
    let spec = |node| json!({"nodeName": node, "containers": [{"name": "main", "image": BUSYBOX, "command": ["httpd", "-f", "-p", "8080"]}]});
    let labels = |app| json!({"labels": {"app": app}});
    let pod = |name, app, node| object("v1", "Pod", name, json!({"metadata": labels(app), "spec": spec(node)}));
    let workload = json!({"spec": {"selector": {"matchLabels": {"app": "cart"}}, "template": {"metadata": labels("cart"), "spec": spec("n1")}}});
    let mut agent = pod("agent", "agent", "n1");
    agent["spec"]["hostNetwork"] = true.into();
    let shop = [
        object("v1", "Namespace", "shop", json!({})),
        object("apps/v1", "Deployment", "cart", workload),
        pod("cart-1", "cart", "n1"),
        pod("orders-1", "orders", "n2"),
        agent,
    ];
    create("shop", shop.into_iter().chain(service("orders", 20, json!({}), &[("10.244.2.7", "n2")])))?;
    ["cart-1", "orders-1", "agent"].into_iter().try_for_each(|name| await_pod("shop", name, "Running"))
}

fn blocked_on(node: &str) -> Result<Value> {
    Namespace(node).shell(&format!("iptables-nft -A {BLOCK}"))?;
    Ok(
        json!({"cause": "firewall-rule", "node": node, "source": "shop/cart-1", "destination": "shop/orders:80", "summary": ["audit"]}),
    )
}

fn no_pods_remain() -> Result<()> {
    ensure!(plugin_pods("")?.is_empty(), "its pods remain");
    Ok(())
}

fn why() -> Result<()> {
    let options = format!("--image {BUSYBOX} {START_TIMEOUT} --format json");
    // The plugin runs through kubectl itself, with the least RBAC permissions that it needs.
    symlink(&settings().podpath, "/bin/kubectl-podpath")?;
    let mut kubectl = std::process::Command::new(kubernetes::installed("bin/kubectl")?);
    let arguments =
        format!("podpath why deploy/cart svc/orders -n shop --context user --launch-namespace podpath {options}");
    let healthy = podpath::run("n1", kubectl.args(arguments.split(' ')).env("KUBECONFIG", KUBECONFIG))?.finding()?;
    let hops = json!([{"place": "pod", "name": "shop/cart-1"}, {"step": "network", "to": "n2"}, {"place": "pod", "name": "shop/orders-1"}]);
    expect(&healthy, json!({"verdict": "delivered", "destination": "shop/orders:80", "hops": hops}))?;

    let (expected, path) = (blocked_on("n2")?, recordings::new_path());
    let answer =
        podpath::run("n1", plugin(&format!("why shop/cart shop/orders:80 {options} -o")).arg(&path))?.finding()?;
    expect(&answer, expected)?;
    recordings::must_replay(&path, &[answer])?;
    no_pods_remain()
}

pub(super) fn run_check(options: &str) -> Result<Value> {
    let arguments = format!("check {options} --image {BUSYBOX} {START_TIMEOUT} --format json");
    let outcome = podpath::run("n1", &mut plugin(&arguments))?;
    no_pods_remain()?;
    serde_json::from_str(&outcome.stdout).context(outcome.stderr)
}

fn check() -> Result<()> {
    let across = |result| json!({"kind": "other-pod", "source": ["shop/"], "destination_node": "n2", "result": result});
    expect(
        &run_check("")?,
        json!({"findings": [], "checks": [across("passed"), {"kind": "api-server", "result": "passed"}]}),
    )?;

    Namespace("fabric").shell(
        "nft add table bridge closed
        nft add chain bridge closed on '{ type filter hook forward priority 0; }'
        nft add rule bridge closed on udp dport 8472 drop",
    )?;
    let blocked = run_check("");
    Namespace("fabric").shell("nft delete table bridge closed")?;
    expect(&blocked?, json!({"findings": [{"cause": "tunnel-blocked"}], "checks": [across("failed")]}))?;

    let own = json!({"kind": "same-node", "node": "n2", "destination": ["default/podpath-"], "result": "passed"});
    expect(&run_check("--test-pods -n default")?, json!({"checks": [own]}))
}

fn knock(pod: &str) -> Result<()> {
    kubectl(&format!("exec -n shop {pod} -- nc -w 2 10.96.0.20 80"), "")
        .err()
        .context("it should have been blocked")
        .map(drop)
}

fn live() -> Result<()> {
    let (expected, path) = (blocked_on("n2")?, recordings::new_path());
    let mut tracer = Tracer::spawn(
        "n1",
        plugin(&format!("record -n shop --image {BUSYBOX} {START_TIMEOUT} --format json -o")).arg(&path),
    )?;
    tracer.repeat_until(&expected, || knock("cart-1"))?;
    tracer.repeat_until(&json!({"cause": "firewall-rule", "source": "shop/agent"}), || knock("agent"))?;
    tracer.finish()?;
    expect(
        &recordings::report(&[&path])?,
        json!({"findings": [expected], "recordings": [{"node": "n1", "ending": "whole"}, {"node": "n2"}]}),
    )?;
    no_pods_remain()
}

fn screen() -> Result<()> {
    blocked_on("n2")?;
    let tmux = |arguments: &str| {
        Namespace("n1")
            .shell(&format!("KUBECONFIG={KUBECONFIG} LANG=C.UTF-8 SHELL=/bin/sh tmux -S {WORK}/tmux {arguments}"))
    };
    tmux(&format!("new-session -d -x 140 -y 40 'kubectl-podpath -n shop --image {BUSYBOX} {START_TIMEOUT}'"))?;
    let shown =
        eventually("the finding", || knock("cart-1").and_then(|()| Ok(tmux("capture-pane -p")?.contains("audit"))));
    let screen = tmux("capture-pane -p")?;
    tmux("send-keys q")?;
    shown.context(screen.clone())?;
    must_contain(&screen, &["shop/cart-1", "n2"])?;
    eventually("its pods to go", || Ok(plugin_pods("")?.is_empty()))
}

/// A third node has no kubelet.
fn doctor() -> Result<()> {
    create("default", [node(3)])?;
    Namespace("n2").set_sysctl("ipv4/ip_forward", 0)?;
    let outcome =
        podpath::run("n1", &mut plugin(&format!("doctor --image {BUSYBOX} --start-timeout 45 --format json")));
    Namespace("n2").set_sysctl("ipv4/ip_forward", 1)?;
    kubectl("delete node n3", "")?;
    let nodes = json!([{"name": "n1", "condition": "healthy"}, {"name": "n2", "condition": "broken"}, {"name": "n3", "error": ["never answered"]}]);
    expect(&outcome?.finding()?, json!({"nodes": nodes, "findings": [{"node": "n2", "cause": "forwarding-off"}]}))?;
    // The VM has no network.
    must_contain(
        &podpath::run("n1", &mut plugin(&format!("doctor --node n1 {START_TIMEOUT}")))?.stdout,
        &["cannot pull busybox"],
    )?;
    no_pods_remain()
}

fn by_hand() -> Result<()> {
    let expected = blocked_on("n1")?;
    fs::write(format!("{WORK}/ask"), "podpath why shop/cart shop/orders:80 --format json || true")?;
    expect(
        &serde_json::from_str(&kubectl(&format!("exec -n podpath podpath -- sh /host{WORK}/ask"), "")?)?,
        expected.clone(),
    )?;
    let said = kubectl(&format!("debug node/n1 --profile=sysadmin --image {PODPATH} -- sh /host{WORK}/ask"), "")?;
    let name = said.split(' ').find(|word| word.starts_with("node-debugger")).context(said.clone())?;
    await_pod("default", name, "Succeeded")?;
    let log = kubectl(&format!("logs {name}"), "")?;
    expect(&serde_json::from_str(&log[log.find('{').context(log.clone())?..])?, expected)
}

/// The plugin is killed, as when the laptop loses power.
fn abandoned() -> Result<()> {
    drop(Tracer::spawn("n1", &mut plugin(&format!("--node n1 --image {BUSYBOX} --start-timeout 40")))?);
    ensure!(plugin_pods("")?.len() == 1, "its pod should have been left");
    eventually("its pod to end", || Ok(plugin_pods("--field-selector status.phase=Running")?.is_empty()))
}
