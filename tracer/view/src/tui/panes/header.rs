//! The top line: the tabs, the nodes, and how many flows are failing.

use ratatui::{
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    text::Line,
    widgets::{Tabs, Widget},
};

use crate::{
    sheet::Tone,
    tui::{
        Screen,
        format::elide_line,
        rows::Counts,
        tab::Tab,
        theme::{span, style},
        widgets::{cells, render_at_right},
    },
};

const WIDE_SCREEN: u16 = 100;

pub fn render(screen: &Screen, area: Rect, buffer: &mut Buffer) {
    let area = render_at_right(counts(screen, area.width), area, buffer);
    let open_tab = (!screen.shows_help).then_some(screen.tab);
    // The brackets mark the open tab on a terminal that ignores styles.
    let titles = Tab::ALL
        .map(|tab| if Some(tab) == open_tab { format!("[{}]", tab.title()) } else { format!(" {} ", tab.title()) });
    let tabs_width = cells(titles.iter().map(String::len).sum());
    let [tabs_area, nodes_area] =
        Layout::horizontal([Constraint::Length(tabs_width), Constraint::Fill(1)]).spacing(2).areas(area);
    Tabs::new(titles)
        .select(open_tab.map(Tab::index))
        .highlight_style(style(Tone::Selected))
        .padding("", "")
        .divider("")
        .render(tabs_area, buffer);
    elide_line(span(Tone::Strong, &screen.status.nodes).into(), nodes_area.width).render(nodes_area, buffer);
}

fn counts(screen: &Screen, width: u16) -> Line<'static> {
    let Counts { all, failing, past } = screen.rows.counts();
    Line::from(vec![
        span(Tone::Doubtful, if screen.is_paused { "PAUSED  " } else { "" }),
        span(if failing > 0 { Tone::Bad } else { Tone::Good }, format!("{failing} failing")),
        span(Tone::Plain, format!(" of {all}")),
        span(Tone::Faint, if past > 0 && width >= WIDE_SCREEN { format!(", {past} earlier") } else { String::new() }),
    ])
}
