//! The programs that were found to carry a node's traffic.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Datapath {
    pub program: Program,
    /// `None` if the program has one mode, or the node does not show which it is in.
    pub mode: Option<Mode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
    AwsCni,
    Flannel,
    Calico,
    Cilium,
    KubeRouter,
    Ovn,
    KubeProxy,
    NodeLocalDns,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Pod traffic crosses the network as it is.
    Routed,
    Vxlan,
    Geneve,
    Ipip,
    Wireguard,
    /// It enforces network policy, and another program connects the nodes.
    PolicyOnly,
    Iptables,
    Nftables,
    Ipvs,
}

/// As `ip xfrm policy` spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum IpsecDirection {
    Out,
    Fwd,
}
