//! `podpath replay`.

use std::time::Instant;

use anyhow::{Result, ensure};
use podpath_analysis::playback::Player;
use podpath_view::tui::{Request, SharedState};

use super::{Exit, files::Files, screen, ticker::Ticker};

pub fn run(files: Files) -> Result<Exit> {
    let (timeline, _) = files.line_up()?;
    ensure!(screen::is_available(), "replay needs a terminal. `podpath report` prints the findings");
    let (mut player, cluster) = Player::open(timeline)?;
    let (desk, mut last_beat) = (SharedState::new(cluster, Some(player.position.clone())), Instant::now());
    screen::run(desk, Ticker::new()?, None, |desk| {
        let desk = &mut *desk.lock().expect("the screen did not panic");
        player.pass(last_beat.elapsed(), &mut desk.cluster)?;
        for request in desk.requests.drain(..) {
            if let Request::Move(motion) = request {
                player.make(motion, &mut desk.cluster)?;
            }
        }
        (desk.position, last_beat) = (Some(player.position.clone()), Instant::now());
        Ok(())
    })?;
    Ok(Exit::Healthy)
}
