use insta::assert_snapshot;
use ratatui::{Terminal, backend::TestBackend};

use super::*;
use crate::{testing::*, trace::*};

fn flow(port: u16) -> Tuple {
    tuple(Protocol::Tcp, &format!("10.0.1.21:4{port:04}"), &format!("10.0.2.7:{port}"))
}

fn connect(stage: &mut Stage, port: u16) {
    for packet in [syn(flow(port)), syn_ack(flow(port)), segment(flow(port), 1001, 5001, 0)] {
        stage.send(packet, false, None);
    }
    stage.wait(100);
}

fn fail(stage: &mut Stage, port: u16) {
    stage.send(syn(flow(port)), false, Some(dropped(Some("NETFILTER_DROP"), Some("nft_do_chain"))));
    stage.wait(100);
}

fn render(screen: &mut Screen, stage: &Stage, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame, &stage.analysis)).unwrap();
    terminal.backend().to_string()
}

#[test]
fn an_older_failure_comes_first_and_names_stay_text() {
    let mut stage = Stage::new("a\x1b[2J");
    fail(&mut stage, 81);
    connect(&mut stage, 80);
    stage.lose_events();
    assert_snapshot!(render(&mut Screen::new(String::new()), &stage, 80, 24));
}

#[test]
fn an_empty_screen_says_why() {
    assert_snapshot!(render(&mut Screen::new("--port 53".to_owned()), &Stage::new("cart"), 80, 10));
}

#[test]
fn the_selection_stays_on_its_flow_while_rows_move() {
    let (mut stage, mut screen) = (Stage::new("cart"), Screen::new(String::new()));
    connect(&mut stage, 80);
    connect(&mut stage, 443);
    screen.press(KeyCode::Down.into());
    let selected = |screen: &mut Screen, stage: &Stage| {
        render(screen, stage, 80, 24)
            .lines()
            .enumerate()
            .find_map(|(row, line)| line.starts_with("\"> ").then(|| (row, line.contains(":80 "))))
    };
    assert_eq!(selected(&mut screen, &stage), Some((2, true)));
    fail(&mut stage, 81);
    assert_eq!(selected(&mut screen, &stage), Some((3, true)));
}

#[test]
fn it_fills_any_screen() {
    let mut stage = Stage::new("cart");
    (1..40).for_each(|port| fail(&mut stage, port));
    let mut screen = Screen::new(String::new());
    for key in [KeyCode::End, KeyCode::Enter, KeyCode::End, KeyCode::Esc] {
        screen.press(key.into());
        for (width, height) in [(1, 1), (10, 2), (30, 5), (200, 60)] {
            assert_eq!(render(&mut screen, &stage, width, height).lines().count(), usize::from(height));
        }
    }
}
