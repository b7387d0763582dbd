//! The path, hop by hop, with the evidence for the one that is selected.

use std::time::Duration;

use podpath_analysis::{Basis, Finding, Hop, HopStep, Verdict, flow::Direction};
use podpath_model::Observer;

use super::{grid, picture::Picture};
use crate::{
    clean,
    path_nodes::{PathNode, path_nodes},
    sheet,
    sheet::{Line, Tone},
};

#[derive(Default)]
pub struct PathPane {
    /// Among the hops that are listed. `None` for the one where the packet died, or else the first.
    pub selected: Option<usize>,
    /// Netfilter hooks that let the packet pass, and a pod's own routing.
    pub with_minor: bool,
    /// The evidence fills the pane.
    pub is_open: bool,
    first_visible: usize,
}

impl PathPane {
    pub fn lines(&mut self, finding: &Finding, width: usize, height: usize) -> Vec<Line> {
        let stations = path_nodes(finding);
        let listed: Vec<_> =
            (0..finding.hops.len()).filter(|&index| self.with_minor || !finding.hops[index].is_minor).collect();
        let Some(last) = listed.len().checked_sub(1) else { return sheet::summary(finding, width) };
        let death = stations.iter().find(|station| station.is_death).map(|station| station.hop);
        let selected = self.selected.or(listed.iter().position(|&index| Some(index) == death)).unwrap_or(0).min(last);
        self.selected = Some(selected);
        let hop = &finding.hops[listed[selected]];
        let evidence = evidence(finding, hop, death == Some(listed[selected]), width);

        let selected_hop = stations.iter().map(|station| station.hop).rfind(|&hop| hop <= listed[selected]);
        let picture = |stations: &[PathNode], with_notes| {
            Picture { width, with_notes, selected_hop }.draw(stations).join(&Vec::new())
        };
        let own_way: Vec<_> = stations.iter().filter(|station| station.direction == hop.direction).cloned().collect();

        let whole = picture(&stations, true);
        let mut lines =
            if whole.len() + listed.len().min(12) + 10 <= height { whole } else { picture(&own_way, false) };
        lines.push(Vec::new());

        let room = height.saturating_sub(lines.len());
        let rows = if self.is_open { 1 } else { listed.len().min(room.saturating_sub(8).max(room / 2)).max(1) };
        self.first_visible =
            self.first_visible.clamp(selected.saturating_sub(rows - 1), selected).min(listed.len() - rows);
        let list = list(finding, &listed, (self.first_visible, selected), death, width);
        lines.extend(list.into_iter().skip(self.first_visible).take(rows));
        let heading = format!("hop {} of {} ", selected + 1, listed.len());
        lines.push(grid::spread(
            vec![(Tone::Faint, "── ".to_owned()), (Tone::Strong, heading)],
            "─",
            Vec::new(),
            width,
        ));
        lines.extend(evidence);
        lines
    }
}

fn list(
    finding: &Finding,
    listed: &[usize],
    (first_visible, selected): (usize, usize),
    death: Option<usize>,
    width: usize,
) -> Vec<Line> {
    let row = |(position, &index): (usize, &usize)| {
        let (hop, before) = (&finding.hops[index], position.checked_sub(1).map(|before| &finding.hops[listed[before]]));
        let before = before.filter(|before| before.direction == hop.direction);
        let (label, texts) = crate::words::describe_hop(hop);
        let text = match &hop.step {
            HopStep::In { packet, .. } | HopStep::Out { packet, .. } if before.is_none() => {
                format!("{}  {packet}", texts[0])
            }
            HopStep::Out { .. } if death == Some(index) && finding.verdict == Verdict::Lost => {
                "out, nothing came back".to_owned()
            }
            HopStep::Route(route) => {
                route.notable().map(crate::words::table_tried).last().unwrap_or_else(|| crate::words::route(route))
            }
            _ => texts.join("; "),
        };
        let (tone, sign) = match hop.direction {
            _ if death == Some(index) => (Tone::Bad, "✗"),
            _ if hop.is_minor => (Tone::Faint, "│"),
            Direction::Request => (Tone::Plain, "●"),
            Direction::Reply => (Tone::Plain, "○"),
        };
        let place = if position != first_visible && before.is_some_and(|before| before.name == hop.name) {
            ""
        } else {
            &hop.name
        };
        let time = hop
            .microseconds
            .map(|time| format!("+{}", grid::duration(Duration::from_micros(time))))
            .unwrap_or_default();
        let cells = [
            format!("{} {sign}", if position == selected { ">" } else { " " }),
            place.to_owned(),
            label,
            format!("{time:>6}"),
            text,
        ];
        let mut row: Line = cells.map(|cell| (tone, clean(&cell).into_owned())).into();
        row[3].0 = Tone::Faint;
        row
    };
    let mut lines = grid::columns(listed.iter().enumerate().map(row).collect());
    lines[selected] =
        vec![(Tone::Selected, grid::fit(&lines[selected].iter().map(|(_, text)| &**text).collect::<String>(), width))];
    lines.into_iter().map(|line| grid::spread(line, " ", Vec::new(), width)).collect()
}

/// A label and a text for each thing that is known of the hop.
pub fn facts(hop: &Hop) -> Vec<(&'static str, String)> {
    let mut facts = match &hop.step {
        HopStep::In { device, packet } | HopStep::Out { device, packet } => {
            let size =
                hop.link.as_ref().map(|link| format!(", {} bytes, TTL {}", link.length, link.ttl)).unwrap_or_default();
            let kind = hop
                .link
                .as_ref()
                .and_then(|link| link.device_kind)
                .map(|kind| format!(" ({})", crate::words::device_kind(kind)))
                .unwrap_or_default();
            vec![("device", format!("{device}{kind} in {}", hop.name)), ("packet", format!("{packet}{size}"))]
        }
        HopStep::Dnat { from, to, .. } => vec![("target", format!("{from} became {to}"))],
        HopStep::Snat { from, to } => vec![("source", format!("{from} became {to}"))],
        HopStep::Route(route) => {
            let tried = route.tables.iter().map(|tried| ("tried", crate::words::table_tried(tried)));
            let unexplained = route.tables.is_empty().then(|| ("route", crate::words::route(route)));
            tried.chain(unexplained).chain([("mark", format!("{:#x}", route.mark))]).collect()
        }
        HopStep::Encapsulate { tunnel: Some(outer), .. } | HopStep::Decapsulate { tunnel: Some(outer) } => {
            vec![("tunnel", format!("{} -> {}, VNI {}", outer.src.address, outer.dst, outer.vni))]
        }
        _ => vec![("what", crate::words::describe_hop(hop).1.join("; "))],
    };
    if let Some(link) = &hop.link
        && let Some(podpath_model::Frame { src, dst, device: own }) = link.frame
    {
        facts.push(("frame", format!("{src} -> {dst}")));
        facts.extend((own != src && own != dst).then(|| ("own MAC", own.to_string())));
    }
    facts.extend(hop.by.iter().map(|actor| (crate::words::basis(actor.basis()), crate::words::applied_by(actor))));
    facts
}

fn evidence(finding: &Finding, hop: &Hop, is_death: bool, width: usize) -> Vec<Line> {
    let mut facts = facts(hop);
    // What the cause adds to the hops' own evidence, such as the rule that dropped the packet.
    if is_death {
        facts.extend(crate::words::facts(finding).map(|(basis, text)| (crate::words::basis(basis), text)));
    }
    let known = match (hop.basis, hop.seen_by) {
        (Basis::Inferred, _) => "inferred from the node's state",
        (_, Some(Observer::Tc)) => "observed by a tc program",
        (_, Some(Observer::Tracepoint)) => "observed at a tracepoint",
        (_, Some(Observer::Kprobe)) => "observed by a kprobe",
        (_, None) => "observed",
    };
    facts.push(("basis", known.to_owned()));
    facts.into_iter().flat_map(|(label, text)| sheet::paragraph(label, &text, width)).collect()
}
