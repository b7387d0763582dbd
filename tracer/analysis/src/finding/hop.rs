//! One step of a packet's path.

use std::net::IpAddr;

use ipnet::IpNet;
use podpath_model::{
    DeviceKind, Endpoint, Frame, HookResult, NetfilterHook, NetnsId, Observer, Protocol, Rejection, TableId, Tunnel,
    Tuple,
};
use serde::Serialize;

use super::{Address, Basis, Device, NamedAddress, NamedRule};
use crate::flow::{Direction, DropDetails};

#[derive(Clone, Debug)]
pub struct Hop {
    pub direction: Direction,
    pub place: PlaceKind,
    /// The pod's or node's name. Empty in the network between nodes.
    pub name: String,
    pub netns: NetnsId,
    pub step: HopStep,
    pub basis: Basis,
    /// The kind of program that saw it.
    pub seen_by: Option<Observer>,
    /// Since the packet was first seen on this node.
    pub microseconds: Option<u64>,
    /// The packet as a device had it.
    pub link: Option<LinkDetails>,
    pub by: Option<AppliedBy>,
    /// Nothing happened here that a short answer needs.
    pub is_minor: bool,
}

impl Hop {
    pub fn new(direction: Direction, place: PlaceKind, name: String, netns: NetnsId, step: HopStep) -> Self {
        Self {
            direction,
            place,
            name,
            netns,
            step,
            basis: Basis::Observed,
            seen_by: None,
            microseconds: None,
            link: None,
            by: None,
            is_minor: false,
        }
    }

    pub fn route(&self) -> Option<&RouteDecision> {
        if let HopStep::Route(route) = &self.step { Some(route) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PlaceKind {
    Pod,
    Node,
    Network,
}

#[derive(Clone, Debug)]
pub enum HopStep {
    In {
        device: Device,
        packet: Tuple,
    },
    Out {
        device: Device,
        packet: Tuple,
    },
    /// `at_socket` means that a cgroup program chose the backend before there was a packet.
    Dnat {
        from: Address,
        to: NamedAddress,
        at_socket: bool,
    },
    Snat {
        from: Address,
        to: Address,
    },
    Route(RouteDecision),
    /// Passed from port to port, without being routed.
    Bridge {
        device: Device,
    },
    /// Sent to a device by a tc program, past routing.
    Redirect {
        device: Device,
    },
    Netfilter {
        hook: NetfilterHook,
        verdict: Option<HookResult>,
    },
    /// The device has no name if an IPsec policy did it.
    Encapsulate {
        device: Device,
        tunnel: Option<Tunnel>,
    },
    Decapsulate {
        tunnel: Option<Tunnel>,
    },
    /// Between two nodes that were both traced.
    Network {
        from: String,
        to: String,
        arrived: bool,
    },
    Drop {
        details: DropDetails,
        device: Option<Device>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct LinkDetails {
    pub device_kind: Option<DeviceKind>,
    pub frame: Option<Frame>,
    /// From the outermost IP header on.
    pub length: u32,
    pub ttl: u8,
}

/// The rule or program that translated, marked or redirected the packet.
#[derive(Clone, Debug)]
pub enum AppliedBy {
    /// `backends` is how many the rules could have picked.
    NatRule {
        rule: Box<NamedRule>,
        basis: Basis,
        backends: usize,
    },
    MarkRule {
        rule: Box<NamedRule>,
        basis: Basis,
        mark: u32,
    },
    Ipvs {
        protocol: Protocol,
        service: Endpoint,
        backends: usize,
    },
    /// All that are attached at the device's ingress, since no probe says which one acted.
    TcPrograms {
        device: Device,
        programs: Vec<String>,
    },
}

impl AppliedBy {
    pub fn basis(&self) -> Basis {
        match self {
            Self::NatRule { basis, .. } | Self::MarkRule { basis, .. } => *basis,
            Self::Ipvs { .. } | Self::TcPrograms { .. } => Basis::Inferred,
        }
    }
}

#[derive(Clone, Debug)]
pub struct RouteDecision {
    pub mark: u32,
    /// In order. Empty if the routes as read would not have sent the packet to `device`.
    pub tables: Vec<TableTried>,
    /// The way out, if one was found.
    pub device: Option<Device>,
    pub basis: Basis,
}

impl RouteDecision {
    /// All that was tried, less the miss in the local table that every forwarded packet has.
    pub fn notable(&self) -> impl Iterator<Item = &TableTried> {
        self.tables.iter().filter(|tried| !(tried.missed() && tried.table == Some(TableId::LOCAL)))
    }

    pub fn winner(&self) -> Option<&TableTried> {
        self.tables.last().filter(|tried| !tried.missed())
    }

    pub fn leaves_by(&self, device: podpath_model::IfIndex) -> bool {
        self.device.as_ref().is_some_and(|own| own.index == device)
    }

    /// The destination of the route that won.
    pub fn prefix(&self) -> Option<IpNet> {
        self.winner()?.result.prefix()
    }

    pub fn next_hop(&self) -> Option<IpAddr> {
        match self.winner()?.result {
            RouteResult::Forward { gateway, .. } => gateway,
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct TableTried {
    /// The priority of the rule that named the table.
    pub rule: Option<u32>,
    pub rule_basis: Basis,
    /// `None` for a rule that rejects by itself.
    pub table: Option<TableId>,
    pub result: RouteResult,
}

impl TableTried {
    pub fn missed(&self) -> bool {
        self.result == RouteResult::NoRoute
    }
}

/// No probe gives a route's prefix. It is looked up in the node's state, and is `None` if that disagrees with the probe.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "result", rename_all = "kebab-case")]
pub enum RouteResult {
    NoRoute,
    Reject {
        #[serde(serialize_with = "super::as_text")]
        rejection: Rejection,
        prefix: Option<IpNet>,
    },
    Local {
        prefix: Option<IpNet>,
    },
    Forward {
        prefix: Option<IpNet>,
        gateway: Option<IpAddr>,
        device: Device,
    },
}

impl RouteResult {
    pub fn prefix(&self) -> Option<IpNet> {
        match self {
            Self::NoRoute => None,
            Self::Reject { prefix, .. } | Self::Local { prefix } | Self::Forward { prefix, .. } => *prefix,
        }
    }
}
