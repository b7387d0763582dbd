//! `podpath replay`.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::{Exit, report::Files, screen, ticker::Ticker};
use crate::{
    playback::Player,
    view::tui::{Desk, Request},
};

pub fn run(mut files: Files) -> Result<Exit> {
    let timeline = files.line_up()?;
    ensure!(screen::is_available(), "replay needs a terminal. `podpath report` prints the findings");
    let (mut player, cluster) = Player::open(timeline)?;
    let (desk, mut last_beat) = (Desk::new(cluster, Some(player.position.clone())), Instant::now());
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
