//! Divides the screen among the panes.

use podpath_analysis::Finding;
use ratatui::{
    Frame,
    buffer::Buffer,
    layout::{Constraint, Layout, Rect},
    widgets::{Paragraph, StatefulWidget, Widget},
};

use super::{
    Screen, compare, finding,
    panes::{
        empty,
        flow_table::{FlowTable, HEADER_HEIGHT},
        header, help, node, prompt, status, timeline,
    },
    tab::Tab,
    theme::{self, span},
    widgets::{Page, cells, fold, titled_block},
};
use crate::sheet::{self, Tone};

/// Room for the selected flow's title, figures, diagram, summary and fix.
const DETAIL_HEIGHT: u16 = 14;
const MIN_TABLE_HEIGHT: u16 = HEADER_HEIGHT + 3;

impl Screen {
    pub fn draw(&mut self, frame: &mut Frame) {
        let area = frame.area();
        let buffer = frame.buffer_mut();
        let prompt = prompt::lines(self, area.width);
        let [header_area, body_area, timeline_area, status_area, prompt_area] = Layout::vertical([
            Constraint::Length(1),
            Constraint::Fill(1),
            Constraint::Length(self.replay.is_some().into()),
            Constraint::Length(1),
            Constraint::Length(cells(prompt.len())),
        ])
        .areas(area);

        header::render(self, header_area, buffer);
        self.draw_body(body_area, buffer);
        if let Some(position) = &self.replay {
            timeline::render(position, timeline_area, buffer);
        }
        status::render(&self.status, self.rows.search(), status_area, buffer);
        Paragraph::new(prompt).render(prompt_area, buffer);
        self.theme.apply(buffer);
    }

    fn draw_body(&mut self, area: Rect, buffer: &mut Buffer) {
        if self.shows_help {
            return help::page(self, area).render(area, buffer, &mut self.page_viewport);
        }
        match (self.tab, self.finding()) {
            (Tab::Node, _) => node::page(&self.nodes, area).render(area, buffer, &mut self.page_viewport),
            (Tab::Flows, finding) if self.selected.is_some() => self.draw_flows(finding.as_deref(), area, buffer),
            (Tab::Flows, _) | (_, None) => empty::render(self, area, buffer),
            (tab, Some(finding)) => {
                let area = render_title(&finding, String::new(), area, buffer);
                let mut page = Page::new(area);
                let width = page.text_width();
                let counterpart = self.selected.as_ref().and_then(|selected| selected.counterpart.as_ref());
                page.paragraph(theme::lines(match (tab, counterpart) {
                    (Tab::Path, _) => {
                        self.path.lines(&finding, area.width.saturating_sub(2).into(), area.height.into())
                    }
                    (Tab::Compare, Some(other)) if other.verdict.is_failure() => compare::lines(other, &finding, width),
                    (Tab::Compare, Some(other)) => compare::lines(&finding, other, width),
                    (Tab::Compare, None) => compare::without_counterpart(&finding, width),
                    _ => finding::whole(&finding, width),
                }));
                page.render(area, buffer, &mut self.page_viewport);
            }
        }
    }

    /// The table, and the selected flow below it.
    fn draw_flows(&mut self, finding: Option<&Finding>, area: Rect, buffer: &mut Buffer) {
        let row_count = self.rows.row_count();
        let [table_area, detail_area] =
            Layout::vertical([Constraint::Length(table_height(row_count, area.height)), Constraint::Fill(1)])
                .areas(area);
        let selected = self.cursor.position();
        FlowTable { rows: &self.rows, selected }.render(table_area, buffer, &mut self.table_viewport);

        let (Some(finding), Some(row)) = (finding, &self.selected) else { return };
        let position = if self.table_viewport.overflows() {
            format!(" row {} of {row_count} ─", selected + 1)
        } else {
            String::new()
        };
        let area = render_title(finding, position, detail_area, buffer);
        let height = usize::from(area.height);
        let mut lines =
            fold(theme::lines(finding::brief(finding, &row.summary, area.width.into(), height)), area.width);
        if lines.len() > height {
            lines.truncate(height.saturating_sub(1));
            lines.push(span(Tone::Faint, "… press 3 for the whole finding").into());
        }
        Paragraph::new(lines).render(area, buffer);
    }
}

/// The table grows with its rows until the selected flow needs the rest.
fn table_height(row_count: usize, body_height: u16) -> u16 {
    let detail_height = DETAIL_HEIGHT.max(body_height / 5 * 2);
    let most = body_height.saturating_sub(detail_height).max(MIN_TABLE_HEIGHT);
    // With some rows to spare, the first few flows do not push the selected flow down one by one.
    let least = most.min(HEADER_HEIGHT + body_height / 5);
    cells(row_count).saturating_add(HEADER_HEIGHT).clamp(least, most)
}

/// Draws a line with the finding's verdict and ends, and `note` at its right. Returns the area below it.
fn render_title(finding: &Finding, note: String, area: Rect, buffer: &mut Buffer) -> Rect {
    let note = span(Tone::Faint, note).into_right_aligned_line();
    let title_width = area.width.saturating_sub(cells(note.width()));
    let block = titled_block(theme::line(sheet::title(finding)), title_width).title(note);
    let inner = block.inner(area);
    block.render(area, buffer);
    inner
}
