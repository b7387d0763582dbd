//! A failing flow beside a working one to the same destination.

use podpath_analysis::{Finding, HopStep, flow::Direction};

use super::{grid, path};
use crate::{
    clean,
    path_nodes::{PathNode, path_nodes},
    sheet,
    sheet::{Line, Tone},
};

/// What should be the same for any two pods. Their names, veths and ports are not.
fn essence(finding: &Finding, station: &PathNode) -> (Direction, String, String) {
    let value = match (&finding.hops[station.hop].step, station.kind.label()) {
        (_, "pod" | "veth" | "un-SNAT") => String::new(),
        (_, "VXLAN") => format!("{} {:?}", station.name, station.address),
        (_, "SNAT") => station.name.rsplit_once(':').map_or("", |(address, _)| address).to_owned(),
        (HopStep::Route(route), _) if station.direction == Direction::Request => crate::words::route(route),
        _ => station.name.clone(),
    };
    (station.direction, station.kind.label().to_owned(), value)
}

pub fn lines(failing: &Finding, working: &Finding, width: usize) -> Vec<Line> {
    let sides = [failing, working].map(|finding| (finding, path_nodes(finding)));
    let essence_at = |side: usize, index: usize| Some(essence(sides[side].0, sides[side].1.get(index)?));
    let length = sides[0].1.len().max(sides[1].1.len());
    let parting = (0..length).find(|&index| essence_at(0, index) != essence_at(1, index));
    let half = width.saturating_sub(2) / 2;
    let heading = |(finding, _): &(&Finding, _)| {
        (
            Tone::of(finding.verdict),
            grid::fit(&clean(&format!("{}  {}", crate::words::verdict(finding.verdict), finding.source)), half),
        )
    };
    let mut lines =
        vec![Vec::new(), [(Tone::Plain, "  ".to_owned())].into_iter().chain(sides.iter().map(heading)).collect()];
    // What the working flow does long after the other has died tells nothing.
    for index in 0..length.min(sides[0].1.len() + 1) {
        let is_parting = parting == Some(index);
        let cell = |(_, stations): &(_, Vec<PathNode>)| {
            let Some(station) = stations.get(index) else { return (Tone::Plain, grid::fit("", half)) };
            let tone = match parting {
                _ if is_parting => Tone::Selected,
                _ if station.is_death => Tone::Bad,
                Some(parting) if index > parting => Tone::Plain,
                _ => Tone::Faint,
            };
            (
                tone,
                grid::fit(
                    &format!(
                        "{:10}{}{} {}",
                        station.kind.label(),
                        if station.is_death { "✗ " } else { "" },
                        station.name,
                        station.address.as_deref().unwrap_or_default()
                    ),
                    half,
                ),
            )
        };
        lines.push(
            [(Tone::Bad, if is_parting { "≠ " } else { "  " }.to_owned())]
                .into_iter()
                .chain(sides.iter().map(cell))
                .collect(),
        );
    }
    lines.push(Vec::new());
    let Some(parting) = parting else {
        return [lines, vec![vec![(Tone::Plain, "They take the same way as far as podpath sees.".to_owned())]]]
            .concat();
    };
    for ((finding, stations), label) in sides.iter().zip(["failing", "working"]) {
        let texts = match stations.get(parting) {
            Some(station) if station.kind == crate::path_nodes::PathNodeKind::Untraced => {
                vec![format!("it left the node: {}", station.name)]
            }
            Some(station) => match &finding.hops[station.hop].step {
                HopStep::Route(_) => crate::words::describe_hop(&finding.hops[station.hop]).1,
                _ => path::facts(&finding.hops[station.hop]).into_iter().map(|(_, text)| text).collect(),
            },
            None => vec!["it was not seen again".to_owned()],
        };
        lines.extend(sheet::labelled(
            label,
            texts.iter().flat_map(|text| sheet::wrap(text, width.saturating_sub(10))).collect(),
        ));
    }
    lines
}

pub fn without_counterpart(finding: &Finding, width: usize) -> Vec<Line> {
    let destination = &finding.destination;
    let text = match finding.verdict.is_failure() {
        true => format!(
            "No flow to {destination} works, so there is none to compare with. If another pod can reach it, let it try now; `podpath why POD TARGET` in a second terminal does that."
        ),
        false => format!("No flow to {destination} is failing, so there is none to compare with."),
    };
    [Vec::new()]
        .into_iter()
        .chain(sheet::wrap(&text, width).into_iter().map(|line| vec![(Tone::Plain, line)]))
        .collect()
}
