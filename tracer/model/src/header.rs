//! What a recording says about itself, ahead of its records.

use serde::{Deserialize, Serialize};

use crate::{Clock, Filter};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub node: String,
    pub versions: Versions,
    pub clock: Clock,
    pub filter: Filter,
    pub redacted: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Versions {
    pub podpath: String,
    pub kernel: String,
    pub architecture: String,
    pub os_image: Option<String>,
    pub systemd: Option<String>,
    pub cni: Option<String>,
}
