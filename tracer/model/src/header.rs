//! What a recording says about itself, ahead of its records.

use serde::Serialize;

use crate::{Clock, Filter, Time};

#[derive(Clone, Debug, Default)]
pub struct Header {
    pub node: String,
    pub versions: Versions,
    pub clock: Clock,
    pub filter: Filter,
    pub redacted: bool,
    pub thinned: Option<Thinned>,
}

/// A ring that traffic has filled keeps only failing flows, and a few healthy ones, from its early part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thinned {
    /// From this time on, no flow is left out.
    pub all_flows_from: Time,
    /// From this time on, no failing flow is left out.
    pub failures_from: Time,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Versions {
    pub podpath: String,
    pub kernel: String,
    pub architecture: String,
    pub os_image: Option<String>,
    pub systemd: Option<String>,
    pub cni: Option<String>,
}
