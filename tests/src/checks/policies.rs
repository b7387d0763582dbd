//! NetworkPolicies in the real API server, beside datapaths that enforce them, that lag behind them or that ignore them.

use std::{thread, time::Duration};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{api, expect, must_contain};
use crate::{
    kubernetes::{self, create, kubectl, object},
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    recordings,
    traffic::Traffic,
};

/// Calico's chains for shop/web on n1, with one policy that allows port 8081.
const CALICO_CHAINS: &str = r#"iptables-nft-restore --noflush <<'END'
*filter
:cali-tw-web -
:cali-pi-_abc -
-A FORWARD -d 10.244.1.6 -j cali-tw-web
-A cali-tw-web -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A cali-tw-web -j cali-pi-_abc
-A cali-tw-web -m mark --mark 0x10000/0x10000 -j RETURN
-A cali-tw-web -m comment --comment "Drop if no policies passed packet" -j DROP
-A cali-pi-_abc -p tcp -m multiport --dports 8081 -m comment --comment "Policy shop/web-from-cart ingress" -j MARK --set-xmark 0x10000/0x10000
COMMIT
END"#;

fn policy(name: &str, app: &str, mut spec: Value) -> Value {
    spec["podSelector"] = json!({"matchLabels": {"app": app}});
    object("networking.k8s.io/v1", "NetworkPolicy", name, json!({"spec": spec}))
}

fn from_cart(port: impl Into<Value>) -> Value {
    json!({"ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "cart"}}}], "ports": [{"port": port.into()}]}]})
}

/// A finding does not wait long for the API server, which can be slow on a loaded machine.
fn why(arguments: &str, expected: Value) -> Result<Value> {
    let mut finding = Value::Null;
    eventually("a finding that has the policies", || {
        finding = podpath::why("n1", &format!("{arguments} --timeout 1"))?;
        let checks = recordings::list(&finding, "network_policies");
        Ok(checks.len() == 2 && checks.iter().all(|check| check["verdict"] != "unknown"))
    })
    .with_context(|| finding.to_string())?;
    expect(&finding, expected).map(|()| finding)
}

/// Does as the finding advises.
fn create_advised(finding: &Value) -> Result<()> {
    for check in recordings::list(finding, "network_policies").iter().filter(|check| check["verdict"] == "denied") {
        let yaml = check["allow_with"].as_str().context("no policy is advised")?;
        must_contain(finding["fix"].as_str().unwrap_or_default(), &[yaml])?;
        kubectl("create -f -", yaml)?;
    }
    Ok(())
}

fn start_cluster() -> Result<impl Sized> {
    let control_plane = kubernetes::start_control_plane()?;
    api::populate_for_node()?;
    api::add_pod("web", "n1", Some("10.244.1.6"), true)?;
    create("shop", kubernetes::service("web", 21, json!({}), &[("10.244.1.6", "n1")]))?;
    Ok(control_plane)
}

pub fn in_chains() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = start_cluster()?;
    // YAML would read these values as a number and as false.
    kubectl("label pod -n shop cart app.kubernetes.io/instance=1e3 role=no", "")?;
    let metrics = json!({"ingress": [{"ports": [{"port": 9090, "endPort": 9099}]}]});
    create("shop", [policy("any-to-metrics", "web", metrics), policy("web-from-cart", "web", from_cart(8081))])?;

    // flannel enforces no policy. The Service's port is 80, and policies see the pod's.
    let denied = json!({"side": "ingress", "port": 8080, "verdict": "denied", "nearest_miss": "web-from-cart"});
    why(
        "shop/cart shop/web",
        json!({"verdict": "delivered", "summary": ["does not enforce"], "network_policies": [denied]}),
    )?;

    Namespace("n1").shell(CALICO_CHAINS)?;
    "cart tcp 10.96.0.21:80".parse::<Traffic>()?.must_fail()?;
    let on_mesh_port = json!({"cause": "network-policy", "summary": ["web-from-cart", "8081", "Linkerd", "4143"]});
    why("shop/cart 10.244.1.6:4143", on_mesh_port.clone())?;
    expect(&podpath::why("n1", "shop/cart 10.244.1.6:4143 --no-api")?, on_mesh_port)?;
    let miss = "web-from-cart matches shop/cart, but only on TCP 8081, not on TCP 8080";
    let finding =
        why("shop/cart shop/web", json!({"cause": "network-policy", "summary": [miss], "never": ["Linkerd"]}))?;
    let path = recordings::new_path();
    eventually("the policies in the text", || {
        let page = podpath::run("n1", podpath::command("n1", "why shop/cart shop/web -o").arg(&path))?.stdout;
        Ok(page.contains("ingress of shop/web: denied") && page.contains("  kind: NetworkPolicy\n"))
    })?;
    must_contain(&recordings::offline("report --format markdown", &[&path])?.stdout, &["\n    kind: NetworkPolicy\n"])?;

    // Nothing writes the chains again, so from here on the datapath lags behind the policies.
    create_advised(&finding)?;
    let allowed = json!({"side": "ingress", "verdict": "allowed", "allowed_by": "web-from-cart-tcp-8080"});
    let lagging = json!({"summary": ["datapath disagrees"], "fix": ["calico-node"], "network_policies": [allowed]});
    why("shop/cart shop/web", lagging)?;
    why("shop/cart 10.244.1.6:8082", json!({"network_policies": [{"side": "ingress", "verdict": "denied"}]}))?;
    from_another_namespace()?;
    on_the_far_node()
}

/// blog/front has the labels of shop/cart, which the advised policy must not let in.
fn from_another_namespace() -> Result<()> {
    let labels = json!({"app": "cart", "app.kubernetes.io/instance": "1e3", "role": "no"});
    let spec = json!({"nodeName": "n1", "containers": [{"name": "main", "image": "none"}]});
    let to_shop = json!({"to": [{"namespaceSelector": {"matchLabels": {"stage": "live"}}}], "ports": [{"port": 443}]});
    let objects = [
        object("v1", "Namespace", "blog", json!({})),
        object("v1", "Pod", "front", json!({"metadata": {"labels": labels}, "spec": spec})),
        policy("front-out", "cart", json!({"policyTypes": ["Egress"], "egress": [to_shop]})),
    ];
    create("blog", objects)?;
    let status = json!({"status": {"podIP": "10.244.1.8", "podIPs": [{"ip": "10.244.1.8"}]}});
    kubectl(&format!("patch pod -n blog front --subresource status --type merge --patch {status}"), "")?;
    kubectl("label namespace shop stage=live", "")?;
    let both = json!([
        {"side": "egress", "text": ["front-out matches shop/web, but only on TCP 443"]},
        {"side": "ingress", "text": ["blog/front is in another namespace"]},
    ]);
    create_advised(&why("blog/front shop/web", json!({"network_policies": both}))?)?;
    let opened = json!([{"side": "egress", "verdict": "allowed"}, {"side": "ingress", "verdict": "allowed"}]);
    why("blog/front shop/web", json!({"network_policies": opened})).map(drop)
}

/// The far node's policies are the suspect, until its recording shows that the packet never got there.
fn on_the_far_node() -> Result<()> {
    create("shop", [policy("orders-from-cart", "orders", from_cart("grpc"))])?;
    Namespace("fabric").shell(
        "nft 'add table bridge group; add chain bridge group forward { type filter hook forward priority 0; }; \
         add rule bridge group forward udp dport 8472 drop'",
    )?;
    let suspected = json!({"cause": "network-policy", "confidence": "suspected", "summary": ["port named `grpc`"]});
    why("shop/cart shop/orders", suspected.clone())?;

    let (mut near, far) = (Tracer::record("n1", "")?, Tracer::record("n2", "")?);
    // The far node's recording has to begin some time before the packet, to prove that it never came.
    thread::sleep(Duration::from_millis(400));
    let traffic: Traffic = "cart tcp 10.96.0.20:80".parse()?;
    near.repeat_until(&suspected, || traffic.must_fail())?;
    let files = [near.finish_recording()?, far.finish_recording()?];
    expect(&recordings::report(&[&files[0], &files[1]])?, json!({"findings": [{"cause": "tunnel-blocked"}]}))
}

/// The lab's programs drop port 5432 for Cilium's reason "policy denied".
pub fn in_cilium() -> Result<()> {
    let _lab = Lab::build("redirect")?;
    let _control_plane = start_cluster()?;
    let ask = "shop/cart 10.244.1.6:5432";
    why(ask, json!({"cause": "network-policy", "summary": ["datapath disagrees"], "fix": ["CiliumNetworkPolicy"]}))?;
    create("shop", [policy("web-from-cart", "web", from_cart(5433))])?;
    why(ask, json!({"summary": ["only on TCP 5433"], "fix": ["kind: NetworkPolicy"], "never": ["disagrees"]}))?;
    create(
        "shop",
        [policy("by-range", "web", json!({"ingress": [{"from": [{"ipBlock": {"cidr": "10.244.0.0/16"}}]}]}))],
    )?;
    why(ask, json!({"summary": ["only by an ipBlock"], "fix": ["podSelector"]}))?;

    // The program drops this with the Service's address still on it, as the AWS agent does.
    let ports = json!({"ports": [{"name": "http", "port": 5432}]});
    create("shop", kubernetes::service("store", 40, ports, &[("10.244.1.6", "n1")]))?;
    create("shop", [policy("cart-stays-in", "cart", json!({"policyTypes": ["Egress"]}))])?;
    let ask = "shop/cart 10.96.0.40:5432";
    create_advised(&why(ask, json!({"summary": ["cart-stays-in"], "fix": ["cart-to-web-tcp-8080"]}))?)?;
    why(ask, json!({"summary": ["datapath disagrees"]})).map(drop)
}
