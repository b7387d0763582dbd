//! The selected flow in brief, below the table.

use podpath_analysis::Finding;
use ratatui::{
    buffer::Buffer,
    layout::Rect,
    text::Line,
    widgets::{Paragraph, Widget},
};

use super::finding::failed_reads;
use crate::{
    path_nodes::path_nodes,
    sheet::{self, Tone},
    tui::{
        format::{duration, elide_line, number, whole_seconds},
        rows::{FlowRows, Summary},
        theme::{self, span},
        widgets::{Diagram, MAX_TEXT_WIDTH, by_direction, fold},
    },
    words,
};

type Lines = Vec<Line<'static>>;

/// Shows as much as fits. The diagram gives up its details first, and the fix is the last to be pushed out.
pub fn render(finding: &Finding, row: (&FlowRows, &Summary), area: Rect, buffer: &mut Buffer) {
    let text_width = area.width.min(MAX_TEXT_WIDTH).into();
    let text = |lines| fold(theme::lines(lines), area.width);
    let figures = vec![elide_line(figures(finding, row), area.width)];
    let summary = [text(sheet::summary(finding, text_width)), failed_reads(finding, text_width)].concat();
    let cause = text(sheet::cause(finding));
    let context = text([sheet::timing(finding, text_width, false), sheet::context(finding, text_width)].concat());
    let advice = text(sheet::advice(finding, text_width));

    let nodes = path_nodes(finding);
    let diagram = |with_notes| Diagram { width: area.width.into(), with_notes, selected_hop: None }.lines(&nodes);
    let without_notes = diagram(false);
    let failing_direction = by_direction(&nodes).position(|nodes| nodes.iter().any(|node| node.is_death));
    let one_direction = without_notes.get(failing_direction.unwrap_or(0)).cloned().unwrap_or_default();

    let roomy = |diagram: &Lines, labelled: &Lines| spaced(&[&figures, diagram, &summary, labelled]);
    let labelled = [cause.as_slice(), &context, &advice].concat();
    let diagrams = [diagram(true).join(&Line::default()), without_notes.concat(), one_direction.clone()];
    let height = usize::from(area.height);
    let whole = diagrams.iter().map(|diagram| roomy(diagram, &labelled)).find(|lines| lines.len() <= height);

    let mut lines = whole.unwrap_or_else(|| {
        // The backends and changes move to the end, where they are cut off. Blank lines go if the fix needs the room.
        let essential = [cause, advice].concat();
        let mut lines = roomy(&one_direction, &essential);
        if lines.len() >= height {
            lines =
                spaced(&[&[figures.as_slice(), &one_direction].concat(), &[summary.as_slice(), &essential].concat()]);
        }
        [lines, context].concat()
    });
    if lines.len() > height {
        lines.truncate(height.saturating_sub(1));
        lines.push(span(Tone::Faint, "… press 3 for the whole finding").into());
    }
    Paragraph::new(lines).render(area, buffer);
}

/// The sections that are not empty, with a blank line between them.
fn spaced(sections: &[&[Line<'static>]]) -> Lines {
    let sections: Vec<_> = sections.iter().copied().filter(|section| !section.is_empty()).collect();
    sections.join(&Line::default())
}

/// All of the row's figures, since a narrow table leaves some out.
fn figures(finding: &Finding, (rows, row): (&FlowRows, &Summary)) -> Line<'static> {
    let counted = |count: u64, noun| words::counted(count.try_into().unwrap_or(u32::MAX), noun);
    let mut parts = Vec::new();
    if row.totals.connections > 1 {
        parts.push(format!("{} flows", row.totals.connections));
    }
    if row.state.is_troubled() {
        parts.push(format!("first {} ago", whole_seconds(rows.time.since(row.first_seen))));
    }
    parts.push(counted(row.totals.packets, "packet"));
    parts.push(format!("{}B", number(row.totals.bytes)));
    if row.totals.retransmits > 0 {
        parts.push(counted(row.totals.retransmits, "retransmit"));
    }
    if let Some(time) = row.connect_time {
        parts.push(format!("connect time {}", duration(time.p95)));
    }
    if let Some(backend) = &finding.backend {
        parts.push(format!("backend {backend}"));
    }
    span(Tone::Faint, parts.join(" · ")).into()
}
