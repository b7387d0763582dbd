//! The screen as `podpath replay` drives it, on recordings of real kernels.

use std::path::Path;

use insta::assert_snapshot;
use podpath_analysis::playback::{Player, Timeline};
use podpath_recording::Recording;

use super::*;

/// A connection through a VXLAN tunnel that the far node drops, recorded on both nodes.
const TWO_NODES: &[&str] = &["v1-n1.gz", "v1-n2.gz"];

struct Replay {
    player: Player,
    shared: SharedState,
    screen: Screen,
    size: (u16, u16),
}

impl Replay {
    fn open(samples: &[&str], theme: Theme, size: (u16, u16)) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../recording/samples");
        let recordings = samples.iter().flat_map(|name| Recording::open(&folder.join(name)).unwrap());
        let (player, cluster) = Player::open(Timeline::new(recordings.collect()).unwrap()).unwrap();
        let shared = SharedState::new(cluster, Some(player.position.clone()));
        Self { player, shared, screen: Screen::new(theme), size }
    }

    fn render(&mut self) -> String {
        self.screen.refresh(&mut self.shared);
        for request in self.shared.requests.drain(..) {
            let Request::Move(movement) = request else { panic!("a replay cannot do {request:?}") };
            self.player.make(movement, &mut self.shared.cluster).unwrap();
        }
        self.shared.position = Some(self.player.position.clone());
        self.screen.refresh(&mut self.shared);
        draw(&mut self.screen, self.size.0, self.size.1).to_string()
    }

    fn press(&mut self, keys: &str) -> String {
        for key in keys.chars() {
            self.render();
            self.screen.press(key_code(key).into());
        }
        self.render()
    }
}

#[test]
fn two_nodes_at_80_by_24() {
    let mut replay = Replay::open(TWO_NODES, FULL, (80, 24));
    for (name, keys) in [("flows", ""), ("path", "2"), ("all_hops", "a"), ("evidence", "\n"), ("node_end", "5G")] {
        assert_snapshot!(name, replay.press(keys));
    }
}

#[test]
fn two_nodes_on_a_wide_screen() {
    let mut replay = Replay::open(TWO_NODES, FULL, (160, 40));
    assert_snapshot!("wide_flows", replay.press(""));
    assert_snapshot!("wide_path", replay.press("2"));
}

#[test]
fn seeking_back_and_forth_gives_the_same_screen() {
    let mut replay = Replay::open(TWO_NODES, FULL, (80, 24));
    let at_the_end = replay.press(">");
    let at_the_start = replay.press("<");
    assert!(at_the_start.contains("0 failing") && at_the_start.contains(" 0.00 s ●─"), "{at_the_start}");
    assert_eq!(replay.press(">"), at_the_end);
}

#[test]
fn a_replay_neither_connects_nor_saves() {
    assert!(Replay::open(TWO_NODES, FULL, (80, 24)).press("Sw").contains("this is a recording"));
}

#[test]
fn every_symbol_has_an_ascii_form() {
    let mut replay = Replay::open(TWO_NODES, PLAIN, (80, 24));
    for keys in ["", "<", ">bbs", "2", "a", "\n", "3", "4", "5"] {
        let screen = replay.press(keys).replace("? help", "");
        assert!(screen.is_ascii() && !screen.contains('?'), "{screen}");
    }
}

#[test]
fn a_screen_of_any_size_is_drawn() {
    for size in [(1, 1), (12, 4), (25, 6), (40, 9), (400, 120)] {
        let mut replay = Replay::open(TWO_NODES, FULL, size);
        for keys in ["", "G", "2", "\n", "3", "4", "5G", "?G"] {
            assert!(replay.press(keys).lines().count() == usize::from(size.1));
        }
    }
}
