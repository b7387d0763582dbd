//! The real kube-proxy, fed by a real API server, and a pod wired by the real bridge plugin.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::expect;
use crate::{
    lab::{self, Lab, mount_tmpfs},
    namespace::Namespace,
    podpath::{self, Tracer, eventually},
    process::Process,
    settings,
    traffic::Traffic,
};

const WORK: &str = "/run/kubernetes";
const KUBECONFIG: &str = "/run/kubernetes/config";

fn installed(path: &str) -> Result<PathBuf> {
    Ok(settings().kubernetes.as_ref().context("no --kubernetes was given")?.join(path))
}

/// On n1's loopback. `search_path` comes first in its `PATH`.
fn start(program: &str, arguments: &str, search_path: &str) -> Result<Process> {
    let mut command = Command::new(installed(&format!("bin/{program}"))?);
    let log = File::create(Path::new(WORK).join(program).with_extension("log"))?;
    command.args(arguments.split_whitespace()).current_dir(WORK).stdout(log.try_clone()?).stderr(log);
    Process::start("n1", command.env("PATH", format!("{search_path}:/usr/sbin:/usr/bin:/sbin:/bin")))
}

fn kubectl(arguments: &str, input: &str) -> Result<String> {
    let program = installed("bin/kubectl")?;
    let fixed = [program.to_str().context("the path is not text")?, "--kubeconfig", KUBECONFIG, "--cache-dir", WORK];
    Namespace("n1").feed(&fixed.into_iter().chain(arguments.split_whitespace()).collect::<Vec<_>>(), input)
}

fn start_control_plane() -> Result<[Process; 2]> {
    fs::create_dir(WORK)?;
    let config = json!({
        "clusters": [{"name": "lab", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true}}],
        "users": [{"name": "lab", "user": {"token": "lab"}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    });
    fs::write(KUBECONFIG, config.to_string())?;
    fs::write(Path::new(WORK).join("tokens"), "lab,lab,1,system:masters\n")?;
    Namespace("n1").shell(&format!("openssl genrsa -out {WORK}/key 2048"))?;
    let etcd = start("etcd", "--data-dir etcd --unsafe-no-fsync", "")?;
    let options = "--etcd-servers http://127.0.0.1:2379 --cert-dir certs --advertise-address 192.168.50.1 --token-auth-file tokens \
                   --service-cluster-ip-range 10.96.0.0/16 --disable-admission-plugins ServiceAccount --service-account-issuer lab \
                   --service-account-key-file key --service-account-signing-key-file key";
    let server = start("kube-apiserver", options, "")?;
    eventually("the API server", || Ok(kubectl("get namespace default", "").is_ok()))?;
    Ok([etcd, server])
}

/// A Service and its EndpointSlice. Each backend is an address and its node.
fn service(name: &str, host: u8, extra: Value, backends: &[(&str, &str)]) -> [Value; 2] {
    let mut spec = json!({"clusterIP": format!("10.96.0.{host}"), "ports": [{"name": "http", "port": 80}]});
    extra.as_object().into_iter().flatten().for_each(|(key, value)| spec[key] = value.clone());
    let endpoints: Vec<_> =
        backends.iter().map(|(address, node)| json!({"addresses": [address], "nodeName": node})).collect();
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": endpoints,
    });
    [json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}), slice]
}

fn create_services() -> Result<()> {
    let (remote, local) = (("10.244.2.7", "n2"), ("10.244.1.6", "n1"));
    let exposed = json!({"type": "LoadBalancer", "externalIPs": ["192.0.2.9"], "ports": [{"name": "http", "port": 80, "nodePort": 30080}]});
    let services = [
        service("orders", 20, json!({}), &[remote]),
        service("web", 21, exposed, &[local]),
        service("empty", 22, json!({}), &[]),
        service("local", 23, json!({"internalTrafficPolicy": "Local"}), &[remote]),
        service("flaky", 24, json!({}), &[remote, ("10.244.1.99", "n1")]),
    ];
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}, "status": {"addresses": [{"type": "InternalIP", "address": "192.168.50.1"}]}});
    let items: Vec<_> = services.into_iter().flatten().chain([node]).collect();
    kubectl("create -f -", &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()).map(drop)
}

/// libcni writes its result under `/var/lib/cni`, which for this test's mounts is the node's folder.
fn wire_real_pod() -> Result<()> {
    mount_tmpfs(Path::new("/var/lib"))?;
    symlink(lab::root_of("n1").join("var/lib/cni"), "/var/lib/cni")?;
    let ipam = json!({"type": "static", "addresses": [{"address": "10.244.1.50/24"}], "routes": [{"dst": "0.0.0.0/0", "gw": "10.244.1.1"}]});
    let network = json!({"cniVersion": "1.0.0", "name": "cbr0", "plugins": [{"type": "bridge", "bridge": "cni0", "mtu": 1430, "ipam": ipam}]});
    fs::write(Path::new(WORK).join("cbr0.conflist"), network.to_string())?;
    Namespace("real").create()?;
    let (plugins, tool) = (installed("lib/cni")?, installed("bin/cnitool")?);
    let arguments = "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=real";
    let script = format!(
        "CNI_PATH='{}' NETCONFPATH={WORK} CNI_ARGS='{arguments}' '{}' add cbr0 /run/netns/real",
        plugins.display(),
        tool.display()
    );
    Namespace("n1").shell(&script).map(drop)
}

fn check(mode: &str, iptables: &str, backend: &str) -> Result<()> {
    let _lab = Lab::build("vxlan")?;
    Namespace("n1").shell("nft flush ruleset")?;
    let _control_plane = start_control_plane()?;
    create_services()?;
    wire_real_pod()?;

    let tools = Path::new(WORK).join("tools");
    fs::create_dir(&tools)?;
    for name in ["iptables", "ip6tables"]
        .iter()
        .flat_map(|family| ["", "-save", "-restore"].map(|job| format!("{family}{job}")))
    {
        symlink(format!("/usr/sbin/xtables-{iptables}-multi"), tools.join(name))?;
    }
    // With these it sets nothing that is the whole machine's.
    let options = format!(
        "--kubeconfig {KUBECONFIG} --hostname-override n1 --proxy-mode {mode} --cluster-cidr 10.244.0.0/16 --oom-score-adj=0 \
         --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"
    );
    let _proxy = start("kube-proxy", &options, &tools.to_string_lossy())?;
    let traffic: Traffic = "real tcp 10.96.0.20:80".parse()?;
    eventually("kube-proxy's rules", || Ok(traffic.works_now()))?;

    let why = |target: &str| podpath::why("n1", &format!("default/real {target}"));
    expect(
        &why("default/orders")?,
        json!({"verdict": "delivered", "source": "default/real", "backend": "10.244.2.7:8080"}),
    )?;
    expect(&why("192.168.50.1:30080")?, json!({"verdict": "delivered", "destination": "default/web:30080"}))?;
    expect(&why("192.0.2.9:80")?, json!({"verdict": "delivered", "destination": "default/web:80"}))?;
    expect(
        &why("default/empty:http")?,
        json!({"cause": "service-without-endpoints", "summary": ["default/empty:80", backend]}),
    )?;
    expect(&why("default/local")?, json!({"cause": "service-without-local-endpoints", "summary": [backend]}))?;
    expect(&podpath::why("n1", "shop/web default/web")?, json!({"cause": "hairpin-off"}))?;

    let mut tracer = Tracer::start("n1", "--service default/flaky")?;
    let traffic: Traffic = "real tcp 10.96.0.24:80".parse()?;
    let (mut worked, mut failed) = (false, false);
    eventually("both backends to be picked", || {
        *if traffic.works_now() { &mut worked } else { &mut failed } = true;
        Ok(worked && failed)
    })?;
    let backends = json!([{"address": "10.244.1.99:8080", "answered": 0}, {"address": "10.244.2.7:8080", "failed": 0}]);
    tracer
        .await_finding(
            &json!({"cause": "neighbour-does-not-answer", "backend": "10.244.1.99:8080", "backends": backends}),
        )
        .map(drop)
}

pub fn iptables_nft() -> Result<()> {
    check("iptables", "nft", "iptables-nft table filter")
}

pub fn iptables_legacy() -> Result<()> {
    check("iptables", "legacy", "iptables-legacy table filter")
}

pub fn nftables() -> Result<()> {
    check("nftables", "nft", "nftables table kube-proxy")
}
