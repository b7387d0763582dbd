//! The Finding tab: everything that podpath says about the selected flow.

use podpath_analysis::Finding;
use ratatui::{layout::Rect, text::Line};

use super::help::add_coverage;
use crate::{
    sheet::{self, Tone},
    tui::{
        theme::{self, wrapped},
        widgets::Page,
    },
    words,
};

pub fn page(finding: &Finding, area: Rect) -> Page {
    let mut page = Page::new(area);
    let width = page.text_width();
    page.paragraph(theme::lines(sheet::summary(finding, width)));
    page.paragraph(failed_reads(finding, width));
    let labelled = [
        sheet::paragraph("Cause", &words::cause(finding), width),
        sheet::paragraph("Node", &finding.node, width),
        sheet::timing(finding, width, false),
        sheet::tried(finding, width, false),
        sheet::fix(finding, width),
    ];
    page.paragraph(theme::lines(labelled.concat()));

    let evidence = words::evidence(finding);
    if !evidence.is_empty() {
        page.heading("Evidence");
    }
    for (basis, text) in evidence {
        page.entry(Tone::Strong, words::basis(basis), &text);
    }
    add_coverage(&mut page, &finding.missing_probes, finding.lost_events);
    page
}

/// These stand out beside the summary, because the real cause may be in the state that could not be read.
pub fn failed_reads(finding: &Finding, width: usize) -> Vec<Line<'static>> {
    let sentences = finding.failed_reads.iter().map(|read| format!("podpath {}.", words::failed_read(read)));
    sentences.flat_map(|sentence| wrapped(Tone::Doubtful, &sentence, width)).collect()
}
