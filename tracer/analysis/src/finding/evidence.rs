//! What supports a finding, and what was ruled out.

use std::{net::IpAddr, time::Duration};

use podpath_model::{Change, Endpoint, FirewallBackend, Mac, ObjectName, TableId, Tunnel, Tuple};

use super::{Address, Basis, Device, NamedAddress, NamedRule, TrafficSide};
use crate::ClockSync;

#[derive(Clone, Debug)]
pub struct Evidence {
    pub basis: Basis,
    pub fact: Fact,
}

/// Something that supports a finding.
#[derive(Clone, Debug)]
pub enum Fact {
    /// The node's state shows the culprit itself.
    CulpritInState,
    DryRun,
    Resolved {
        server: Endpoint,
        name: String,
        address: IpAddr,
    },
    /// The connection went straight to a backend of this address.
    TriedDirectly(Endpoint),
    PastProxy(podpath_model::Exemption),
    BalancedAtSocket {
        asked: Address,
        used: NamedAddress,
    },
    SocketError(String),
    PodEvent(String),
    SentOn {
        device: Device,
        packet: Tuple,
    },
    OuterPacket(Tunnel),
    ErrorReplyFrom(IpAddr),
    RepliesThroughTunnel {
        peer: IpAddr,
    },
    /// That many connections between the same two ends have worked, the last of them after this one failed.
    OthersAnswered(u32),
    FrameAddressedTo {
        sent_to: Mac,
        device: Device,
        device_mac: Mac,
    },
    NeighbourEntry(NeighbourEntry),
    CniResult {
        pod: String,
        eni: u32,
        table: TableId,
    },
    /// With no CNI result to go by, the table that a rule names is taken to be an ENI's.
    TableOfRule {
        source: IpAddr,
        table: TableId,
    },
    LastRuleToAct(Box<NamedRule>),
    NoRuleActed(Box<NamedRule>),
    RuleMatches(Box<NamedRule>),
    NoRuleMatches,
    SeveralBackends {
        in_use: Vec<FirewallBackend>,
        matched: FirewallBackend,
    },
    NoConntrackEntry,
    ConntrackExpectsReply(Tuple),
    CiliumReason(u8),
    QdiscDrops(u32),
    ListenOverflows(u64),
    CounterRose(u64),
    PodHasOwnFault(String),
    SelectedByPolicies(PolicySelection),
    LargestArrival {
        node: String,
        bytes: u32,
    },
    /// The node's records cover the time and the traffic, and do not have the packet.
    NeverArrived {
        node: String,
        clocks: ClockSync,
    },
    /// The node's records do not have the packet, and need not have.
    ArrivalUnknown {
        node: String,
        gap: CoverageGap,
    },
}

#[derive(Clone, Debug)]
pub struct NeighbourEntry {
    pub place: String,
    pub device: Device,
    pub address: IpAddr,
    pub mac: Mac,
    pub is_permanent: bool,
}

/// The NetworkPolicies that limit one side of a pod's traffic.
#[derive(Clone, Debug)]
pub struct PolicySelection {
    pub pod: ObjectName,
    pub side: TrafficSide,
    pub policies: Vec<String>,
}

/// Why a node might not have seen a packet that did reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoverageGap {
    ClocksUnrelated,
    FilteredOut,
    NotTracingThen,
    LostEvents,
    NoDeviceProbes,
    Summed,
}

/// Something that was checked and found right, before the blame went elsewhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuledOut {
    /// The pod's links, address, gateway and routes.
    Wiring {
        pod: String,
    },
    WayOut {
        node: String,
        to: IpAddr,
        has_tunnel: bool,
    },
    /// The node's drops were traced, and the packet was not among them.
    Drop {
        node: String,
    },
}

/// A change to a route, rule, link or neighbour on a failed packet's way.
#[derive(Clone, Debug)]
pub struct RecentChange {
    pub place: String,
    pub change: Change,
    /// How long before the packet was sent.
    pub before: Duration,
    /// The process that made it.
    pub by: Option<String>,
}
