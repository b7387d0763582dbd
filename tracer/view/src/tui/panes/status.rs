//! The status line: what is traced, and what podpath cannot see.

use podpath_analysis::Cluster;
use podpath_model::MissingProbe;
use ratatui::{buffer::Buffer, layout::Rect, text::Line, widgets::Widget};

use crate::{
    sheet::Tone,
    tui::{
        format::{elide_line, number},
        theme::span,
        widgets::render_at_right,
    },
};

/// The status of all nodes together.
#[derive(Default)]
pub struct Status {
    pub nodes: String,
    pub filter: String,
    pub is_filtered: bool,
    pub missing_probes: Vec<MissingProbe>,
    pub lost_events: u64,
}

impl Status {
    pub fn of(cluster: &Cluster) -> Self {
        let mut status = Self::default();
        let mut nodes = Vec::new();
        let mut filters = Vec::new();
        for analysis in cluster.members.iter().map(|member| &member.analysis) {
            nodes.push(analysis.state.name.as_str());
            filters.push(if analysis.probe_run.is_some() {
                "podpath why".to_owned()
            } else {
                analysis.filter.to_string()
            });
            status.is_filtered |= analysis.probe_run.is_some() || !analysis.filter.is_empty();
            status.lost_events = status.lost_events.saturating_add(analysis.state.gaps.lost_events);
            for missing in &analysis.state.coverage.missing {
                if status.missing_probes.iter().all(|known| known.probe != missing.probe) {
                    status.missing_probes.push(missing.clone());
                }
            }
        }
        filters.dedup();
        Self { nodes: nodes.join("+"), filter: filters.join("; "), ..status }
    }
}

pub fn render(status: &Status, search: &str, area: Rect, buffer: &mut Buffer) {
    let mut traced = Line::from(span(Tone::Plain, &status.filter));
    if !search.is_empty() {
        traced.push_span(span(Tone::Strong, format!("  /{search}")));
    }
    let lost = match status.lost_events {
        0 => span(Tone::Faint, "0 events lost"),
        events => span(Tone::Bad, format!("{} EVENTS LOST", number(events))),
    };
    let coverage_line = |probes: &str| Line::from(vec![span(Tone::Faint, format!("{probes} · ")), lost.clone()]);

    let missing: Vec<_> = status.missing_probes.iter().map(|missing| missing.probe.id()).collect();
    let named = coverage_line(&format!("missing probes: {}", missing.join(", ")));
    let coverage = if missing.is_empty() {
        coverage_line("all probes")
    } else if traced.width() + named.width() < area.width.into() {
        named
    } else {
        coverage_line(&format!("missing probes: {}, see help", missing.len()))
    };
    let area = render_at_right(coverage, area, buffer);
    elide_line(traced, area.width).render(area, buffer);
}
