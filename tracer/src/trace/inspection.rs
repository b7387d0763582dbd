//! The state that is too costly to keep current, read when a failure calls for it.

use std::{collections::BTreeMap, sync::Arc};

use super::{Endpoint, IfIndex, NetnsId, Protocol, Ruleset, Time};

#[derive(Clone, Debug, Default)]
pub struct Inspection {
    pub netns: NetnsId,
    /// When the reading began.
    pub time: Time,
    /// By their paths under `/proc/sys/net`.
    pub sysctls: BTreeMap<String, i64>,
    pub listeners: Vec<Listener>,
    /// How often a full accept queue has turned a connection away.
    pub listen_overflows: u64,
    /// The machine's entries for IPv4 and for IPv6, where this namespace can see them.
    pub neighbour_entries: [Option<i64>; 2],
    pub ruleset: Arc<Ruleset>,
    pub tc_programs: Vec<TcProgram>,
}

impl Inspection {
    pub fn sysctl(&self, path: &str) -> Option<i64> {
        self.sysctls.get(path).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    /// Connections that wait to be accepted.
    pub queued: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TcProgram {
    pub device: IfIndex,
    pub on_ingress: bool,
    pub name: String,
}
