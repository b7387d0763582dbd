//! The Compare tab: a failing flow beside a working one to the same destination.

use std::net::IpAddr;

use podpath_analysis::{Address, Finding, Hop, HopStep, RouteResult, flow::Direction};
use podpath_model::{DeviceKind, TableId};
use ratatui::{layout::Rect, text::Span};

use super::hop_details;
use crate::{
    path_nodes::{PathNode, PathNodeKind, path_nodes},
    sheet::Tone,
    tui::{
        theme::{span, wrapped},
        widgets::{Column, Grid, Page},
    },
    words,
};

/// `counterpart` is a flow to the same destination with the opposite outcome.
pub fn page(selected: &Finding, counterpart: Option<&Finding>, area: Rect) -> Page {
    let mut page = Page::new(area);
    let Some(counterpart) = counterpart else {
        page.text(wrapped(Tone::Plain, &no_counterpart(selected), page.text_width()));
        return page;
    };
    let mut sides = [selected, counterpart].map(Side::of);
    if counterpart.verdict.is_failure() {
        sides.reverse();
    }
    let [failing, working] = &sides;
    // What the working flow does long after the other has died explains nothing.
    let difference = (0..=failing.nodes.len()).find(|&index| failing.signature(index) != working.signature(index));
    let length = failing.nodes.len().max(difference.map_or(0, |index| index + 1));

    let mut rows = vec![vec![failing.heading(), working.heading()]];
    rows.extend((0..length).map(|index| vec![failing.cell(index, difference), working.cell(index, difference)]));
    let side = Column::name("").min_width(page.text_width().saturating_sub(4) / 2);
    let mut grid = Grid::new([side.clone(), side], rows);
    if let Some(index) = difference {
        grid = grid.highlight(index + 1, "≠ ");
    }
    page.grid(grid);

    match difference {
        Some(index) => {
            page.heading("First difference");
            for (side, label) in [(failing, "failing"), (working, "working")] {
                for (line, text) in side.explain(index).iter().enumerate() {
                    page.entry(Tone::Strong, if line == 0 { label } else { "" }, text);
                }
            }
        }
        None => page.paragraph(vec![span(Tone::Plain, "Both take the same path, as far as podpath can see.").into()]),
    }
    page
}

fn no_counterpart(finding: &Finding) -> String {
    let destination = &finding.destination;
    if finding.verdict.is_failure() {
        format!(
            "There is no working flow to {destination} to compare with. If another pod can reach it, run \
             `podpath why POD TARGET` for that pod in a second terminal."
        )
    } else {
        format!("There is no failing flow to {destination} to compare with.")
    }
}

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

struct Side<'a> {
    finding: &'a Finding,
    nodes: Vec<PathNode>,
}

impl<'a> Side<'a> {
    fn of(finding: &'a Finding) -> Self {
        Self { finding, nodes: path_nodes(finding) }
    }

    fn hop(&self, node: &PathNode) -> &Hop {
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

    fn heading(&self) -> Span<'static> {
        let verdict = self.finding.verdict;
        span(Tone::of(verdict), format!("{:9} {}", words::verdict(verdict), self.finding.source))
    }

    /// The steps before the first difference are faint.
    fn cell(&self, index: usize, difference: Option<usize>) -> Span<'static> {
        let Some(node) = self.nodes.get(index) else { return Span::default() };
        let tone = match difference {
            _ if node.is_death => Tone::Bad,
            Some(difference) if index >= difference => Tone::Plain,
            _ => Tone::Faint,
        };
        let cross = if node.is_death { "✗ " } else { "" };
        let address = node.address.as_deref().unwrap_or_default();
        span(tone, format!("{:9} {cross}{} {address}", node.kind.label(), node.name).trim_end())
    }

    fn explain(&self, index: usize) -> Vec<String> {
        let Some(node) = self.nodes.get(index) else { return vec!["the packet was not seen again".to_owned()] };
        let hop = self.hop(node);
        match node.kind {
            PathNodeKind::Untraced => vec![format!("the packet left the node: {}", node.name)],
            PathNodeKind::Route => words::describe_hop(hop).1,
            _ => hop_details::details(hop).into_iter().map(|(_, text)| text).collect(),
        }
    }
}
