//! Wires pods as their CNI would, and writes the files that a container runtime would.

use std::{fs, net::IpAddr, path::Path};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::namespace::Namespace;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pod {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub node: String,
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    #[serde(default)]
    pub veth: String,
    pub wiring: Wiring,
    /// The kernel picks the host veth's MAC, as it does for the AWS CNI. The test has to pin that one in the pod.
    #[serde(default)]
    pub has_random_mac: bool,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Wiring {
    /// The AWS VPC CNI, with the device number of the pod's ENI.
    Eni(u32),
    /// The bridge plugin, on `cni0`. The gateway is the first address of the pod's /24 or /64.
    Bridge,
    /// A routed veth with no rules.
    Routed,
    /// A veth that the node has no route to. The gateway is the first address of the pod's /24, and the route has the MTU.
    Cilium,
    /// A routed veth whose host end answers for the gateway by proxy ARP, once the topology turns that on.
    Calico,
    /// As `Cilium`, with a netkit pair.
    Netkit,
    /// A namespace with a CNI result, whose `eth0` the scenario makes.
    ByScenario,
    /// A namespace with only `lo`, and a CNI result for it.
    LoopbackOnly,
    /// A CNI result whose namespace is gone.
    Gone,
    /// Only a folder under `/var/log/pods`.
    LogFolderOnly,
}

impl Pod {
    pub fn is_wired(&self) -> bool {
        self.has_namespace() && !matches!(self.wiring, Wiring::ByScenario | Wiring::LoopbackOnly)
    }

    pub fn has_namespace(&self) -> bool {
        !matches!(self.wiring, Wiring::Gone | Wiring::LogFolderOnly)
    }

    /// The host veth's MAC ends in the last byte of the pod's address, so that scenarios can predict it.
    fn veth_mac(&self) -> String {
        if let Wiring::Calico = self.wiring {
            return "ee:ee:ee:ee:ee:ee".to_owned();
        }
        let last = match self.addresses[0] {
            IpAddr::V4(v4) => v4.octets()[3],
            IpAddr::V6(v6) => v6.octets()[15],
        };
        format!("02:00:00:00:ee:{last:02x}")
    }

    /// `ip -batch` input for the node.
    pub fn node_commands(&self, netns: &str) -> String {
        let veth = &self.veth;
        let mac = if self.has_random_mac { String::new() } else { format!("address {}", self.veth_mac()) };
        let mut lines = vec![format!("link add {veth} {mac} up type veth peer name eth0 netns {netns}")];
        if let Wiring::Netkit = self.wiring {
            // Debian 12's `ip` knows no netkit options, and the kernel names the peer nk0.
            lines = vec![format!("link add {veth} up type netkit"), format!("link set nk0 netns {netns} name eth0")];
        }
        for address in &self.addresses {
            match self.wiring {
                Wiring::Bridge => lines.push(format!("link set {veth} mtu 1430 master cni0")),
                Wiring::Cilium | Wiring::Netkit => {}
                _ => lines.push(format!("route add {address} dev {veth}")),
            }
        }
        lines.join("\n") + "\n"
    }

    /// The node's routing rules for one of the pod's addresses. `ip` takes one address family at a time.
    pub fn rule_commands(&self, address: IpAddr) -> Option<String> {
        let Wiring::Eni(number) = self.wiring else { return None };
        let from = (number > 0).then(|| format!("rule add from {address} lookup {} priority 1536\n", number + 1));
        Some(format!("rule add to {address} lookup main priority 512\n{}", from.unwrap_or_default()))
    }

    /// `ip -batch` input for the pod.
    pub fn own_commands(&self) -> String {
        let mtu = if matches!(self.wiring, Wiring::Bridge | Wiring::Routed) { 1430 } else { 1500 };
        let mut lines = vec!["link set lo up".to_owned()];
        lines.extend(self.is_wired().then(|| format!("link set eth0 mtu {mtu} up")));
        for address in self.addresses.iter().filter(|_| self.is_wired()) {
            let (length, gateway) = match address {
                IpAddr::V4(v4) => (24, IpAddr::from((v4.to_bits() & !0xff | 1).to_be_bytes())),
                IpAddr::V6(v6) => (64, IpAddr::from((v6.to_bits() >> 64 << 64 | 1).to_be_bytes())),
            };
            if let Wiring::Bridge = self.wiring {
                lines.extend([
                    format!("address add {address}/{length} dev eth0"),
                    format!("route add default via {gateway}"),
                ]);
            } else {
                let (gateway, options) = match self.wiring {
                    Wiring::Cilium | Wiring::Netkit => (gateway.to_string(), "mtu 1450"),
                    _ if address.is_ipv4() => ("169.254.1.1".to_owned(), ""),
                    _ => ("fe80::1".to_owned(), ""),
                };
                lines.extend([
                    format!("address add {address} dev eth0"),
                    format!("route add {gateway} dev eth0"),
                    format!("route add default via {gateway} dev eth0 {options}"),
                ]);
                if !matches!(self.wiring, Wiring::Calico | Wiring::Netkit) {
                    lines.push(format!("neighbour add {gateway} lladdr {} dev eth0 nud permanent", self.veth_mac()));
                }
            }
        }
        lines.join("\n") + "\n"
    }

    /// The name of its network, and what the CNI would print.
    pub fn cni_result(&self, sandbox: &str) -> Option<(&'static str, Value)> {
        let (host, inside) = (json!({"name": self.veth}), json!({"name": "eth0", "sandbox": sandbox}));
        let (network, interfaces) = match self.wiring {
            Wiring::LogFolderOnly => return None,
            Wiring::LoopbackOnly => ("cni-loopback", json!([{"name": "lo", "sandbox": sandbox}])),
            Wiring::Eni(number) => (
                "aws-cni",
                json!([host, inside, {"name": "dummy0123456789a", "mac": "0", "sandbox": number.to_string()}]),
            ),
            Wiring::Bridge => ("cbr0", json!([{"name": "cni0"}, host, inside])),
            Wiring::Calico => ("k8s-pod-network", json!([host, inside])),
            Wiring::Cilium | Wiring::Netkit => ("cilium", json!([host, inside])),
            Wiring::Routed | Wiring::Gone => ("routed", json!([host, inside])),
            Wiring::ByScenario => ("direct", json!([inside])),
        };
        let ips: Vec<_> = self
            .addresses
            .iter()
            .map(|address| json!({"address": format!("{address}/{}", if address.is_ipv4() { 32 } else { 128 })}))
            .collect();
        Some((network, json!({"cniVersion": "1.0.0", "interfaces": interfaces, "ips": ips})))
    }

    /// Writes its log folder and libcni's cached result under the node's root.
    pub fn write_records(&self, netns: &str, root: &Path) -> Result<()> {
        let (namespace, name) = self.name.split_once('/').context("a pod's name is NAMESPACE/NAME")?;
        let uid = format!("{UID_START}{netns}");
        fs::create_dir_all(root.join(format!("var/log/pods/{namespace}_{name}_{uid}")))?;
        let sandbox = format!("/var{}", Namespace(netns).path().display());
        let Some((network, result)) = self.cni_result(&sandbox) else { return Ok(()) };
        let file = json!({
            "kind": "cniCacheV1",
            "containerId": netns,
            "config": "e30=",
            "ifName": "eth0",
            "networkName": network,
            "netns": sandbox,
            "cniArgs": [["IgnoreUnknown", "1"], ["K8S_POD_NAMESPACE", namespace], ["K8S_POD_NAME", name], ["K8S_POD_UID", uid]],
            "result": result,
        });
        let folder = root.join("var/lib/cni/results");
        fs::create_dir_all(&folder)?;
        Ok(fs::write(folder.join(format!("{network}-{netns}-eth0")), file.to_string())?)
    }
}

/// What comes before the network namespace's name in a pod's UID.
const UID_START: &str = "0a1b2c3d-";

/// The network namespace of the pod NAMESPACE/NAME, by its log folder under the node's root.
pub fn namespace_of(pod: &str, root: &Path) -> Result<String> {
    let start = format!("{}_{UID_START}", pod.replace('/', "_"));
    let mut folders = fs::read_dir(root.join("var/log/pods"))?.flatten();
    folders
        .find_map(|folder| Some(folder.file_name().to_str()?.strip_prefix(&start)?.to_owned()))
        .context("no such pod")
}
