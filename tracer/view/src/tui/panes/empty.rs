//! Says why there is no flow to show, and what to do about it.

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Rect},
    text::Line,
    widgets::{Paragraph, Widget},
};

use crate::{
    sheet::Tone,
    tui::{Screen, theme::wrapped, widgets::cells},
};

const MAX_WIDTH: u16 = 64;

pub fn render(screen: &Screen, area: Rect, buffer: &mut Buffer) {
    let (reason, advice) = explain(screen);
    let width = area.width.min(MAX_WIDTH).into();
    let lines =
        [wrapped(Tone::Strong, &reason, width), vec![Line::default()], wrapped(Tone::Plain, advice, width)].concat();
    let area = area.centered_vertically(Constraint::Length(cells(lines.len())));
    Paragraph::new(lines).centered().render(area, buffer);
}

fn explain(screen: &Screen) -> (String, &'static str) {
    const RESUME: &str = "Press p to resume.";
    if screen.selected.is_some() {
        return ("That flow has expired during the pause.".to_owned(), RESUME);
    }
    let hidden = screen.rows.all_flows();
    if hidden > 0 {
        let reason = format!("None of the {hidden} flows matches /{}.", screen.rows.search());
        return (reason, "Press Esc to clear the search.");
    }
    if screen.is_paused {
        return ("The table was paused before any packet came.".to_owned(), RESUME);
    }
    let no_packet = if screen.status.is_filtered {
        format!("No packet has matched {}", screen.status.filter)
    } else {
        "No packet has crossed this node".to_owned()
    };
    match &screen.replay {
        Some(position) if position.now < position.end => {
            (format!("{no_packet} by this time."), "Press Space to play, or n to go to the next finding.")
        }
        Some(_) => (
            format!("{no_packet} in the recording's last minute."),
            "Press Space to play it from the start. `podpath report` lists its findings.",
        ),
        None if screen.status.is_filtered => (
            format!("{no_packet} in the last minute."),
            "A crashing pod may try only every few minutes, and a security group or firewall may stop a client before \
             the nodes. `podpath why POD TARGET` tries a connection now.",
        ),
        None => (
            format!("{no_packet} in the last minute."),
            "A crashing pod may try only every few minutes. `podpath why POD TARGET` tries a connection from it now.",
        ),
    }
}
