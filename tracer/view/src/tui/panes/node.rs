//! The Node tab: each node's devices, drops, changes and pods.

use std::{cmp::Reverse, time::Duration};

use podpath_analysis::{Analysis, netns_name};
use podpath_model::{IfIndex, Link, NodeState, Pod, Role, Time};
use ratatui::{layout::Rect, text::Span};

use crate::{
    sheet::Tone,
    tui::{
        format::{number, whole_seconds},
        theme::{span, wrapped},
        widgets::{Column, Grid, Page},
    },
    words,
};

const MAX_DROP_PLACES: usize = 20;
const MAX_CHANGES: usize = 50;

type Rows = Vec<Vec<Span<'static>>>;

/// What the tab shows of one node. It is copied out of the analysis, so that drawing needs no lock.
pub struct NodeOverview {
    name: String,
    devices: Rows,
    drops: Rows,
    changes: Vec<Change>,
    pods: Rows,
}

struct Change {
    age: String,
    text: String,
}

impl NodeOverview {
    pub fn of(analysis: &Analysis) -> Self {
        Self {
            name: analysis.state.name.clone(),
            devices: devices(analysis),
            drops: drops(analysis),
            changes: changes(&analysis.state),
            pods: pods(analysis),
        }
    }

    fn add_to(&self, page: &mut Page) {
        let name = &self.name;
        page.heading(&format!("Devices of {name}"));
        let columns = [
            Column::whole("DEVICE"),
            Column::whole("KIND"),
            Column::whole("LINK"),
            Column::number("MTU"),
            Column::number("DROPS"),
            Column::name("ADDRESS"),
        ];
        add_table(page, &columns, &self.devices, "No devices are known.");

        page.heading(&format!("Drops on {name}"));
        let columns = [
            Column::number("DROPS"),
            Column::name("REASON"),
            Column::name("POD OR NODE"),
            Column::name("AT"),
            Column::whole("LAST"),
        ];
        add_table(page, &columns, &self.drops, "No traced packet has been dropped.");

        page.heading(&format!("Changes on {name}"));
        if self.changes.is_empty() {
            let text = "No route, rule, link or neighbour has changed since tracing began.";
            page.text(wrapped(Tone::Faint, text, page.text_width()));
        }
        for change in &self.changes {
            page.entry(Tone::Faint, &change.age, &change.text);
        }

        page.heading(&format!("Pods on {name}"));
        let has_enis = self.pods.iter().any(|pod| pod.last().is_some_and(|eni| !eni.content.is_empty()));
        let columns = [
            Column::name("POD"),
            Column::whole("ADDRESS"),
            Column::whole("VETH"),
            Column::number("DROPS"),
            Column::name(if has_enis { "ROUTED BY" } else { "" }),
        ];
        add_table(page, &columns, &self.pods, "No pods are known.");
    }
}

pub fn page(nodes: &[NodeOverview], area: Rect) -> Page {
    let mut page = Page::new(area);
    for node in nodes {
        node.add_to(&mut page);
    }
    page
}

fn add_table(page: &mut Page, columns: &[Column], rows: &Rows, if_empty: &str) {
    if rows.is_empty() {
        page.text(wrapped(Tone::Faint, if_empty, page.text_width()));
    } else {
        page.grid(Grid::new(columns, rows.clone()));
    }
}

fn ago(state: &NodeState, time: Time) -> String {
    format!("{} ago", whole_seconds(state.now.since(time).max(Duration::from_secs(1))))
}

/// How many packets the node has dropped at one of its devices. Blank for none.
fn drops_at(analysis: &Analysis, device: IfIndex) -> Span<'static> {
    let node = analysis.state.node.id;
    let here =
        analysis.flows.losses.iter().filter(|(place, _)| place.netns == Some(node) && place.device == Some(device));
    let packets = here.map(|(_, count)| count.packets).reduce(u64::saturating_add);
    span(Tone::Bad, packets.map(number).unwrap_or_default())
}

/// The node's devices, except for loopback and the pods' veths.
fn devices(analysis: &Analysis) -> Rows {
    let state = &analysis.state;
    let node = &state.node;
    let is_listed = |link: &&Link| {
        state.role(node.id, link.index) != Some(Role::Loopback) && state.pod_behind(link.index).is_none()
    };
    let row = |link: &Link| {
        let address = node.addresses.iter().find(|address| address.device == link.index);
        let address = address.map(|address| address.address.to_string()).unwrap_or_default();
        let tunnel = match link.kind.port_and_vni() {
            Some((port, Some(vni))) => format!("  port {port}, VNI {vni}"),
            Some((port, None)) => format!("  port {port}"),
            None => String::new(),
        };
        let tone = if link.up { Tone::Plain } else { Tone::Faint };
        vec![
            span(tone, &link.name),
            span(tone, state.device_kind(node.id, link.index).map(words::device_kind).unwrap_or_default()),
            span(tone, if link.up { "up" } else { "DOWN" }),
            span(tone, link.mtu.to_string()),
            drops_at(analysis, link.index),
            span(tone, (address + &tunnel).trim_start()),
        ]
    };
    node.links.iter().filter(is_listed).map(row).collect()
}

/// The places with the most drops first.
fn drops(analysis: &Analysis) -> Rows {
    let state = &analysis.state;
    let mut places: Vec<_> = analysis.flows.losses.iter().collect();
    places.sort_by_key(|(place, count)| (Reverse(count.packets), &place.reason, place.netns, place.device));
    let rows = places.into_iter().take(MAX_DROP_PLACES).map(|(place, count)| {
        let netns = place.netns.unwrap_or(state.node.id);
        let device = place.device.map_or("socket".to_owned(), |device| state.device_name(netns, device));
        vec![
            span(Tone::Plain, number(count.packets)),
            span(Tone::Bad, place.reason.as_deref().unwrap_or("no reason given")),
            span(Tone::Plain, netns_name(state, netns)),
            span(Tone::Plain, device),
            span(Tone::Faint, ago(state, count.last)),
        ]
    });
    rows.collect()
}

/// The newest first.
fn changes(state: &NodeState) -> Vec<Change> {
    let changes = state.changes.iter().rev().take(MAX_CHANGES).map(|change| {
        let place = if change.netns == state.node.id {
            String::new()
        } else {
            format!("in {}, ", netns_name(state, change.netns))
        };
        let changed_by = change.made_by.as_ref().map(|process| format!(", by {process}")).unwrap_or_default();
        Change { age: ago(state, change.time), text: format!("{place}{}{changed_by}", words::change(&change.change)) }
    });
    changes.collect()
}

fn pods(analysis: &Analysis) -> Rows {
    let state = &analysis.state;
    let row = |pod: &Pod| {
        let veth = pod.devices.first().copied();
        let address = match pod.addresses.first() {
            Some(address) => span(Tone::Plain, address.to_string()),
            None => span(Tone::Doubtful, "NO ADDRESS"),
        };
        let eni = pod.eni.map(|eni| format!("ENI {}, {}", eni.device_number, words::table(eni.table)));
        vec![
            span(Tone::Plain, pod.label()),
            address,
            span(Tone::Plain, veth.map(|veth| state.device_name(state.node.id, veth)).unwrap_or_default()),
            veth.map(|veth| drops_at(analysis, veth)).unwrap_or_default(),
            span(Tone::Plain, eni.unwrap_or_default()),
        ]
    };
    let mut rows: Rows = state.pods.iter().map(row).collect();
    rows.sort_by(|one, other| one[0].content.cmp(&other[0].content));
    rows
}
