//! The Compare tab: a failing flow beside a working one to the same destination.

use podpath_analysis::Finding;
use ratatui::{layout::Rect, text::Span};

use super::hop_details;
use crate::{
    parting::Course,
    path_nodes::PathNodeKind,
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
    let mut sides = [selected, counterpart].map(Course::of);
    if counterpart.verdict.is_failure() {
        sides.reverse();
    }
    let [failing, working] = &sides;
    let difference = failing.parts_from(working);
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

impl Course<'_> {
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
