//! The pieces of a lab that the sweep changes, and the culprits that count as naming each.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Deserialize, Serialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Piece {
    /// The lab as it was built.
    Nothing,
    LinkDown {
        device: String,
    },
    LinkDetached {
        device: String,
    },
    HairpinOff {
        device: String,
    },
    /// `addresses` are the device's.
    MacChanged {
        device: String,
        addresses: Vec<IpAddr>,
    },
    MtuShrunk {
        device: String,
    },
    AddressDeleted {
        device: String,
    },
    AddressChanged {
        device: String,
    },
    /// The device has got a pod's address as well.
    AddressDuplicated {
        device: String,
        address: IpAddr,
    },
    RouteDeleted {
        table: String,
        prefix: IpNet,
    },
    /// `address` is the rule's `from` or `to`.
    RuleDeleted {
        priority: u32,
        address: Option<IpAddr>,
    },
    NeighbourDeleted {
        device: String,
        address: IpAddr,
    },
    NeighbourChanged {
        device: String,
        address: IpAddr,
    },
    FdbDeleted {
        device: String,
        mac: String,
    },
    FdbChanged {
        device: String,
        mac: String,
    },
    SysctlFlipped {
        name: String,
    },
    /// `targets` are the chains that the rule jumped to.
    FirewallRuleDeleted {
        table: String,
        chain: String,
        targets: Vec<String>,
        purpose: Purpose,
        rule: String,
    },
    SetMemberDeleted {
        set: String,
        purpose: Purpose,
    },
    RouteInserted {
        prefix: IpNet,
    },
    RuleInserted {
        priority: u32,
    },
    /// Each of these four is the first rule of its chain.
    DropInserted {
        table: String,
        chain: String,
    },
    DnatInserted {
        table: String,
        chain: String,
    },
    SnatInserted {
        table: String,
        chain: String,
    },
    /// `priority` is that of the routing rule that was added to act on the mark, if there was none.
    MarkInserted {
        table: String,
        chain: String,
        priority: Option<u32>,
    },
    /// A setting of a tunnel's device. `local` is its new source address, if that was the one.
    TunnelChanged {
        local: Option<IpAddr>,
    },
    /// The peer is gone, or has another endpoint or fewer AllowedIPs.
    WireguardPeerChanged {
        device: String,
    },
    /// One of WireGuard or IPsec.
    KeyChanged,
    IpsecStateDeleted {
        from: IpAddr,
        to: IpAddr,
    },
    /// It has another SPI or request id.
    IpsecStateChanged {
        from: IpAddr,
        to: IpAddr,
    },
    IpsecPolicyDeleted {
        direction: String,
    },
    /// It blocks its packets, or wants them in the clear.
    IpsecPolicyChanged,
}

/// What a firewall rule or a set's member leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    Dnat,
    Snat,
    Other,
}

impl Piece {
    pub fn kind(&self) -> &'static str {
        self.into()
    }

    pub fn may_heal(&self) -> bool {
        matches!(self, Self::WireguardPeerChanged { .. } | Self::TunnelChanged { .. })
    }

    /// One node's state cannot show that such a piece disagrees with the other node.
    pub fn needs_both_nodes(&self) -> bool {
        matches!(
            self,
            Self::MacChanged { .. }
                | Self::MtuShrunk { .. }
                | Self::AddressChanged { .. }
                | Self::NeighbourChanged { .. }
                | Self::FdbChanged { .. }
                | Self::TunnelChanged { .. }
                | Self::WireguardPeerChanged { .. }
                | Self::KeyChanged
                | Self::IpsecStateChanged { .. }
                | Self::IpsecPolicyDeleted { .. }
                | Self::IpsecPolicyChanged
        )
    }

    /// Whether a finding's culprit is this piece, which is in the pod or node `place`, on `node`.
    pub fn is_named_by(&self, finding: &Value, place: &str, node: &str) -> bool {
        let culprit = &finding["culprit"];
        let is = |kind: &str, values: Value| {
            let mut values = values.as_object().into_iter().flatten();
            culprit["kind"] == kind && values.all(|(name, value)| culprit[name] == *value)
        };
        // A stale entry and the MAC that it no longer matches are one fault, and the entry is somewhere else.
        if let Self::MacChanged { device, addresses } = self {
            let is_entry = |address| is("neighbour-entry", json!({"address": address}));
            if addresses.iter().any(is_entry) || is("gateway-entry", json!({"device": device})) {
                return true;
            }
        }
        // Where two nodes must have the same setting, nothing says which of them has the right one.
        let is_disagreement = match self {
            Self::TunnelChanged { .. } => is("tunnel-settings", json!({})),
            Self::KeyChanged | Self::IpsecStateChanged { .. } => is("decryption", json!({})),
            _ => false,
        };
        let is_here = match culprit["place"].as_str().or(culprit["pod"].as_str()) {
            Some(named) => named == place,
            None => finding["node"] == node,
        };
        let is_first_rule = |table, chain| is("firewall-rule", json!({"table": table, "chain": chain, "position": 1}));
        let is_missing_nat = |purpose: &Purpose| match purpose {
            Purpose::Dnat => is("missing-service-rule", json!({})) || is("service-rules", json!({})),
            Purpose::Snat => is("missing-snat", json!({})),
            Purpose::Other => false,
        };
        let is_piece = match self {
            Self::Nothing => false,
            Self::LinkDown { device } => is("link-down", json!({"device": device})),
            Self::LinkDetached { device } => is("bridge-port", json!({"device": device})),
            Self::HairpinOff { device } => is("hairpin", json!({"device": device})),
            Self::MacChanged { device, .. } => is("wrong-mac", json!({"device": device})),
            Self::MtuShrunk { device } => is("mtu", json!({"device": device})),
            Self::AddressDeleted { device } => {
                is("missing-address", json!({"device": device})) || is("pod-address", json!({}))
            }
            Self::AddressChanged { device } => {
                is("wrong-address", json!({"device": device})) || is("missing-address", json!({"device": device}))
            }
            Self::AddressDuplicated { device, address } => {
                is("duplicate-address", json!({"device": device, "address": address}))
            }
            Self::RouteDeleted { table, prefix } => {
                let destination = culprit["destination"].as_str().and_then(parse_prefix);
                let is_covered = destination.is_some_and(|destination| prefix.contains(&destination));
                is("missing-route", json!({})) && is_covered || is("route-table", json!({"table": table}))
            }
            Self::RuleDeleted { priority, address } => {
                let has_address = |address| culprit["from"] == json!(address) || culprit["to"] == json!(address);
                is("missing-rule", json!({"priority": priority})) && address.is_none_or(has_address)
            }
            Self::NeighbourDeleted { device, address } => {
                let entry = json!({"device": device, "address": address});
                is("missing-neighbour", entry.clone()) || is("neighbour", entry)
            }
            Self::NeighbourChanged { device, address } => {
                is("neighbour-entry", json!({"device": device, "address": address}))
                    || is("gateway-entry", json!({"gateway": address}))
            }
            Self::FdbDeleted { device, mac } | Self::FdbChanged { device, mac } => {
                is("fdb-entry", json!({"device": device, "mac": mac}))
            }
            Self::SysctlFlipped { name } => is("sysctl", json!({"name": name})),
            Self::FirewallRuleDeleted { table, chain, targets, purpose, .. } => {
                let lacks_rule = |chain| is("missing-firewall-rule", json!({"table": table, "chain": chain}));
                lacks_rule(chain) || targets.iter().any(lacks_rule) || is_missing_nat(purpose)
            }
            Self::SetMemberDeleted { set, purpose } => {
                is("missing-set-member", json!({"set": set})) || is_missing_nat(purpose)
            }
            Self::RouteInserted { prefix } => is("route", json!({"table": "main", "prefix": prefix})),
            Self::RuleInserted { priority } => is("route", json!({"rule": priority})),
            Self::DropInserted { table, chain }
            | Self::DnatInserted { table, chain }
            | Self::SnatInserted { table, chain } => is_first_rule(table, chain),
            Self::MarkInserted { table, chain, priority } => {
                is_first_rule(table, chain) || priority.is_some_and(|priority| is("route", json!({"rule": priority})))
            }
            Self::TunnelChanged { local } => local.is_some() && is("missing-address", json!({"address": local})),
            Self::WireguardPeerChanged { device } => is("wireguard-peer", json!({"device": device})),
            Self::KeyChanged => false,
            Self::IpsecStateDeleted { from, to } | Self::IpsecStateChanged { from, to } => {
                is("ipsec-state", json!({"from": from, "to": to}))
            }
            Self::IpsecPolicyDeleted { direction } => is("missing-ipsec-policy", json!({"direction": direction})),
            Self::IpsecPolicyChanged => is("ipsec-policy", json!({})) || is("missing-ipsec-policy", json!({})),
        };
        is_disagreement || is_here && is_piece
    }
}

/// Reads a prefix as `ip` prints it, where a single address has no length.
pub fn parse_prefix(text: &str) -> Option<IpNet> {
    if text == "default" {
        return Some(IpNet::default());
    }
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}
