//! Kubernetes' own programs in the VXLAN lab. The control plane runs on n1.

pub mod kubelet;
mod proxy;

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub use self::proxy::{Mode, add_to_network, service, use_nodes_cni_folder, wire_real_pod};
use crate::{namespace::Namespace, podpath::eventually, process::Process, settings};

pub const WORK: &str = "/run/kubernetes";
/// The path of the administrator's kubeconfig.
pub const KUBECONFIG: &str = "/run/kubernetes/config";
pub const PLAIN_PROXY: (&str, u16) = ("127.0.0.1", 8001);
/// Each token is followed by its user, a number and its group.
const TOKENS: &str =
    "lab,lab,1,system:masters\nn1,system:node:n1,2,system:nodes\nuser,user,3,podpath-users\nguest,guest,4,guests\n";

pub fn installed(path: &str) -> Result<PathBuf> {
    Ok(settings().kubernetes.as_ref().context("no --kubernetes was given")?.join(path))
}

/// `search_path` comes first in the program's `PATH`.
fn start(program: &str, arguments: &str, search_path: &str) -> Result<Process> {
    let mut command = Command::new(installed(&format!("bin/{program}"))?);
    let log = File::create(Path::new(WORK).join(program).with_extension("log"))?;
    command.args(arguments.split_whitespace()).current_dir(WORK).stdout(log.try_clone()?).stderr(log);
    Process::start("n1", command.env("PATH", format!("{search_path}:/usr/sbin:/usr/bin:/sbin:/bin")))
}

pub fn kubectl(arguments: &str, input: &str) -> Result<String> {
    let program = installed("bin/kubectl")?;
    let fixed = [program.to_str().context("the path is not text")?, "--kubeconfig", KUBECONFIG, "--cache-dir", WORK];
    Namespace("n1").feed(&fixed.into_iter().chain(arguments.split_whitespace()).collect::<Vec<_>>(), input)
}

pub fn create(namespace: &str, items: impl IntoIterator<Item = Value>) -> Result<()> {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items.into_iter().collect::<Vec<_>>()});
    kubectl(&format!("create --validate=false -n {namespace} -f -"), &list.to_string()).map(drop)
}

pub fn object(version: &str, kind: &str, name: &str, mut rest: Value) -> Value {
    (rest["apiVersion"], rest["kind"], rest["metadata"]["name"]) = (version.into(), kind.into(), name.into());
    rest
}

pub fn node(number: u8) -> Value {
    let addresses = json!([{"type": "InternalIP", "address": format!("192.168.50.{number}")}]);
    object("v1", "Node", &format!("n{number}"), json!({"status": {"addresses": addresses}}))
}

/// Reads a manifest from the `deploy` folder.
pub fn manifest(name: &str) -> Result<String> {
    let data = &settings().data;
    Ok(fs::read_to_string(if settings().in_vm { data.join("deploy") } else { data.join("../deploy") }.join(name))?)
}

/// A kubeconfig with a context for each of [`TOKENS`], of which that of `token` is current.
pub fn kubeconfig(token: &str) -> Value {
    let tokens = || TOKENS.lines().filter_map(|line| line.split(',').next()).chain(["wrong"]);
    let users: Vec<_> = tokens()
        .map(|name| json!({"name": name, "user": {"token": name}}))
        .chain([json!({"name": "own", "user": {"token": token}})])
        .collect();
    let contexts: Vec<_> = tokens()
        .chain(["own"])
        .map(|name| json!({"name": name, "context": {"cluster": "lab", "user": name}}))
        .collect();
    let cluster = json!({"server": "https://192.168.50.1:6443", "insecure-skip-tls-verify": true});
    json!({"clusters": [{"name": "lab", "cluster": cluster}], "users": users, "contexts": contexts, "current-context": "own"})
}

pub fn start_control_plane() -> Result<[Process; 2]> {
    fs::create_dir(WORK)?;
    fs::write(KUBECONFIG, kubeconfig("lab").to_string())?;
    fs::write(Path::new(WORK).join("tokens"), TOKENS)?;
    Namespace("n1").shell(&format!("cd {WORK}; openssl genrsa -out key 2048; openssl req -x509 -config /dev/null -key key -subj /CN=lab -addext basicConstraints=CA:TRUE -out ca.crt"))?;
    let etcd = start(
        "etcd",
        "--data-dir etcd --unsafe-no-fsync --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380",
        "",
    )?;
    let options = "--etcd-servers http://127.0.0.1:2379 --cert-dir certs --advertise-address 192.168.50.1 --token-auth-file tokens \
                   --service-cluster-ip-range 10.96.0.0/16 --disable-admission-plugins ServiceAccount --service-account-issuer lab \
                   --service-account-key-file key --service-account-signing-key-file key --authorization-mode Node,RBAC \
                   --allow-privileged --client-ca-file ca.crt --kubelet-preferred-address-types InternalIP --enable-priority-and-fairness=false";
    let server = start("kube-apiserver", options, "")?;
    eventually("the API server", || Ok(kubectl("get --raw /readyz", "").is_ok()))?;
    Ok([etcd, server])
}

/// Gives both nodes the rule that kube-proxy would write for the Service that the API server makes for itself.
pub fn route_api_service() -> Result<()> {
    const RULE: &str = "iptables-nft -t nat -N KUBE-SEP-API
        iptables-nft -t nat -A KUBE-SEP-API -p tcp -j DNAT --to-destination 192.168.50.1:6443
        iptables-nft -t nat -I PREROUTING -d 10.96.0.1 -p tcp --dport 443 \
            -m comment --comment 'default/kubernetes:https cluster IP' -j KUBE-SEP-API";
    ["n1", "n2"].into_iter().try_for_each(|node| Namespace(node).shell(RULE).map(drop))
}

/// Serves the API at [`PLAIN_PROXY`] on n1, as the administrator and without TLS.
pub fn start_plain_proxy() -> Result<Process> {
    let proxy = start("kubectl", &format!("proxy --kubeconfig {KUBECONFIG} --port {}", PLAIN_PROXY.1), "")?;
    eventually("kubectl proxy", || Namespace("n1").enter(|| Ok(std::net::TcpStream::connect(PLAIN_PROXY).is_ok())))?;
    Ok(proxy)
}

/// `kubectl podpath`, as an administrator on n1.
pub fn plugin(arguments: &str) -> Command {
    let mut command = Command::new(&settings().podpath);
    command.arg0("kubectl-podpath").args(arguments.split_whitespace()).env("KUBECONFIG", KUBECONFIG);
    command
}

pub fn plugin_pods(selector: &str) -> Result<Vec<String>> {
    let names =
        kubectl(&format!("get pods -A -o name -l app.kubernetes.io/managed-by=kubectl-podpath {selector}"), "")?;
    Ok(names.lines().map(str::to_owned).collect())
}
