//! The state that is too costly to keep current, read when a failure calls for it.

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc};

use serde::Serialize;

use super::{Endpoint, IfIndex, Ipsec, NetnsId, Protocol, Reading, Ruleset, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetnsSnapshot {
    pub netns: NetnsId,
    /// When the reading began.
    pub time: Time,
    /// By their paths under `/proc/sys/net`.
    pub sysctls: Reading<BTreeMap<String, i64>>,
    pub listeners: Reading<Vec<Listener>>,
    /// How often a full accept queue has turned a connection away.
    pub listen_overflows: Reading<u64>,
    /// How full the machine's neighbour tables are, for IPv4 and for IPv6.
    pub neighbour_tables: Reading<[Option<TableUse>; 2]>,
    pub ruleset: Reading<Arc<Ruleset>>,
    pub tc_programs: Reading<Vec<TcProgram>>,
    /// The qdiscs that can hold packets. In formats 1 and 2, only those that have dropped some.
    pub queues: Reading<Vec<Queue>>,
    pub virtual_services: Reading<Vec<VirtualService>>,
    /// Those that were seen to run in the node's namespace. podpath may not see the node's processes at all.
    pub daemons: Vec<NetworkDaemon>,
    pub ipsec: Reading<Ipsec>,
    /// The neighbours in state INCOMPLETE or FAILED, each with its device. Empty if they could not be read.
    pub silent_neighbours: Vec<(IfIndex, IpAddr)>,
}

/// A program that configures links and routes, and can undo a CNI's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkDaemon {
    Networkd { keeps_foreign_rules: bool },
    NetworkManager,
    Udevd { keeps_veth_macs: bool },
}

impl NetworkDaemon {
    /// The daemon of that process name, as it is set up by default. The kernel keeps 15 characters of a name.
    pub fn named(process: &str) -> Option<Self> {
        match process {
            "systemd-network" => Some(Self::Networkd { keeps_foreign_rules: false }),
            "NetworkManager" => Some(Self::NetworkManager),
            "systemd-udevd" => Some(Self::Udevd { keeps_veth_macs: false }),
            _ => None,
        }
    }
}

/// The parts of a snapshot, each of which is read on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StatePart {
    FirewallRules,
    Sysctls,
    Listeners,
    ListenOverflows,
    NeighbourTables,
    TcPrograms,
    Qdiscs,
    IpvsServices,
    Ipsec,
}

impl NetnsSnapshot {
    /// The parts that could not be read, each with its error.
    pub fn failures(&self) -> impl Iterator<Item = (StatePart, &str)> {
        let errors = [
            (StatePart::FirewallRules, self.ruleset.error()),
            (StatePart::Sysctls, self.sysctls.error()),
            (StatePart::Listeners, self.listeners.error()),
            (StatePart::ListenOverflows, self.listen_overflows.error()),
            (StatePart::NeighbourTables, self.neighbour_tables.error()),
            (StatePart::TcPrograms, self.tc_programs.error()),
            (StatePart::Qdiscs, self.queues.error()),
            (StatePart::IpvsServices, self.virtual_services.error()),
            (StatePart::Ipsec, self.ipsec.error()),
        ];
        errors.into_iter().filter_map(|(part, error)| Some((part, error?)))
    }

    pub fn sysctl(&self, path: &str) -> Option<i64> {
        self.sysctls.value()?.get(path).copied()
    }

    /// For the IPv4 settings of which the kernel takes the higher, `all`'s or the device's: that one's path and value.
    pub fn higher_sysctl(&self, device: &str, name: &str) -> Option<(String, i64)> {
        let paths = ["all", device].map(|folder| format!("ipv4/conf/{folder}/{name}"));
        paths
            .into_iter()
            .filter_map(|path| self.sysctl(&path).map(|value| (path, value)))
            .max_by_key(|(_, value)| *value)
    }

    pub fn programs_at(&self, device: IfIndex, on_ingress: bool) -> Vec<&str> {
        let attached =
            self.tc_programs.items().filter(|program| (program.device, program.on_ingress) == (device, on_ingress));
        attached.map(|program| &*program.name).collect()
    }

    /// The device's qdisc that is likeliest to have held a packet: one that delays by design, or else the first real one.
    pub fn holding_queue(&self, device: IfIndex) -> Option<&Queue> {
        let rank = |queue: &&Queue| match queue.description.split(' ').next() {
            Some("netem" | "tbf") => 0,
            Some("mq" | "mqprio" | "noqueue") => 2,
            _ => 1,
        };
        self.queues.items().filter(|queue| queue.device == device).min_by_key(rank)
    }

    pub fn virtual_service(&self, protocol: Protocol, endpoint: Endpoint) -> Option<&VirtualService> {
        self.virtual_services.items().find(|service| (service.protocol, service.endpoint) == (protocol, endpoint))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableUse {
    pub entries: i64,
    pub limit: i64,
}

impl TableUse {
    pub fn is_fuller_than(self, percent: i64) -> bool {
        self.entries.saturating_mul(100) >= self.limit.saturating_mul(percent)
    }

    /// Whether it is about to make the kernel drop packets.
    pub fn is_nearly_full(self) -> bool {
        self.is_fuller_than(90)
    }
}

/// A qdisc.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queue {
    pub device: IfIndex,
    /// Its kind and main setting, as `tc` prints them.
    pub description: String,
    pub drops: u32,
}

/// IPVS's name for one address and port of a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VirtualService {
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    /// The backends that take new connections.
    pub backends: Vec<Endpoint>,
}

impl fmt::Display for VirtualService {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.protocol, self.endpoint)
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
