//! The Time tab: where the selected flow's time went, and how its two workloads have fared over the last minutes.

use std::time::Duration;

use podpath_analysis::{Finding, Timing, flow::SLOT_NANOSECONDS};
use podpath_model::Percentiles;
use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    text::Line,
    widgets::{Paragraph, Sparkline, Widget},
};

use crate::{
    sheet::Tone,
    tui::{
        format::{duration, number, whole_seconds},
        rows::{FlowRows, Sample, Summary},
        theme::{span, style},
        widgets::{Column, Grid, cells, render_at_right, render_title},
    },
    words,
};

const LABEL_WIDTH: u16 = 22;
const TIME_WIDTH: u16 = 8;
const MAX_CHART_HEIGHT: u16 = 6;

pub fn render(finding: &Finding, row: Option<(&FlowRows, &Summary)>, area: Rect, buffer: &mut Buffer) {
    let waterfall = match &finding.timing {
        Some(timing) => waterfall(timing, area.width),
        None => {
            vec![span(Tone::Faint, "podpath has not seen this flow's first request answered at the first try.").into()]
        }
    };
    let [waterfall_area, below] =
        Layout::vertical([Constraint::Length(cells(waterfall.len() + 1)), Constraint::Fill(1)]).areas(area);
    Paragraph::new(waterfall).render(waterfall_area, buffer);
    let Some((rows, row)) = row else { return };

    let [source, destination] = &rows.labels(row).workloads;
    let title = span(Tone::Strong, format!("{source} -> {destination}"));
    let below = render_title(title.into(), &words::counted(row.totals.connections as u32, "connection"), below, buffer);
    let table = percentile_table(row);
    let [table_area, charts_area] =
        Layout::vertical([Constraint::Length(cells(table.height())), Constraint::Fill(1)]).areas(below);
    table.render(0, table_area, buffer);
    render_charts(&rows.history(row, area.width.saturating_sub(LABEL_WIDTH).into()), charts_area, buffer);
}

/// Each bar starts where the one before has ended.
fn waterfall(timing: &Timing, width: u16) -> Vec<Line<'static>> {
    let parts = words::timing::parts(timing);
    let total: f64 = parts.iter().map(|(_, time)| time.as_secs_f64()).sum();
    let longest = parts.iter().map(|(_, time)| *time).max();
    let room = f64::from(width.saturating_sub(LABEL_WIDTH + TIME_WIDTH + 1));
    let columns = |seconds: f64| (room * seconds / total.max(f64::MIN_POSITIVE)) as usize;
    let mut elapsed = 0.0;
    let line = |&(part, time): &(&str, Duration)| {
        let start = columns(elapsed);
        elapsed += time.as_secs_f64();
        let tone = if Some(time) == longest { Tone::Strong } else { Tone::Plain };
        Line::from(vec![
            span(tone, format!("{part:0$}", LABEL_WIDTH.into())),
            span(tone, format!("{:1$}", duration(time), TIME_WIDTH.into())),
            span(tone, " ".repeat(start) + &"━".repeat((columns(elapsed) - start).max(1))),
        ])
    };
    parts.iter().map(line).collect()
}

fn percentile_table(row: &Summary) -> Grid {
    let line = |(name, times): (&str, Option<Percentiles>)| {
        let figures = times.map(|times| [times.p50, times.p95, times.p99].map(duration)).unwrap_or_default();
        let samples = number(times.map_or(0, |times| times.samples));
        [name.to_owned()].into_iter().chain(figures).chain([samples]).map(|text| span(Tone::Plain, text)).collect()
    };
    let time = |title| Column::whole(title).min_width(usize::from(TIME_WIDTH) - 2);
    let names = Column::whole("").min_width(usize::from(LABEL_WIDTH) - 2);
    let lines = [("round trip", row.connect_time), ("first byte", row.first_byte)].map(line);
    Grid::new([names, time("P50"), time("P95"), time("P99"), Column::number("SAMPLES")], lines.into())
}

fn render_charts(history: &[Sample], area: Rect, buffer: &mut Buffer) {
    let per_mille = |part: u64, whole: u64| (1000 * part).div_ceil(whole.max(1)).min(1000);
    let series = |value: &dyn Fn(&Sample) -> u64| history.iter().map(value).collect::<Vec<_>>();
    let as_time: fn(u64) -> String = |microseconds| duration(Duration::from_micros(microseconds));
    let charts = [
        ("round trip", series(&|sample| sample.delay.as_micros() as u64), as_time, Tone::Plain),
        (
            "retransmits",
            series(&|sample| per_mille(sample.retransmits, sample.packets)),
            words::percent,
            Tone::Doubtful,
        ),
        (
            "failures",
            series(&|sample| per_mille(sample.failed, sample.failed + sample.worked)),
            words::percent,
            Tone::Bad,
        ),
    ];
    let height = Constraint::Length((area.height.saturating_sub(1) / 3).min(MAX_CHART_HEIGHT));
    let [areas @ .., axis] = Layout::vertical([height, height, height, Constraint::Length(1)]).areas::<4>(area);
    let columns = Layout::horizontal([Constraint::Length(LABEL_WIDTH), Constraint::Fill(1)]);
    for ((name, values, figure, tone), area) in charts.into_iter().zip(areas) {
        // A blank line above each chart keeps its bars from touching the chart before.
        let [_, area] =
            Layout::vertical([Constraint::Length((area.height > 1).into()), Constraint::Fill(1)]).areas(area);
        let [label_area, bars_area] = columns.areas(area);
        let peak = values.iter().copied().max().unwrap_or(0);
        let scale = if peak == 0 { "none".to_owned() } else { format!("to {}", figure(peak)) };
        let label = Line::from(vec![span(Tone::Plain, format!("{name} ")), span(Tone::Faint, scale)]);
        label.render(label_area.rows().next_back().unwrap_or_default(), buffer);
        // Rounding up keeps a small value visible.
        let steps = u64::from(bars_area.height) * 8;
        let bars = values.iter().map(|value| value.saturating_mul(steps).div_ceil(peak.max(1)));
        Sparkline::default().data(bars).max(steps).style(style(tone)).render(bars_area, buffer);
    }
    let [_, axis] = columns.areas(axis);
    let start = whole_seconds(Duration::from_nanos(SLOT_NANOSECONDS * history.len() as u64));
    span(Tone::Faint, format!("{start} ago"))
        .render(render_at_right(span(Tone::Faint, "now").into(), axis, buffer), buffer);
}
