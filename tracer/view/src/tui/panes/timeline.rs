//! Where a replay stands: a bar from the start to the end, with a cross at each finding.

use podpath_analysis::playback::Position;
use podpath_model::Time;
use podpath_recording::Ending;
use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    widgets::{LineGauge, Widget},
};

use crate::{
    sheet::Tone,
    tui::{
        theme::{span, style},
        widgets::{cells, render_at_right},
    },
};

pub fn render(position: &Position, area: Rect, buffer: &mut Buffer) {
    let seconds = |time: Time| time.since(position.start).as_secs_f64();
    let length = seconds(position.end);
    let ratio = |time: Time| if length > 0.0 { (seconds(time) / length).min(1.0) } else { 0.0 };

    let end = span(Tone::Plain, format!("{length:.2} s{}", flaw(position)));
    let area = render_at_right(end.into(), area, buffer);
    let state = if position.is_playing { format!("playing {}x", position.speed) } else { "paused".to_owned() };
    let label = span(Tone::Strong, format!("{state:11} {:6.2} s", seconds(position.now)));
    // The gauge leaves one column between its label and its bar.
    let [_, bar] = Layout::horizontal([Constraint::Length(cells(label.width() + 1)), Constraint::Fill(1)]).areas(area);
    LineGauge::default()
        .label(label)
        .ratio(ratio(position.now))
        .filled_symbol("━")
        .unfilled_symbol("─")
        .unfilled_style(style(Tone::Faint))
        .render(area, buffer);

    if bar.is_empty() {
        return;
    }
    let mut mark = |time: Time, tone: Tone, symbol: &str| {
        let column = ((ratio(time) * f64::from(bar.width)) as u16).min(bar.width - 1);
        let cell = &mut buffer[(bar.x + column, bar.y)];
        cell.reset();
        cell.set_symbol(symbol).set_style(style(tone));
    };
    for &time in &position.findings {
        mark(time, Tone::Bad, "✗");
    }
    mark(position.now, Tone::Strong, "●");
}

fn flaw(position: &Position) -> &'static str {
    match position.endings.iter().find(|&&ending| ending != Ending::Whole) {
        None => "",
        Some(Ending::Cut) => ", cut off",
        Some(_) => ", damaged",
    }
}
