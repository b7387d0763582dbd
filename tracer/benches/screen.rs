//! How long a frame of the TUI takes with 100,000 flows, while 2,000 more begin every second.

mod traffic;

use std::time::Instant;

use podpath_analysis::Analysis;
use podpath_view::tui::{Screen, SharedState, Theme};
use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};
use traffic::Traffic;

const FRAMES: usize = 40;
/// A frame is drawn four times a second.
const TICKS_PER_FRAME: usize = 12;

fn main() -> anyhow::Result<()> {
    let views = [
        ("as it starts", false, ""),
        ("by pod, one group open", false, "bbl"),
        ("searched", false, "/service-1"),
        ("Compare", false, "4"),
        ("every flow a row", true, "bbb"),
        ("the same, by destination", true, "bbbss"),
    ];
    println!("view                       flows   median   slowest");
    for (name, is_scattered, keys) in views {
        let mut shared = SharedState::new(Analysis::default().into(), None);
        let mut traffic = Traffic::new(2000, is_scattered);
        Traffic::state().into_iter().for_each(|record| shared.cluster.apply(0, &record));
        let mut add_traffic = |shared: &mut SharedState, ticks| {
            (0..ticks).flat_map(|_| traffic.tick()).for_each(|record| shared.cluster.apply(0, &record));
            shared.cluster.take_news();
        };
        add_traffic(&mut shared, 55 * 50);
        let mut screen = Screen::new(Theme { has_colour: true, has_unicode: true });
        let mut terminal = Terminal::new(TestBackend::new(200, 60))?;
        for key in keys.chars() {
            screen.refresh(&mut shared);
            screen.press(KeyCode::Char(key).into());
        }
        screen.refresh(&mut shared);
        let mut times = Vec::new();
        for _ in 0..FRAMES {
            add_traffic(&mut shared, TICKS_PER_FRAME);
            let started = Instant::now();
            screen.refresh(&mut shared);
            terminal.draw(|frame| screen.draw(frame))?;
            times.push(started.elapsed());
        }
        times.sort();
        println!(
            "{name:26} {:<7} {:<8.1?} {:.1?}",
            shared.cluster.listed_flows().count(),
            times[FRAMES / 2],
            times[FRAMES - 1]
        );
    }
    Ok(())
}
