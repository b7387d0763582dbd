//! `podpath replay`.

use std::{sync::Mutex, time::Instant};

use anyhow::{Result, ensure};
use podpath_analysis::playback::Player;
use podpath_view::tui::{Request, SharedState};

use super::{Exit, files::Files, screen, signals::Signals};

pub async fn run(files: Files) -> Result<Exit> {
    let (timeline, _) = files.line_up()?;
    ensure!(screen::is_available(), "replay needs a terminal. `podpath report` prints the findings");
    let (mut player, cluster) = Player::open(timeline)?;
    let shared = SharedState::new(cluster, Some(player.position.clone()));
    let feed = async |shared: &Mutex<SharedState>| {
        loop {
            let paused = Instant::now();
            tokio::time::sleep(screen::REQUEST_INTERVAL).await;
            let shared = &mut *screen::lock(shared);
            player.pass(paused.elapsed(), &mut shared.cluster)?;
            for request in shared.requests.drain(..) {
                if let Request::Move(motion) = request {
                    player.make(motion, &mut shared.cluster)?;
                }
            }
            shared.position = Some(player.position.clone());
        }
    };
    screen::run(shared, &mut Signals::catch()?, None, feed).await?;
    Ok(Exit::Healthy)
}
