//! What this kernel lets podpath see.

use serde::Serialize;

/// Something podpath observes with, which a kernel may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Probe {
    Devices,
    Drops,
    DropReasons,
    DropPlaces,
    RouteTables,
    RouteRules,
    Netfilter,
    Vxlan,
}

impl Probe {
    /// What goes unseen without it.
    pub fn shows(self) -> &'static str {
        match self {
            Self::Devices => "packets at devices",
            Self::Drops => "drops",
            Self::DropReasons => "drop reasons",
            Self::DropPlaces => "drop places",
            Self::RouteTables => "route lookups",
            Self::RouteRules => "routing rules",
            Self::Netfilter => "netfilter verdicts",
            Self::Vxlan => "VXLAN calls",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct MissingProbe {
    pub probe: Probe,
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    pub missing: Vec<MissingProbe>,
    /// The devices that have tc programs. Tracepoints watch the others.
    pub tc_devices: Vec<String>,
}

/// Something that a kernel may offer.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Feature {
    pub name: &'static str,
    pub available: bool,
    pub needed_for: &'static str,
}

impl Coverage {
    pub fn lacks(&self, probe: Probe) -> bool {
        self.missing.iter().any(|missing| missing.probe == probe)
    }
}
