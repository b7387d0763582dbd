//! The node: its devices, drops, changes and pods.

use std::cmp::Reverse;

use podpath_analysis::{Analysis, netns_label, table_label};
use podpath_model::{IfIndex, Link, LinkKind, NodeState, Pod, Role, Time};

use super::grid;
use crate::{
    clean, sheet,
    sheet::{Line, Tone},
};

const MAX_DROP_PLACES: usize = 20;
const MAX_CHANGES: usize = 50;

fn row<const N: usize>(tone: Tone, cells: [String; N]) -> Line {
    cells.map(|cell| (tone, clean(&cell).into_owned())).into()
}

fn section<const N: usize>(titles: [&str; N], rows: Vec<Line>, if_empty: &str) -> Vec<Line> {
    if rows.is_empty() {
        return vec![vec![(Tone::Strong, format!("{}  ", titles[0])), (Tone::Faint, if_empty.to_owned())]];
    }
    grid::columns([vec![row(Tone::Strong, titles.map(str::to_owned))], rows].concat())
}

fn ago(state: &NodeState, time: Time) -> String {
    format!(
        "{} ago",
        grid::duration(std::time::Duration::from_secs(state.now.since(time).as_secs().max(1))).replace(".0", "")
    )
}

pub fn lines(analysis: &Analysis, width: usize) -> Vec<Line> {
    let state = &analysis.state;
    let title = vec![(Tone::Faint, "── ".to_owned()), (Tone::Strong, format!("{} ", clean(&state.name)))];
    let mut lines = vec![grid::spread(title, "─", Vec::new(), width)];
    lines.extend([devices(analysis), drops(analysis), changes(state, width), pods(analysis)].join(&Vec::new()));
    lines.push(Vec::new());
    lines
}

fn dropped_at(analysis: &Analysis, device: IfIndex) -> String {
    let here = analysis
        .flows
        .losses
        .iter()
        .filter(|(place, _)| (place.netns, place.device) == (Some(analysis.state.node.id), Some(device)));
    here.map(|(_, count)| count.packets).reduce(u64::saturating_add).map(grid::number).unwrap_or_default()
}

fn devices(analysis: &Analysis) -> Vec<Line> {
    let (state, node) = (&analysis.state, &analysis.state.node);
    let is_listed = |link: &&Link| {
        state.role(node.id, link.index) != Some(Role::Loopback) && state.pod_behind(link.index).is_none()
    };
    let device = |link: &Link| {
        let mut addresses =
            node.addresses.iter().filter(|held| held.device == link.index).map(|held| held.address.to_string());
        let tunnel = match link.kind {
            LinkKind::Vxlan { port, vni: Some(vni) } => format!("  port {port}, VNI {vni}"),
            LinkKind::Vxlan { port, .. } => format!("  port {port}"),
            _ => String::new(),
        };
        let cells = [
            link.name.clone(),
            state.device_kind(node.id, link.index).unwrap_or_default().to_owned(),
            if link.up { "up" } else { "DOWN" }.to_owned(),
            link.mtu.to_string(),
            dropped_at(analysis, link.index),
            addresses.next().unwrap_or_default() + &tunnel,
        ];
        row(if link.up { Tone::Plain } else { Tone::Faint }, cells)
    };
    section(
        ["DEVICE", "KIND", "LINK", "MTU", "DROPS", "ADDRESS"],
        node.links.iter().filter(is_listed).map(device).collect(),
        "none",
    )
}

fn drops(analysis: &Analysis) -> Vec<Line> {
    let (state, mut places) = (&analysis.state, analysis.flows.losses.iter().collect::<Vec<_>>());
    places.sort_by_key(|(place, count)| (Reverse(count.packets), &place.reason, place.netns, place.device));
    let rows = places.into_iter().take(MAX_DROP_PLACES).map(|(place, count)| {
        let netns = place.netns.unwrap_or(state.node.id);
        let device = place.device.map_or("socket".to_owned(), |device| state.device_name(netns, device));
        let mut row = row(
            Tone::Plain,
            [
                grid::number(count.packets),
                place.reason.clone(),
                netns_label(state, netns),
                device,
                ago(state, count.last),
            ],
        );
        row[1].0 = Tone::Bad;
        row
    });
    section(["DROPS", "REASON", "IN", "AT", "LAST"], rows.collect(), "none")
}

fn changes(state: &NodeState, width: usize) -> Vec<Line> {
    let rows = state.changes.iter().rev().take(MAX_CHANGES).flat_map(|change| {
        let place = if change.netns == state.node.id {
            String::new()
        } else {
            format!("in {}, ", netns_label(state, change.netns))
        };
        let author = change.author.as_ref().map(|author| format!(", by {author}")).unwrap_or_default();
        let mut lines = sheet::paragraph(&ago(state, change.time), &format!("{place}{}{author}", change.text), width);
        lines[0][0].0 = Tone::Faint;
        lines
    });
    let rows: Vec<_> = rows.collect();
    let note =
        if rows.is_empty() { "none to routes, rules, links or neighbours since tracing began" } else { "newest first" };
    [section(["CHANGES"], Vec::new(), note), rows].concat()
}

fn pods(analysis: &Analysis) -> Vec<Line> {
    let state = &analysis.state;
    let pod = |pod: &Pod| {
        let veth = pod.devices.first().copied();
        let cells = [
            pod.label(),
            pod.addresses.first().map_or("NO ADDRESS".to_owned(), ToString::to_string),
            veth.map(|veth| state.device_name(state.node.id, veth)).unwrap_or_default(),
            veth.map(|veth| dropped_at(analysis, veth)).unwrap_or_default(),
            pod.eni.map(|eni| format!("ENI {}, {}", eni.device_number, table_label(eni.table))).unwrap_or_default(),
        ];
        row(Tone::Plain, cells)
    };
    let mut rows: Vec<_> = state.pods.iter().map(pod).collect();
    rows.sort_by(|a, b| a[0].1.cmp(&b[0].1));
    section(["POD", "ADDRESS", "VETH", "DROPS", ""], rows, "none")
}
