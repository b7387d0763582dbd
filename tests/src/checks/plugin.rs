//! What the plugin says when it cannot get a pod running. The API server is real, and the test plays the kubelet.

use std::{fs, process::Stdio};

use anyhow::{Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use super::{api, expect, must_contain};
use crate::{
    kubernetes::{self, WORK, create, kubectl, node, plugin, plugin_pods},
    lab::Lab,
    namespace::Namespace,
    podpath::{self, Outcome, eventually},
};

const WHY: &str = "why shop/cart shop/orders:80";

fn fails(outcome: Outcome, words: &[&str]) -> Result<()> {
    ensure!(outcome.status == Some(2), "{outcome:#?}");
    must_contain(&(outcome.stderr + &outcome.stdout), words)?;
    ensure!(plugin_pods("")?.is_empty(), "its pods remain");
    Ok(())
}

/// `interfere` is called with the plugin's process, once the plugin has created a pod on each of two nodes.
fn while_starting(interfere: impl FnOnce(u32) -> Result<()>) -> Result<Outcome> {
    let child = podpath::spawn_on(
        "n1",
        plugin(&format!("{WHY} --start-timeout 1m")).stdout(Stdio::piped()).stderr(Stdio::piped()),
    )?;
    eventually("its pods", || Ok(plugin_pods("")?.len() == 2))?;
    interfere(child.id())?;
    Outcome::of(child.wait_with_output()?)
}

pub fn refusals() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    api::populate()?;
    let run = |arguments: &str| podpath::run("n1", &mut plugin(arguments));

    expect(
        &run("-n shop why stuck orders:80 --format json")?.finding()?,
        json!({"verdict": "no-path", "summary": ["failed to assign"]}),
    )?;
    fails(run("why shop/kart shop/orders")?, &["the cluster has no pod", "shop/cart"])?;
    fails(run("why shop/cart shop/order:81")?, &["shop/order"])?;
    fails(run("-n shop why deploy/cart shop/orders")?, &["not found"])?;
    fails(run(&format!("{WHY} --context none"))?, &["get-contexts"])?;
    fails(run(&format!("{WHY} --context wrong"))?, &["credentials"])?;
    fails(run(&format!("{WHY} --context guest"))?, &["RBAC", "cannot list"])?;
    fails(run(&format!("{WHY} --context user"))?, &["RBAC", "cannot create"])?;
    fails(
        run(&format!("{WHY} --context user --launch-namespace podpath --start-timeout 1"))?,
        &["n1", "never answered"],
    )?;

    fails(while_starting(|process| Ok(kill(Pid::from_raw(process.try_into()?), Signal::SIGINT)?))?, &["interrupted"])?;
    let state = json!({"name": "podpath", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": {"waiting": {"reason": "ErrImagePull"}}});
    let patch = json!({"status": {"containerStatuses": [state]}});
    let refuse = |_| {
        kubectl(
            &format!("patch -n shop {} --subresource status --type merge --patch {patch}", plugin_pods("")?.join(" ")),
            "",
        )
        .map(drop)
    };
    fails(while_starting(refuse)?, &["cannot pull busybox", "--image"])?;

    kubectl("label namespace shop pod-security.kubernetes.io/enforce=baseline", "")?;
    fails(run(WHY)?, &["Pod Security", "--launch-namespace"])?;
    create("default", (3..=6).map(node))?;
    fails(run("doctor")?, &["6 nodes", "--yes"])?;
    fails(run("doctor --node n9")?, &["no node called n9"])?;
    fails(run("doctor --yes --start-timeout 1")?, &["UNEXAMINED  n6", "0 of 6 nodes"])
}

/// MicroK8s gives its administrator an X.509 v1 certificate.
pub fn old_certificate() -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    let _control_plane = kubernetes::start_control_plane()?;
    api::populate()?;
    // From OpenSSL 3.2 on, v1 has to be asked for.
    let (request, signed) =
        ("openssl req -new -key key -subj /O=system:masters/CN=old", "-CA ca.crt -CAkey key -out old.crt");
    let text = Namespace("n1").shell(&format!(
        "cd {WORK}; {request} -config /dev/null -x509v1 {signed} || {request} | openssl x509 -req {signed}
        openssl x509 -in old.crt -text"
    ))?;
    must_contain(&text, &["Version: 1"])?;
    let mut config = kubernetes::kubeconfig("");
    let key = Namespace("n1").shell(&format!("base64 -w0 {WORK}/key"))?;
    config["users"] =
        json!([{"name": "own", "user": {"client-certificate": "old.crt", "client-key-data": key.trim()}}]);
    fs::write(format!("{WORK}/old"), config.to_string())?;
    // It gets as far as its pod, which no kubelet starts.
    fails(
        podpath::run("n1", &mut plugin(&format!("{WHY} --start-timeout 1 --kubeconfig {WORK}/old")))?,
        &["never answered"],
    )
}
