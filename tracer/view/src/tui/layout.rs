//! Divides the screen among the panes.

use podpath_analysis::Finding;
use ratatui::{
    Frame,
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    widgets::{Paragraph, StatefulWidget, Widget},
};

use super::{
    Screen,
    panes::{
        compare, dns, empty, finding, flow_detail,
        flow_table::{FlowTable, HEADER_HEIGHT},
        header, help, node, prompt, status, time, timeline,
    },
    tab::Tab,
    theme,
    widgets::{cells, render_title},
};
use crate::sheet;

/// Room for the selected flow's title, figures, diagram, summary and fix.
const DETAIL_HEIGHT: u16 = 15;
const MIN_TABLE_HEIGHT: u16 = HEADER_HEIGHT + 3;
/// A screen of this height can spare a blank line below the table, and another above the status line.
const TALL_SCREEN: u16 = 30;

impl Screen {
    pub fn draw(&mut self, frame: &mut Frame) {
        let area = frame.area();
        let buffer = frame.buffer_mut();
        let prompt = prompt::lines(self, area.width);
        let gap = u16::from(area.height >= TALL_SCREEN);
        let [header_area, body_area, _, timeline_area, status_area, prompt_area] = Layout::vertical([
            Constraint::Length(1),
            Constraint::Fill(1),
            Constraint::Length(gap),
            Constraint::Length(self.replay.is_some().into()),
            Constraint::Length(1),
            Constraint::Length(cells(prompt.len())),
        ])
        .areas(area);

        header::render(self, header_area, buffer);
        self.draw_body(gap, body_area, buffer);
        if let Some(position) = &self.replay {
            timeline::render(position, timeline_area, buffer);
        }
        status::render(&self.status, self.rows.search(), status_area, buffer);
        Paragraph::new(prompt).render(prompt_area, buffer);
        self.theme.apply(buffer);
    }

    fn draw_body(&mut self, gap: u16, area: Rect, buffer: &mut Buffer) {
        if self.shows_help {
            return help::page(self, area).render(area, buffer, &mut self.page_viewport);
        }
        match (self.tab, self.finding().as_deref()) {
            (Tab::Flows, finding) if self.selected.is_some() => self.draw_flows(finding, gap, area, buffer),
            (Tab::Path, Some(finding)) => {
                let area = render_finding_title(finding, "", area, buffer);
                self.path.render(finding, area, buffer);
            }
            (Tab::Finding, Some(finding)) => {
                let area = render_finding_title(finding, "", area, buffer);
                finding::page(finding, area).render(area, buffer, &mut self.page_viewport);
            }
            (Tab::Compare, Some(finding)) => {
                let area = render_finding_title(finding, "", area, buffer);
                compare::page(finding, self.counterpart().as_deref(), area).render(
                    area,
                    buffer,
                    &mut self.page_viewport,
                );
            }
            (Tab::Node, _) => node::page(&self.nodes, area).render(area, buffer, &mut self.page_viewport),
            (Tab::Time, Some(finding)) => {
                let area = render_finding_title(finding, "", area, buffer);
                time::render(
                    finding,
                    self.selected.as_ref().map(|selected| (&self.rows, &selected.summary)),
                    area,
                    buffer,
                );
            }
            (Tab::Dns, _) => dns::page(self.dns.as_ref(), area).render(area, buffer, &mut self.page_viewport),
            (Tab::Flows | Tab::Path | Tab::Finding | Tab::Compare | Tab::Time, _) => empty::render(self, area, buffer),
        }
    }

    /// The table, and the selected flow below it.
    fn draw_flows(&mut self, finding: Option<&Finding>, gap: u16, area: Rect, buffer: &mut Buffer) {
        let row_count = self.rows.row_count();
        let table_height = table_height(row_count, area.height.saturating_sub(gap));
        let [table_area, detail_area] =
            Layout::vertical([Constraint::Length(table_height), Constraint::Fill(1)]).spacing(gap).areas(area);
        let position = self.cursor.position();
        FlowTable { rows: &self.rows, selected: position }.render(table_area, buffer, &mut self.table_viewport);

        let (Some(finding), Some(selected)) = (finding, &self.selected) else { return };
        let note = if self.table_viewport.overflows() {
            format!("row {} of {row_count}", position + 1)
        } else {
            String::new()
        };
        let detail_area = render_finding_title(finding, &note, detail_area, buffer);
        flow_detail::render(finding, (&self.rows, &selected.summary), detail_area, buffer);
    }
}

/// The table grows with its rows until the selected flow needs the rest.
fn table_height(row_count: usize, body_height: u16) -> u16 {
    let detail_height = DETAIL_HEIGHT.max(body_height / 2);
    let most = body_height.saturating_sub(detail_height).max(MIN_TABLE_HEIGHT);
    // With some rows to spare, the first few flows do not push the selected flow down one by one.
    let least = most.min(HEADER_HEIGHT + body_height / 5);
    cells(row_count).saturating_add(HEADER_HEIGHT).clamp(least, most)
}

/// Returns the area below the title.
fn render_finding_title(finding: &Finding, note: &str, area: Rect, buffer: &mut Buffer) -> Rect {
    render_title(theme::line(sheet::title(finding)), note, area, buffer)
}
