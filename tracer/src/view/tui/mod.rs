//! The live view. It runs on a thread of its own, and holds the analysis only while it fills a frame in memory, so a
//! slow terminal never stalls capture.

mod detail;
mod flows;
mod status;

use std::{
    io,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use ratatui::{
    Frame,
    crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
    layout::{Constraint, Layout},
    style::{Color, Style},
};

use self::flows::FlowTable;
use super::sheet::Tone;
use crate::diagnose::Analysis;

const FRAME_INTERVAL: Duration = Duration::from_millis(200);

/// Runs until the user quits or `stop` is set, and restores the terminal.
pub fn run(analysis: &Mutex<Analysis>, filter: String, stop: &AtomicBool) -> io::Result<()> {
    let mut terminal = ratatui::try_init()?;
    let mut screen = Screen::new(filter);
    let mut show = || {
        while !stop.load(Ordering::Relaxed) {
            terminal.draw(|frame| screen.draw(frame, &analysis.lock().expect("the capture thread did not panic")))?;
            if event::poll(FRAME_INTERVAL)?
                && let Event::Key(key) = event::read()?
                && screen.press(key) == Next::Quit
            {
                break;
            }
        }
        Ok(())
    };
    let result = show();
    ratatui::try_restore().and(result)
}

#[derive(PartialEq, Eq)]
enum Next {
    Stay,
    Quit,
}

struct Screen {
    /// As the user gave it.
    filter: String,
    table: FlowTable,
    /// The finding fills the screen, scrolled by this many lines.
    zoom: Option<u16>,
}

impl Screen {
    fn new(filter: String) -> Self {
        Self { filter, table: FlowTable::default(), zoom: None }
    }

    fn press(&mut self, key: KeyEvent) -> Next {
        let rows = match key.code {
            KeyCode::Char('q') => return Next::Quit,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Next::Quit,
            KeyCode::Enter | KeyCode::Esc => {
                self.zoom = (key.code == KeyCode::Enter && self.zoom.is_none()).then_some(0);
                return Next::Stay;
            }
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::PageDown => 10,
            KeyCode::PageUp => -10,
            KeyCode::End | KeyCode::Char('G') => i16::MAX,
            KeyCode::Home | KeyCode::Char('g') => i16::MIN,
            _ => return Next::Stay,
        };
        match &mut self.zoom {
            Some(scroll) => *scroll = scroll.saturating_add_signed(rows),
            None => self.table.step(rows.into()),
        }
        Next::Stay
    }

    fn draw(&mut self, frame: &mut Frame, analysis: &Analysis) {
        let flows = flows::sorted(analysis);
        let selected = self.table.select(&flows, self.zoom.is_some()).map(|flow| analysis.describe(flow));
        let status = status::lines(analysis, &flows, &self.filter, frame.area().width);
        let [body, footer] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(status.len() as u16)]).areas(frame.area());
        frame.render_widget(ratatui::text::Text::from(status), footer);
        match (selected, &mut self.zoom) {
            (None, _) => flows::draw_empty(frame, body, &self.filter),
            (Some(finding), Some(scroll)) => detail::draw(frame, body, &finding, Some(scroll)),
            (Some(finding), None) => {
                let table_height =
                    (flows.len().min(u16::MAX.into()) as u16).saturating_add(1).min((body.height / 3).max(4));
                let wanted = detail::height(&finding, body.width).min(body.height.saturating_sub(table_height));
                let [table, pane] =
                    Layout::vertical([Constraint::Fill(1), Constraint::Length(wanted.max(body.height / 2))])
                        .areas(body);
                self.table.draw(frame, table, analysis, &flows);
                detail::draw(frame, pane, &finding, None);
            }
        }
    }
}

fn style(tone: Tone) -> Style {
    match tone {
        Tone::Plain => Style::new(),
        Tone::Faint => Style::new().dim(),
        Tone::Strong => Style::new().bold(),
        Tone::Good => Style::new().fg(Color::Green),
        Tone::Doubtful => Style::new().fg(Color::Yellow).bold(),
        Tone::Bad => Style::new().fg(Color::Red).bold(),
    }
}

#[cfg(test)]
mod tests;
