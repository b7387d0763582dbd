//! What this kernel lets podpath see.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde::Serialize;

use super::{Protocol, Tuple};

/// Something podpath observes with, which a kernel may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum KernelProbe {
    Devices,
    Drops,
    DropReasons,
    DropPlaces,
    RouteTables,
    RouteRules,
    Netfilter,
    Vxlan,
    Queues,
}

impl KernelProbe {
    /// As in JSON and the docs.
    pub fn id(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct MissingProbe {
    pub probe: KernelProbe,
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    pub missing: Vec<MissingProbe>,
    /// The devices that have tc programs.
    pub tc_devices: Vec<String>,
    pub tier: Tier,
}

/// How closely packets are watched. In every tier, each drop is seen, and each packet that enters or leaves the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tier {
    /// Tracepoints watch every device of the node and its pods that has no tc programs.
    #[default]
    Following,
    /// One tracepoint sees what devices send. Only the devices that lead to no pod are seen to receive.
    CountingByTracepoint,
    /// Only tc programs watch devices.
    CountingByTc,
}

/// Something that a kernel may offer.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Feature {
    pub name: &'static str,
    pub available: bool,
    pub needed_for: &'static str,
}

impl Coverage {
    pub fn lacks(&self, probe: KernelProbe) -> bool {
        self.missing.iter().any(|missing| missing.probe == probe)
    }
}

/// The packets that the kernel programs report. Each part that is given must match.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    pub addresses: Option<BTreeSet<IpNet>>,
    pub ports: Vec<u16>,
    pub protocols: Vec<Protocol>,
    /// Follow every selected packet, and not only the first of each kind.
    pub follow_all: bool,
}

impl Selection {
    pub fn admits(&self, Tuple { protocol, src, dst }: Tuple) -> bool {
        let has_an_end = |range: &IpNet| range.contains(&src.address) || range.contains(&dst.address);
        (self.protocols.is_empty() || self.protocols.contains(&protocol))
            && (self.ports.is_empty() || self.ports.contains(&src.port) || self.ports.contains(&dst.port))
            && self.addresses.as_ref().is_none_or(|ranges| ranges.iter().any(has_an_end))
    }
}
