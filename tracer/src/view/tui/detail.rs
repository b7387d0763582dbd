//! The selected flow's finding and path.

use ratatui::{
    Frame,
    layout::Rect,
    text::{Line, Span},
    widgets::{Block, Borders, Paragraph},
};

use super::style;
use crate::{diagnose::Finding, view::sheet};

fn styled(line: sheet::Line) -> Line<'static> {
    line.into_iter().map(|(tone, text)| Span::styled(text, style(tone))).collect()
}

/// The answer comes before the path, so that a small screen cuts the less important part.
fn lines(finding: &Finding, width: u16, in_full: bool) -> Vec<sheet::Line> {
    let width = width.into();
    let evidence = if in_full { sheet::evidence(finding, width) } else { Vec::new() };
    let mut sections =
        vec![sheet::summary(finding, width), sheet::path(finding, in_full), sheet::fix(finding, width), evidence];
    sections.retain(|section| !section.is_empty());
    sections.join(&Vec::new())
}

pub fn height(finding: &Finding, width: u16) -> u16 {
    u16::try_from(lines(finding, width, false).len() + 1).unwrap_or(u16::MAX)
}

/// With `scroll` it is shown in full, and `scroll` is kept within its length.
pub fn draw(frame: &mut Frame, area: Rect, finding: &Finding, scroll: Option<&mut u16>) {
    let lines = lines(finding, area.width, scroll.is_some());
    let hidden = u16::try_from(lines.len() + 1).unwrap_or(u16::MAX).saturating_sub(area.height);
    let scroll = scroll.map_or(0, |scroll| {
        *scroll = hidden.min(*scroll);
        *scroll
    });
    let mut title = styled(sheet::title(finding));
    title.push_span(" ");
    let paragraph = Paragraph::new(lines.into_iter().map(styled).collect::<Vec<_>>()).scroll((scroll, 0));
    frame.render_widget(paragraph.block(Block::new().borders(Borders::TOP).title(title)), area);
}
