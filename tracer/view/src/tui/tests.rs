use insta::assert_snapshot;
use podpath_analysis::{Analysis, testing::*};
use podpath_model::*;
use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};

use super::*;

const FANCY: Theme = Theme { has_colour: true, has_unicode: true };

struct Bench {
    stage: Stage,
    screen: Screen,
    requests: Vec<Request>,
    client_port: u16,
}

impl Bench {
    fn new(pod: &str, theme: Theme) -> Self {
        Self { stage: Stage::new(pod), screen: Screen::new(theme), requests: Vec::new(), client_port: 40_000 }
    }

    fn flow(&mut self, port: u16) -> Tuple {
        self.client_port += 1;
        tuple(Protocol::Tcp, &format!("10.0.1.21:{}", self.client_port), &format!("10.0.2.7:{port}"))
    }

    fn connect(&mut self, port: u16) {
        let flow = self.flow(port);
        [syn(flow), syn_ack(flow), segment(flow, 1001, 5001, 0)]
            .into_iter()
            .for_each(|packet| self.stage.send(packet, false, None));
        self.stage.wait(100);
    }

    fn fail(&mut self, port: u16, reason: &str, times: usize) {
        for _ in 0..times {
            let flow = self.flow(port);
            self.stage.send(syn(flow), false, Some(dropped(Some(reason), Some("nf_hook_slow"))));
        }
        self.stage.wait(100);
    }

    fn render(&mut self, width: u16, height: u16) -> String {
        let mut desk = SharedState::new(std::mem::replace(&mut self.stage.cluster, Analysis::default().into()), None);
        self.screen.refresh(&mut desk);
        self.stage.cluster = desk.cluster;
        self.requests.extend(desk.requests);
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| self.screen.draw(frame)).unwrap();
        terminal.backend().to_string()
    }

    /// A line end is Enter, and `\x1b` is Esc.
    fn press(&mut self, keys: &str) -> String {
        for key in keys.chars() {
            self.render(80, 24);
            let code = match key {
                '\n' => KeyCode::Enter,
                '\t' => KeyCode::Tab,
                '\x1b' => KeyCode::Esc,
                _ => KeyCode::Char(key),
            };
            assert_ne!(self.screen.press(code.into()), Next::Quit);
        }
        self.render(80, 24)
    }

    fn selected(&mut self) -> (usize, String) {
        self.press("")
            .lines()
            .enumerate()
            .find(|(_, line)| line.starts_with("\"> "))
            .map(|(row, line)| (row, line.to_owned()))
            .unwrap()
    }
}

fn outage(pod: &str, theme: Theme) -> Bench {
    let mut bench = Bench::new(pod, theme);
    bench.connect(80);
    bench.fail(80, "NETFILTER_DROP", 1000);
    let mut node = Netns::clone(&bench.stage.analysis().state.node);
    node.links[0].mtu = 1400;
    bench.stage.apply(Record::Netns(node.into()));
    (0..3).for_each(|_| bench.connect(443));
    bench
}

#[test]
fn every_tab_at_80_by_24() {
    let mut bench = outage("cart", FANCY);
    for (name, keys) in [
        ("flows", ""),
        ("open_group", "\n"),
        ("path", "j\n"),
        ("finding", "\t"),
        ("compare", "\t"),
        ("node", "\t"),
        ("help", "?"),
    ] {
        assert_snapshot!(name, bench.press(keys));
    }
}

#[test]
fn a_wide_screen_has_every_column() {
    assert_snapshot!(outage("cart", FANCY).render(150, 28));
}

#[test]
fn a_plain_terminal_gets_ascii_and_names_stay_text() {
    let mut bench = outage("é\x1b[2J", Theme { has_colour: false, has_unicode: false });
    bench.stage.lose_events();
    assert_snapshot!(bench.press(""));
    for key in ["2", "3", "4", "5", "?"] {
        assert!(bench.press(key).chars().all(|character| character == '\n' || (' '..='~').contains(&character)));
    }
}

#[test]
fn an_empty_screen_says_why() {
    assert_snapshot!(Bench::new("cart", FANCY).render(80, 12));
    assert!(outage("cart", FANCY).press("/zebra").contains("None of the 1004 flows matches /zebra."));
}

#[test]
fn the_top_row_is_selected_until_the_user_chooses_and_then_the_choice_stays() {
    let mut bench = Bench::new("cart", FANCY);
    [80, 443].into_iter().for_each(|port| bench.connect(port));
    bench.fail(81, "NETFILTER_DROP", 1);
    assert!(bench.selected().1.contains(":81 "));
    bench.press("jj");
    bench.fail(82, "NO_SOCKET", 1);
    bench.connect(22);
    assert!(matches!(bench.selected(), (6, line) if line.contains(":80 ")));
    for keys in ["s", "ss", "bbb"] {
        bench.press(keys);
        assert!(bench.selected().1.contains(":80 "), "{keys}");
    }
}

#[test]
fn rows_are_searched_grouped_and_sorted() {
    let mut bench = outage("cart", FANCY);
    assert!(bench.press("/!FAILING :443\n").contains("0 failing of 3"));
    assert!(bench.press("\x1bb").contains("1000 of 1001: kernel drop"));
    assert!(bench.press("b").contains("2 destinations"));
    bench.connect(22);
    let place = |screen: String, port| screen.find(port).unwrap();
    assert!(place(bench.press("bb"), ":22 ") < place(bench.press(""), ":443 "));
    assert!(place(bench.press("sss"), ":22 ") > place(bench.press(""), ":443 "));
}

#[test]
fn a_pause_holds_the_rows_even_once_their_flows_expire() {
    let mut bench = outage("cart", FANCY);
    let paused = bench.press("p");
    bench.stage.wait(7 * 60_000);
    assert_eq!(bench.press(""), paused);
    assert!(bench.press("j2").contains("expired during the pause"));
    assert!(bench.press("p").contains("No packet"));
}

#[test]
fn why_is_asked_once_about_the_selected_flow() {
    let mut bench = outage("cart", FANCY);
    bench.press("jww");
    assert!(matches!(bench.requests[..], [Request::Why(tuple)] if tuple.dst.port == 443));
}

#[test]
fn any_keys_fill_any_screen() {
    let mut bench = outage("漢字", FANCY);
    for key in "G\nGg\x1b2a\nG3G4G5G?G1/x\x1bbsjbj\nj\nk".chars() {
        bench.press(&key.to_string());
        for (width, height) in [(1, 1), (10, 2), (30, 5), (79, 9), (300, 100)] {
            assert_eq!(bench.render(width, height).lines().count(), usize::from(height));
        }
    }
}
