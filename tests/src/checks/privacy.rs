//! A recording holds nothing of the cluster that its traffic does not involve, and a redacted one no private text.

use std::{fs, net::SocketAddrV4, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{api, expect};
use crate::{
    kubernetes::{self, create, kubectl, object, service},
    lab::{self, Lab},
    namespace::Namespace,
    podpath::{self, Tracer},
    recordings::{self, offline},
    traffic::Traffic,
};

fn must_lack(path: &Path, secrets: &[&str]) -> Result<()> {
    let text = String::from_utf8_lossy(&recordings::unpack(path)?).into_owned();
    for secret in secrets {
        ensure!(!text.contains(secret), "{secret} is in {}", path.display());
    }
    Ok(())
}

/// A namespace that no traffic touches, a neighbour in the flow's own namespace, and a label that selects nothing.
fn add_bystanders() -> Result<()> {
    let selector = json!({"team": "bystander-label"});
    let spec = json!({"nodeName": "n2", "containers": [{"name": "main", "image": "none"}]});
    let pod = object("v1", "Pod", "bystander-pod", json!({"metadata": {"labels": selector}, "spec": spec}));
    let policy = json!({"spec": {"podSelector": {"matchLabels": selector}, "policyTypes": ["Ingress"]}});
    let policy = object("networking.k8s.io/v1", "NetworkPolicy", "bystander-policy", policy);
    let [service, slice] = service("bystander-service", 77, json!({"selector": selector}), &[("10.244.2.99", "n2")]);
    create("default", [object("v1", "Namespace", "bystanders", json!({}))])?;
    create("bystanders", [pod.clone(), policy.clone(), service, slice])?;
    create("shop", [pod, policy])?;
    kubectl("label pod -n shop orders-7d9f owner=bystander-owner", "").map(drop)
}

pub fn bystanders_stay_out() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    api::populate()?;
    add_bystanders()?;
    let spec = json!({"spec": {"podSelector": {"matchLabels": {"app": "orders"}}, "policyTypes": ["Ingress"]}});
    create("shop", [object("networking.k8s.io/v1", "NetworkPolicy", "lock-down", spec)])?;
    let token = kubectl("create token -n podpath podpath", "")?;
    let folder = lab::root_of("n1").join("etc/kubernetes");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("admin.conf"), kubernetes::kubeconfig(token.trim()).to_string())?;
    Namespace("n2").shell("iptables-nft -A FORWARD -p tcp --dport 8080 -j DROP")?;

    // These names can come only from the API.
    let finding = json!({"summary": ["192.168.50.2 (n2)"], "fix": ["shop/orders-7d9f", "lock-down"]});
    podpath::run("n1", &mut podpath::command("n1", "why shop/cart shop/orders --timeout 1 -o /run/why"))?;
    let tracers = [Tracer::start("n1", "record -o /run/plain")?, Tracer::start("n1", "record -o /run/ring --ring 8s")?];
    let started = fs::File::open("/run/ring")?;
    let traffic = "cart tcp 10.96.0.20:80".parse::<Traffic>()?;
    podpath::eventually("the ring to be rewritten", || {
        traffic.must_fail()?;
        Ok(started.metadata()?.nlink() == 0)
    })?;
    for mut tracer in tracers {
        tracer.await_finding(&finding)?;
        tracer.finish()?;
    }
    for path in ["/run/why", "/run/plain", "/run/ring"].map(Path::new) {
        expect(&recordings::report(&[path])?, json!({"findings": [finding]}))?;
        must_lack(path, &["bystander", "stuck"])?;
    }
    Ok(())
}

pub fn redaction_keeps_only_known_words() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let folder = lab::root_of("n1").join("etc");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("os-release"), "PRETTY_NAME=\"Initech Linux 7\"\n")?;
    Namespace("n1").shell(
        "iptables-nft -N DENY_198_51_100_23 && iptables-nft -I FORWARD -j DENY_198_51_100_23 && \
         iptables-nft -A DENY_198_51_100_23 -d 198.51.100.23 -m comment --comment 'call 415 555 0199 pin:4711' -j DROP",
    )?;
    let original = Path::new("/run/original");
    podpath::run("n1", podpath::command("n1", "why shop/cart 198.51.100.23:443 -o").arg(original))?;
    let before = recordings::report(&[original])?;
    expect(&before, json!({"findings": [{"cause": "firewall-rule", "summary": ["DENY_198_51_100_23", "pin:4711"]}]}))?;

    offline("redact -o /run/copy", &[original])?;
    let copy = Path::new("/run/copy");
    must_lack(copy, &["198_51", "198.51.100", "415 555", " 0199", "pin:", "Initech"])?;
    let after = recordings::report(&[copy])?;
    expect(&after, json!({"findings": [{"cause": "firewall-rule", "summary": ["DENY_"]}]}))?;
    let is_private = |end: &str| -> Result<bool> {
        let endpoint: SocketAddrV4 = after["flows"][0][end].as_str().context("the copy has no flow")?.parse()?;
        Ok(endpoint.ip().is_private())
    };
    ensure!(is_private("src")? && !is_private("dst")?, "an address has changed its class: {}", after["flows"]);
    Ok(())
}
