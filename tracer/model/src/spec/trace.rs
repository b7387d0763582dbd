//! How a node is to be traced, apart from the filter.

use std::{collections::BTreeSet, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::NamePattern;

#[derive(Clone, Copy, Debug, Default)]
pub struct TraceOptions {
    /// Keep the devices' tracepoints attached.
    pub always_follows: bool,
    /// Send back the packets with which another node's `why` tests a size. Nothing else is ever sent.
    pub echoes: bool,
}

impl TraceOptions {
    /// For the far nodes of a `why`, whose every hop is shown.
    pub const FOR_WHY: Self = Self { always_follows: true, echoes: false };
}

/// What the plugin tells podpath on a node, as a line of JSON on its input. Later lines replace it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Briefing {
    /// The path of a URL among the arguments. It can hold a secret, and the API server's audit log has the arguments.
    pub url_path: String,
    /// `None` for every flow that the arguments admit.
    pub focus: Option<Focus>,
}

/// A filter by name, in terms that a node understands without the API. It admits at least what that filter does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Focus {
    pub addresses: BTreeSet<IpAddr>,
    /// A node knows its own pods' addresses before the API does, and a pod's first connection is often the one to fail.
    pub pods: Vec<NamePattern>,
}
