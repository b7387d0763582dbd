//! What the real API server adds to findings on a node, and that podpath also works without it.

use std::{fs, net::TcpListener, path::Path};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{expect, must_contain};
use crate::{
    kubernetes::{self, create, kubectl, node, object, service},
    lab::{self, Lab},
    namespace::Namespace,
    podpath::{self, Tracer},
    traffic::Traffic,
};

/// Creates a pod with the status that its kubelet would report. Without an address, the pod stays pending.
pub fn add_pod(name: &str, node: &str, address: Option<&str>, is_ready: bool) -> Result<()> {
    let labels = json!({"app": name.split('-').next()});
    create(
        "shop",
        [object(
            "v1",
            "Pod",
            name,
            json!({"metadata": {"labels": labels}, "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}}),
        )],
    )?;
    let ready = json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]);
    let status = json!({"status": {"phase": "Running", "podIP": address, "podIPs": address.map(|ip| json!([{"ip": ip}])), "conditions": ready}});
    address.iter().try_for_each(|_| {
        kubectl(&format!("patch pod -n shop {name} --subresource status --type merge --patch {status}"), "").map(drop)
    })
}

/// Creates the lab's nodes and pods, and one more pod to which the CNI has given no address.
pub fn populate() -> Result<()> {
    create("default", [object("v1", "Namespace", "shop", json!({})), node(1), node(2)])?;
    add_pod("cart", "n1", Some("10.244.1.5"), true)?;
    add_pod("orders-7d9f", "n2", Some("10.244.2.7"), true)?;
    add_pod("stuck", "n1", None, false)?;
    let about = json!({"kind": "Pod", "namespace": "shop", "name": "stuck"});
    let message = "failed to setup network for sandbox: add cmd: failed to assign an IP address to container";
    let event = object(
        "v1",
        "Event",
        "stuck.1",
        json!({"involvedObject": about, "type": "Warning", "reason": "FailedCreatePodSandBox", "message": message}),
    );
    create("shop", service("orders", 20, json!({}), &[("10.244.2.7", "n2")]).into_iter().chain([event]))?;
    ["rbac.yaml", "plugin-rbac.yaml"]
        .into_iter()
        .try_for_each(|name| kubectl("apply -f -", &kubernetes::manifest(name)?).map(drop))
}

/// Also gives podpath on n1 the credentials of `deploy/rbac.yaml`.
pub fn populate_for_node() -> Result<()> {
    populate()?;
    let token = kubectl("create token -n podpath podpath", "")?;
    put_on_node("etc/kubernetes/admin.conf", kubernetes::kubeconfig(token.trim()))
}

pub fn put_on_node(path: &str, text: impl ToString) -> Result<()> {
    let path = lab::root_of("n1").join(path);
    fs::create_dir_all(path.parent().unwrap_or(Path::new("/")))?;
    Ok(fs::write(path, text.to_string())?)
}

fn why(arguments: &str, expected: Value) -> Result<()> {
    expect(&podpath::why("n1", arguments)?, expected)
}

pub fn names_and_findings() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    populate()?;
    let remote = "shop/cart pod/shop/orders-7d9f:8080";

    // A kubelet may list Services, and no pod of another node. Its token lies beside its kubeconfig.
    create("shop", service("unruled", 40, json!({}), &[]))?;
    let mut own = kubernetes::kubeconfig("");
    own["users"] = json!([{"name": "own", "user": {"tokenFile": "token"}}]);
    put_on_node("var/lib/kubelet/token", "n1")?;
    put_on_node("var/lib/kubelet/kubeconfig", own)?;
    why("shop/cart shop/unruled --timeout 1", json!({"destination": "shop/unruled:80"}))?;
    podpath::run("n1", &mut podpath::command("n1", &format!("why {remote}")))?.must_complain(&["knows no pod"])?;

    // deploy/rbac.yaml grants enough. podpath finds each distribution's kubeconfig, and skips one that fails.
    let token = kubectl("create token -n podpath podpath", "")?;
    put_on_node("etc/kubernetes/admin.conf", kubernetes::kubeconfig("guest"))?;
    for layout in
        ["var/snap/microk8s/current/credentials/client.config", "etc/rancher/k3s/k3s.yaml", "etc/kubernetes/admin.conf"]
    {
        put_on_node(layout, kubernetes::kubeconfig(token.trim()))?;
        why(remote, json!({"verdict": "delivered", "destination": "shop/orders-7d9f:8080"}))?;
        fs::remove_file(lab::root_of("n1").join(layout))?;
    }
    put_on_node("etc/kubernetes/admin.conf", kubernetes::kubeconfig(token.trim()))?;
    why("-n shop stuck shop/orders", json!({"verdict": "no-path", "summary": ["failed to assign an IP address"]}))?;
    podpath::run("n1", &mut podpath::command("n1", "why shop/orders 10.0.0.1:80"))?.must_complain(&["runs on n2"])?;
    services()?;
    policies_and_reuse()?;
    host_network()
}

/// Without a cgroup to name the sender, a filter for a host-network pod must let the node's flows through.
fn host_network() -> Result<()> {
    let spec = json!({"nodeName": "n1", "hostNetwork": true, "containers": [{"name": "main", "image": "none"}]});
    create("shop", [object("v1", "Pod", "agent", json!({"spec": spec}))])?;
    let status = json!({"status": {"podIP": "192.168.50.1", "podIPs": [{"ip": "192.168.50.1"}]}});
    kubectl(&format!("patch pod -n shop agent --subresource status --type merge --patch {status}"), "")?;
    let mut tracer = Tracer::record("n1", "--pod shop/agent")?;
    "n1 tcp 10.244.2.7:8080".parse::<Traffic>()?.must_fail()?;
    tracer.await_finding(&json!({"source": "n1", "verdict": "lost"}))?;
    tracer.finish().map(drop)
}

fn services() -> Result<()> {
    let [empty, slice] = service("empty", 22, json!({"selector": {"app": "mail"}}), &[]);
    create("shop", [empty, slice])?;
    why("shop/cart shop/empty", json!({"cause": "selector-matches-nothing", "summary": ["app=mail"]}))?;
    add_pod("mail-1", "n2", Some("10.244.2.9"), false)?;
    why(
        "shop/cart shop/empty",
        json!({"cause": "endpoints-not-ready", "summary": ["mail-1"], "fix": ["kubectl describe pod"]}),
    )?;
    let ready = json!({"endpoints": [{"addresses": ["10.244.2.9"]}]});
    kubectl(&format!("patch endpointslice -n shop empty --type merge --patch {ready}"), "")?;
    why(
        "shop/cart shop/empty",
        json!({"cause": "stale-service-rules", "summary": ["10.244.2.9"], "fix": ["kube-proxy"]}),
    )
}

/// The slice is as the EndpointSlice controller leaves it when no container has a port of that name.
pub fn target_port() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    populate_for_node()?;
    let spec = json!({"selector": {"app": "orders"}, "ports": [{"name": "http", "port": 80, "targetPort": "htpp"}]});
    let [empty, mut slice] = service("empty", 22, spec, &[("10.244.2.7", "n2")]);
    slice["ports"] = Value::Null;
    create("shop", [empty, slice])?;
    let expected = json!({"cause": "target-port-not-found", "summary": ["`targetPort: htpp`"], "never": ["Restart"]});
    why("shop/cart shop/empty", expected)
}

/// No rule names the Service, as under Cilium, so its backends come from the API. So does a remote pod's sidecar.
pub fn backends() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    populate_for_node()?;
    let [service, mut slice] =
        service("zoned", 41, json!({}), &[("10.244.2.7", "n2"), ("10.244.2.8", "n2"), ("10.244.2.9", "n2")]);
    slice["endpoints"][0]["zone"] = "west".into();
    slice["endpoints"][2]["conditions"] = json!({"ready": false});
    create("shop", [service, slice])?;
    Namespace("n1").shell("nft add table ip balancer
        nft add chain ip balancer in '{ type nat hook prerouting priority -110; }'
        nft add rule ip balancer in ip daddr 10.96.0.41 tcp dport 80 dnat ip to numgen inc mod 1 map '{ 0 : 10.244.2.7 . 8080 }'")?;
    let backends = json!([
        {"address": "10.244.2.8:8080", "failed": 1},
        {"address": "10.244.2.7:8080", "pod": "shop/orders-7d9f", "node": "n2", "zone": "west", "verdict": "delivered"},
    ]);
    why(
        "shop/cart shop/zoned --timeout 1",
        json!({"backend": "10.244.2.8:8080", "backends": backends, "backends_listed": 2}),
    )?;

    kubectl("delete pod -n shop orders-7d9f --force", "")?;
    let containers = json!([{"name": "main", "image": "none"}, {"name": "istio-proxy", "image": "none"}]);
    create("shop", [object("v1", "Pod", "meshed", json!({"spec": {"nodeName": "n2", "containers": containers}}))])?;
    let status = json!({"status": {"podIP": "10.244.2.7", "podIPs": [{"ip": "10.244.2.7"}]}});
    kubectl(&format!("patch pod -n shop meshed --subresource status --type merge --patch {status}"), "")?;
    why("shop/cart shop/orders", json!({"verdict": "unknown", "culprit": {"place": "shop/meshed", "mesh": "istio"}}))
}

fn policies_and_reuse() -> Result<()> {
    let spec = json!({"spec": {"podSelector": {"matchLabels": {"app": "orders"}}, "policyTypes": ["Ingress"]}});
    create("shop", [object("networking.k8s.io/v1", "NetworkPolicy", "lock-down", spec)])?;
    Namespace("n2").shell("iptables-nft -A FORWARD -p tcp --dport 8080 -j DROP")?;
    why(
        "shop/cart shop/orders --timeout 1",
        json!({"verdict": "lost", "summary": ["192.168.50.2 (n2)"], "fix": ["lock-down"]}),
    )?;

    let (mut tracer, traffic) =
        (Tracer::record("n1", "--pod shop/cart")?, "cart tcp 10.244.2.7:8080".parse::<Traffic>()?);
    tracer.repeat_until(&json!({"destination": "shop/orders-7d9f:8080"}), || traffic.must_fail())?;
    kubectl("delete pod -n shop orders-7d9f --force", "")?;
    add_pod("heir", "n2", Some("10.244.2.7"), true)?;
    tracer.repeat_until(&json!({"destination": "shop/heir:8080"}), || traffic.must_fail())?;
    tracer.finish().map(drop)
}

/// The API server accepts connections and never answers.
pub fn silent() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _server = Namespace("n1").enter(|| Ok(TcpListener::bind("192.168.50.1:6443")?))?;
    put_on_node("etc/kubernetes/kubelet.conf", kubernetes::kubeconfig("n1"))?;
    why("shop/cart shop/orders:80", json!({"verdict": "delivered"}))?;
    why("shop/cart 10.96.0.22:80", json!({"cause": "service-without-endpoints"}))?;
    put_on_node("broken", "users: [{token: s3cret")?;
    let outcome = podpath::run(
        "n1",
        podpath::command("n1", "why shop/cart --kubeconfig").arg(lab::root_of("n1").join("broken")),
    )?;
    anyhow::ensure!(!outcome.stderr.contains("s3cret"), "{outcome:?}");
    must_contain(&outcome.stderr, &["not a valid kubeconfig"])
}

/// A second podpath, which does not use the API, does see the first one's watches.
pub fn own_connections_are_hidden() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    populate()?;
    let mut bystander = Tracer::start("n2", "--all --no-api")?;
    let mut tracer = Tracer::start("n2", &format!("--all --kubeconfig {}", kubernetes::KUBECONFIG))?;
    let mut numbers = 10..;
    let add_node = || create("default", numbers.next().map(node));
    bystander.repeat_until(&json!({"destination": [":6443"]}), add_node)?;
    create("default", [node(9)])?;
    Namespace("orders").shell("curl --silent --max-time 1 telnet://10.244.1.5:8080 < /dev/null || true")?;
    tracer.await_finding(&json!({"destination": [":8080"]}))?;
    let shown = Value::from(tracer.finish()?).to_string();
    ensure!(!shown.contains(":6443"), "{shown}");
    Ok(())
}
