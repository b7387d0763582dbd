//! The selected flow's finding: in brief below the table, and whole on its own tab.

use podpath_analysis::Finding;

use super::{grid, picture::Picture, rows::Summary};
use crate::{
    clean,
    path_nodes::path_nodes,
    sheet,
    sheet::{Line, Tone},
};

/// All of the row's figures, since a narrow table leaves some out.
fn figures(finding: &Finding, row: &Summary) -> Line {
    let parts = [
        (row.flows > 1).then(|| format!("one of {}", row.flows)),
        finding.backend.as_ref().map(|backend| format!("backend {}", clean(&backend.to_string()))),
        Some(crate::counted(row.totals.packets.try_into().unwrap_or(u32::MAX), "packet")),
        Some(format!("{}B", grid::number(row.totals.bytes))),
        (row.totals.retransmits > 0).then(|| format!("{} retransmits", row.totals.retransmits)),
        row.connect_time.map(|time| format!("connect time {}", grid::duration(time))),
    ];
    vec![(Tone::Faint, parts.into_iter().flatten().collect::<Vec<_>>().join(" · "))]
}

/// As much as fits: the summary and where the packet died before the fix, and the rest of the picture last.
pub fn brief(finding: &Finding, row: &Summary, width: usize, height: usize) -> Vec<Line> {
    let (stations, summary, fix) = (path_nodes(finding), sheet::summary(finding, width), sheet::fix(finding, width));
    let picture = |with_notes| Picture { width, with_notes, selected_hop: None }.draw(&stations);
    let (rich, plain) = (picture(true), picture(false));
    let mut ways = stations.chunk_by(|before, after| before.direction == after.direction);
    let fatal = plain
        .get(ways.position(|way| way.iter().any(|station| station.is_death)).unwrap_or(0))
        .cloned()
        .unwrap_or_default();
    let layout = |picture: Vec<Line>| {
        let sections = [vec![figures(finding, row)], picture, summary.clone(), fix.clone()];
        sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join(&Vec::new())
    };
    let options = [layout(rich.join(&Vec::new())), layout(plain.concat()), layout(fatal.clone())];
    let tight = || [vec![figures(finding, row)], fatal, vec![Vec::new()], summary.clone(), fix.clone()].concat();
    options.into_iter().find(|lines| lines.len() <= height).unwrap_or_else(tight)
}

pub fn whole(finding: &Finding, width: usize) -> Vec<Line> {
    let cause = vec![(Tone::Faint, format!("cause {}, on {}", finding.cause.id, clean(&finding.node)))];
    let notes = crate::words::coverage_notes(&finding.missing_probes, finding.lost_events);
    let notes = notes.iter().flat_map(|note| sheet::wrap(note, width)).map(|note| vec![(Tone::Faint, note)]).collect();
    let sections = [
        vec![cause],
        sheet::summary(finding, width),
        sheet::fix(finding, width),
        sheet::evidence(finding, width),
        notes,
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join(&Vec::new())
}
