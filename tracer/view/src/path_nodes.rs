//! A path as the few boxes that a picture of it needs.

use podpath_analysis::{Finding, Hop, HopStep, PlaceKind, RouteDecision, Verdict, flow::Direction};
use podpath_model::{DeviceKind, Tunnel};

use crate::{clean, words};

/// One box. Its text has been made safe for a terminal.
#[derive(Clone, Debug)]
pub struct PathNode {
    pub direction: Direction,
    /// The node or pod that it is in. Empty between them.
    pub place: String,
    pub kind: PathNodeKind,
    pub name: String,
    /// The address that the packet starts from or has come to, or its tunnel's far end.
    pub address: Option<String>,
    pub microseconds: Option<u64>,
    /// Its number among the finding's hops.
    pub hop: usize,
    /// The packet got no further.
    pub is_death: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathNodeKind {
    Pod,
    Device(DeviceKind),
    Dnat,
    Snat,
    UndoDnat,
    UndoSnat,
    Route,
    Bridge,
    Redirect,
    Netfilter,
    Encapsulate,
    Decapsulate,
    /// Between two nodes that were both traced.
    Network,
    /// What lies behind an uplink, where nothing was traced.
    Untraced,
    Drop,
}

impl PathNodeKind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Pod => "pod",
            Self::Device(kind) => words::device_kind(kind),
            Self::Dnat => "DNAT",
            Self::Snat => "SNAT",
            Self::UndoDnat => "un-DNAT",
            Self::UndoSnat => "un-SNAT",
            Self::Route => "route",
            Self::Bridge => "bridge",
            Self::Redirect => "redirect",
            Self::Netfilter => "netfilter",
            Self::Encapsulate => "encap",
            Self::Decapsulate => "decap",
            Self::Network | Self::Untraced => "network",
            Self::Drop => "dropped",
        }
    }
}

pub fn path_nodes(finding: &Finding) -> Vec<PathNode> {
    let is_tunnel = |node: &PathNode| matches!(node.kind, PathNodeKind::Device(DeviceKind::Tunnel(_)));
    let mut nodes: Vec<PathNode> = Vec::new();
    let mut was_just_encapsulated = false;
    for (index, hop) in finding.hops.iter().enumerate().filter(|(_, hop)| !hop.is_minor) {
        let node = of_hop(index, hop);
        let last = nodes.last_mut().filter(|last| last.direction == hop.direction);
        match (&hop.step, last) {
            // A tunnel is one box, with the outer packet's way out.
            (HopStep::Encapsulate { tunnel, .. }, Some(last)) if is_tunnel(last) => {
                last.address = tunnel.map(|outer| format!("to {}", outer.dst_label()));
            }
            (HopStep::Route(route), Some(last))
                if is_tunnel(last) && route.device.is_some() && was_just_encapsulated => {}
            (HopStep::In { .. }, Some(last)) if last.kind == PathNodeKind::Decapsulate => {
                *last = PathNode { address: last.address.take(), ..node };
            }
            // A bridge matters only to packets that it passes from port to port.
            (_, Some(_)) if node.kind == PathNodeKind::Device(DeviceKind::Bridge) => {}
            _ => nodes.push(node),
        }
        was_just_encapsulated = matches!(hop.step, HopStep::Encapsulate { .. });
    }
    add_untraced_network(finding, &mut nodes);
    // It arrived, and found no socket that would take it.
    if finding.verdict == Verdict::Dropped
        && nodes.iter().all(|node| !node.is_death)
        && let Some(last) = nodes.last_mut()
    {
        last.is_death = true;
    }
    nodes
}

/// Adds a box after the last uplink that a packet left by without being seen again.
fn add_untraced_network(finding: &Finding, nodes: &mut Vec<PathNode>) {
    let leaves_sight = |&index: &usize| {
        let node = &nodes[index];
        let is_uplink =
            matches!(node.kind, PathNodeKind::Device(DeviceKind::Eni | DeviceKind::Uplink | DeviceKind::Unknown));
        let is_sent = matches!(finding.hops[node.hop].step, HopStep::Out { .. });
        is_uplink && is_sent && nodes.get(index + 1).is_none_or(|next| next.direction != node.direction)
    };
    let Some(exit) = (0..nodes.len()).rfind(leaves_sight) else { return };
    let has_reply = nodes[exit].direction == Direction::Request && exit + 1 < nodes.len();
    let is_death = finding.verdict == Verdict::Lost && exit + 1 == nodes.len();
    let name = match finding.verdict {
        _ if is_death => "no reply",
        Verdict::Refused if has_reply => "refused",
        _ if has_reply => "answered",
        _ => "not seen",
    };
    let network = PathNode {
        place: String::new(),
        kind: PathNodeKind::Untraced,
        name: name.to_owned(),
        address: None,
        microseconds: None,
        is_death,
        ..nodes[exit]
    };
    nodes.insert(exit + 1, network);
}

fn of_hop(index: usize, hop: &Hop) -> PathNode {
    let (kind, name) = kind_and_name(hop);
    let address = match &hop.step {
        HopStep::Out { packet, .. } if kind == PathNodeKind::Pod => Some(packet.src.label(packet.protocol)),
        HopStep::In { packet, .. } if kind == PathNodeKind::Pod => Some(packet.dst.label(packet.protocol)),
        HopStep::Decapsulate { tunnel: Some(outer) } => Some(format!("from {}", outer.src.address)),
        _ => None,
    };
    PathNode {
        direction: hop.direction,
        place: clean(&hop.name).into_owned(),
        kind,
        name: clean(&name).into_owned(),
        address,
        microseconds: hop.microseconds,
        hop: index,
        is_death: matches!(hop.step, HopStep::Drop { .. } | HopStep::Network { arrived: false, .. }),
    }
}

fn kind_and_name(hop: &Hop) -> (PathNodeKind, String) {
    let is_reply = hop.direction == Direction::Reply;
    match &hop.step {
        HopStep::In { .. } | HopStep::Out { .. } if hop.place == PlaceKind::Pod => {
            (PathNodeKind::Pod, hop.name.clone())
        }
        HopStep::In { device, .. } | HopStep::Out { device, .. } => {
            let kind = hop.link.and_then(|link| link.device_kind).unwrap_or(DeviceKind::Unknown);
            (PathNodeKind::Device(kind), device.to_string())
        }
        HopStep::Dnat { to, .. } if is_reply => (PathNodeKind::UndoSnat, to.address.to_string()),
        HopStep::Snat { to, .. } if is_reply => (PathNodeKind::UndoDnat, to.to_string()),
        HopStep::Dnat { to, .. } => (PathNodeKind::Dnat, to.address.to_string()),
        HopStep::Snat { to, .. } => (PathNodeKind::Snat, to.to_string()),
        HopStep::Route(route) => (PathNodeKind::Route, last_tables(route)),
        HopStep::Bridge { device } => (PathNodeKind::Bridge, device.to_string()),
        HopStep::Redirect { device } => (PathNodeKind::Redirect, device.to_string()),
        HopStep::Netfilter { hook, .. } => (PathNodeKind::Netfilter, hook.to_string()),
        HopStep::Encapsulate { tunnel, device } => {
            (PathNodeKind::Encapsulate, tunnel.map_or_else(|| device.to_string(), |outer| outer.dst_label()))
        }
        HopStep::Decapsulate { tunnel } => {
            let name = |outer: Tunnel| outer.vni.map_or(outer.encapsulation.to_string(), |vni| format!("VNI {vni}"));
            (PathNodeKind::Decapsulate, tunnel.map(name).unwrap_or_default())
        }
        HopStep::Network { to, arrived: true, .. } => (PathNodeKind::Network, format!("to {to}")),
        HopStep::Network { to, .. } => (PathNodeKind::Network, format!("never reached {to}")),
        HopStep::Drop { details, .. } => {
            let reason = details.reason.as_deref().or(details.function.as_deref());
            (PathNodeKind::Drop, reason.unwrap_or("no reason given").to_owned())
        }
    }
}

/// The last two tables that were tried, or else the device.
fn last_tables(route: &RouteDecision) -> String {
    let tables = route.notable().map(|tried| match tried.table {
        Some(table) if tried.missed() => format!("{}: none", words::table(table)),
        Some(table) => words::table(table),
        None => words::route_result(&tried.result),
    });
    let tables: Vec<_> = tables.collect();
    match &route.device {
        Some(device) if tables.is_empty() => device.to_string(),
        _ => tables[tables.len().saturating_sub(2)..].join(", "),
    }
}
