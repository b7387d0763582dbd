//! The real kube-proxy on n1 of the VXLAN lab, fed by a real API server, and a pod wired by the real bridge plugin.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::{Value, json};

use super::{KUBECONFIG, WORK, create, installed, kubectl, node, start, start_control_plane};
use crate::{
    lab::{self, Lab, mount_tmpfs},
    namespace::Namespace,
    podpath::eventually,
    process::Process,
    settings,
    traffic::Traffic,
};

/// A Service and its EndpointSlice. Each backend is an address and its node.
pub fn service(name: &str, host: u8, extra: Value, backends: &[(&str, &str)]) -> [Value; 2] {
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
    create("default", services.into_iter().flatten().chain([node(1)]))?;
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.10"}]}}});
    kubectl(&format!("patch service web --subresource status --type merge --patch {status}"), "").map(drop)
}

pub fn wire_real_pod() -> Result<()> {
    use_nodes_cni_folder()?;
    Namespace("real").create()?;
    let ipam = json!({"type": "static", "addresses": [{"address": "10.244.1.50/24"}], "routes": [{"dst": "0.0.0.0/0", "gw": "10.244.1.1"}]});
    add_to_network(
        "cbr0",
        json!({"type": "bridge", "bridge": "cni0", "mtu": 1430, "ipam": ipam}),
        "default/real",
        "eth0",
    )
}

/// libcni writes its results under `/var/lib/cni`, which for this test's mounts becomes n1's folder.
pub fn use_nodes_cni_folder() -> Result<()> {
    mount_tmpfs(Path::new("/var/lib"))?;
    Ok(symlink(lab::root_of("n1").join("var/lib/cni"), "/var/lib/cni")?)
}

/// Runs a real plugin on n1. The pod's network namespace has the pod's name.
pub fn add_to_network(network: &str, plugin: Value, pod: &str, interface: &str) -> Result<()> {
    const FOLDER: &str = "/run/net.d";
    let (namespace, name) = pod.split_once('/').context("a pod's name is NAMESPACE/NAME")?;
    fs::create_dir_all(FOLDER)?;
    let list = json!({"cniVersion": "1.0.0", "name": network, "plugins": [plugin]});
    fs::write(format!("{FOLDER}/{network}.conflist"), list.to_string())?;
    let (plugins, tool) = (installed("lib/cni")?, installed("bin/cnitool")?);
    let arguments = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}");
    let script = format!(
        "CNI_PATH='{}' NETCONFPATH={FOLDER} CNI_IFNAME={interface} CNI_ARGS='{arguments}' '{}' add {network} /run/netns/{name}",
        plugins.display(),
        tool.display()
    );
    Namespace("n1").shell(&script).map(drop)
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    IptablesNft,
    IptablesLegacy,
    Nftables,
    Ipvs,
}

impl Mode {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    /// Loads what [`Self::print_rules`] printed, for machines that are too slow for the real programs.
    pub fn load_saved_rules(self) -> Result<()> {
        let script = fs::read_to_string(settings().data.join("kube-proxy").join(self.name()).with_extension("sh"))?;
        Namespace("n1").shell(&format!("nft flush ruleset\n{script}")).map(drop)
    }

    /// Prints kube-proxy's rules as a script that loads them again.
    pub fn print_rules(self) -> Result<()> {
        let _lab = Lab::build("vxlan")?;
        let _cluster = self.start_cluster()?;
        // In IPVS mode the Services work before these rules are written.
        eventually("the last rules", || {
            Ok(self != Self::Ipvs || Namespace("n1").shell("iptables-nft-save")?.contains("MASQUERADE"))
        })?;
        // nfacct only counts, into objects that kube-proxy makes as it starts.
        let iptables =
            ("iptables-nft-save | sed -E '/^#/d; s/ -m nfacct --nfacct-name +[a-z_]+//'", "iptables-nft-restore");
        let addresses = "echo link add kube-ipvs0 type dummy; ip -o -4 address show kube-ipvs0 | awk '{print \"address add\", $4, \"dev\", $2}'";
        let parts: &[_] = match self {
            Self::IptablesNft => &[iptables],
            Self::IptablesLegacy => &[("iptables-legacy-save | grep -v '^#'", "iptables-legacy-restore")],
            Self::Nftables => &[("nft list table ip kube-proxy", "nft -f -")],
            Self::Ipvs => &[
                (addresses, "ip -batch -"),
                ("ipvsadm --save --numeric", "ipvsadm --restore"),
                ("sysctl net.ipv4.vs.conntrack net.ipv4.vs.expire_nodest_conn", "sysctl -p /proc/self/fd/0"),
                ("ipset save | grep -v KUBE-6-", "ipset restore"),
                iptables,
            ],
        };
        println!("# What kube-proxy made of the lab's Services, from `podpath-lab kube-proxy-rules {}`.", self.name());
        for (save, load) in parts {
            println!("{load} <<'END'\n{}END", Namespace("n1").shell(save)?);
        }
        Ok(())
    }

    /// Returns once the Services work.
    pub fn start_cluster(self) -> Result<[Process; 3]> {
        Namespace("n1").shell("nft flush ruleset")?;
        let [etcd, server] = start_control_plane()?;
        create_services()?;

        let tools = Path::new(WORK).join("tools");
        fs::create_dir(&tools)?;
        let backend = if self == Self::IptablesLegacy { "legacy" } else { "nft" };
        for family in ["iptables", "ip6tables"] {
            for job in ["", "-save", "-restore"] {
                symlink(format!("/usr/sbin/xtables-{backend}-multi"), tools.join(format!("{family}{job}")))?;
            }
        }
        let name = self.name();
        let mode = name.split('-').next().unwrap_or_default();
        // With these options kube-proxy changes no machine-wide setting.
        let options = format!(
            "--kubeconfig {KUBECONFIG} --hostname-override n1 --proxy-mode {mode} --cluster-cidr 10.244.0.0/16 --oom-score-adj=0 \
             --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"
        );
        let proxy = start("kube-proxy", &options, &tools.to_string_lossy())?;
        let traffic = ["cart tcp 10.96.0.20:80".parse::<Traffic>()?, "cart tcp 192.0.2.10:80".parse()?];
        eventually("kube-proxy's rules", || Ok(traffic.iter().all(Traffic::works_now)))?;
        Ok([proxy, server, etcd])
    }
}
