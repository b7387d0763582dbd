//! Where the paths of two connections part.

use std::net::IpAddr;

use podpath_analysis::{Address, Finding, Hop, HopStep, RouteResult, flow::Direction};
use podpath_model::{DeviceKind, TableId};

use crate::{
    path_nodes::{PathNode, PathNodeKind, path_nodes},
    words,
};

/// The part of a step that is the same for any two pods on the same path. Their names, veths and ports are not.
#[derive(PartialEq)]
enum Signature<'a> {
    Any,
    Address(Address),
    SourceIp(IpAddr),
    /// The mark, and each rule and table that was tried with its result.
    Route(u32, Vec<(Option<u32>, Option<TableId>, &'a RouteResult)>),
    /// A tunnel device's name, and the far end that it sends to or receives from.
    Tunnel(&'a str, Option<IpAddr>),
    /// A device, a drop reason or a node.
    Name(&'a str),
}

pub struct Course<'a> {
    pub finding: &'a Finding,
    pub nodes: Vec<PathNode>,
}

impl<'a> Course<'a> {
    pub fn of(finding: &'a Finding) -> Self {
        Self { finding, nodes: path_nodes(finding) }
    }

    pub fn hop(&self, node: &PathNode) -> &Hop {
        &self.finding.hops[node.hop]
    }

    fn signature(&self, index: usize) -> Option<(Direction, PathNodeKind, Signature<'_>)> {
        let node = self.nodes.get(index)?;
        let signature = match (node.kind, &self.hop(node).step) {
            (PathNodeKind::Pod | PathNodeKind::Device(DeviceKind::Veth) | PathNodeKind::UndoSnat, _) => Signature::Any,
            (PathNodeKind::Device(DeviceKind::Tunnel(_)), _) => Signature::Tunnel(&node.name, self.tunnel_peer(node)),
            (PathNodeKind::Dnat, HopStep::Dnat { to, .. }) => Signature::Address(to.address),
            (PathNodeKind::Snat, HopStep::Snat { to, .. }) => Signature::SourceIp(to.ip),
            // A reply's last route leads to the pod's own veth, so only the names of its tables are compared.
            (PathNodeKind::Route, HopStep::Route(route)) if node.direction == Direction::Request => Signature::Route(
                route.mark,
                route.notable().map(|tried| (tried.rule, tried.table, &tried.result)).collect(),
            ),
            _ => Signature::Name(&node.name),
        };
        Some((node.direction, node.kind, signature))
    }

    /// The other end of the tunnel that a device sends into or receives from.
    fn tunnel_peer(&self, node: &PathNode) -> Option<IpAddr> {
        let (before, after) = self.finding.hops.split_at(node.hop);
        let step_of = |hop: &'a Hop| (!hop.is_minor).then_some(&hop.step);
        match (before.iter().rev().find_map(step_of), after.iter().skip(1).find_map(step_of)) {
            (_, Some(HopStep::Encapsulate { tunnel: Some(outer), .. })) => Some(outer.dst.address),
            (Some(HopStep::Decapsulate { tunnel: Some(outer) }), _) => Some(outer.src.address),
            _ => None,
        }
    }

    /// The first step at which this failing one differs. What the other does long after it has died explains nothing.
    pub fn parts_from(&self, working: &Course) -> Option<usize> {
        (0..=self.nodes.len()).find(|&index| self.signature(index) != working.signature(index))
    }

    /// The step in one line.
    pub fn describe(&self, index: usize) -> String {
        let Some(node) = self.nodes.get(index) else { return "the packet was not seen again".to_owned() };
        if node.kind == PathNodeKind::Untraced {
            return format!("the packet left the node: {}", node.name);
        }
        let (what, details) = words::describe_hop(self.hop(node));
        format!("{} {what}: {}", node.place, details.join("; ")).trim_matches([' ', ':']).to_owned()
    }
}
