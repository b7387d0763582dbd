mod replay;

use insta::assert_snapshot;
use podpath_analysis::{Analysis, Command, Confidence, Edit, FailedRead, Site, testing::*};
use podpath_model::*;
use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode, style::Color};

use super::*;

const FULL: Theme = Theme { has_colour: true, has_unicode: true };
const PLAIN: Theme = Theme { has_colour: false, has_unicode: false };

fn draw(screen: &mut Screen, width: u16, height: u16) -> TestBackend {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    terminal.backend().clone()
}

fn key_code(key: char) -> KeyCode {
    match key {
        '\n' => KeyCode::Enter,
        '\t' => KeyCode::Tab,
        '\x1b' => KeyCode::Esc,
        _ => KeyCode::Char(key),
    }
}

/// The screen with live flows, which a test makes up.
struct Session {
    stage: Stage,
    screen: Screen,
    requests: Vec<Request>,
    replies: Vec<Reply>,
    client_port: u16,
}

impl Session {
    fn new(pod: &str, theme: Theme) -> Self {
        Self {
            stage: Stage::new(pod),
            screen: Screen::new(theme),
            requests: Vec::new(),
            replies: Vec::new(),
            client_port: 40_000,
        }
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
        let mut shared = SharedState::new(std::mem::replace(&mut self.stage.cluster, Analysis::default().into()), None);
        shared.replies.append(&mut self.replies);
        self.screen.refresh(&mut shared);
        self.stage.cluster = shared.cluster;
        self.requests.extend(shared.requests);
        draw(&mut self.screen, width, height).to_string()
    }

    fn press(&mut self, keys: &str) -> String {
        for key in keys.chars() {
            self.render(80, 24);
            assert_ne!(self.screen.press(key_code(key).into()), Next::Quit);
        }
        self.render(80, 24)
    }

    /// Shows the selected flow's finding as an answer of `why`, after a change to it.
    fn answer(&mut self, change: impl FnOnce(&mut Finding)) -> String {
        self.press("");
        let mut finding = Finding::clone(&self.screen.finding().unwrap());
        change(&mut finding);
        self.replies.push(Reply::Answer(finding.into()));
        self.press("")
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

fn outage(pod: &str, theme: Theme) -> Session {
    let mut session = Session::new(pod, theme);
    session.connect(80);
    session.fail(80, "NETFILTER_DROP", 1000);
    let mut node = Netns::clone(&session.stage.analysis().state.node);
    node.links[0].mtu = 1400;
    session.stage.apply(Record::Netns(node.into()));
    (0..3).for_each(|_| session.connect(443));
    session
}

#[test]
fn every_tab_at_80_by_24() {
    let mut session = outage("cart", FULL);
    for (name, keys) in [
        ("flows", ""),
        ("open_group", "\n"),
        ("path", "j\n"),
        ("finding", "\t"),
        ("compare", "\t"),
        ("node", "\t"),
        ("time", "\t"),
        ("dns", "\t"),
        ("help", "?"),
    ] {
        assert_snapshot!(name, session.press(keys));
    }
}

#[test]
fn a_wide_screen_has_every_column() {
    assert_snapshot!(outage("cart", FULL).render(150, 28));
}

#[test]
fn a_plain_terminal_gets_ascii_and_names_stay_text() {
    let mut session = outage("é\x1b[2J", PLAIN);
    session.stage.lose_events();
    assert_snapshot!(session.press(""));
    for key in ["2", "3", "4", "5", "?"] {
        assert!(session.press(key).chars().all(|character| character == '\n' || (' '..='~').contains(&character)));
    }
}

#[test]
fn an_empty_screen_says_why() {
    assert_snapshot!(Session::new("cart", FULL).render(80, 12));
    assert!(outage("cart", FULL).press("/zebra").contains("None of the 1004 flows matches /zebra."));
}

#[test]
fn the_top_row_is_selected_until_the_user_chooses_and_then_the_choice_stays() {
    let mut session = Session::new("cart", FULL);
    [80, 443].into_iter().for_each(|port| session.connect(port));
    session.fail(81, "NETFILTER_DROP", 1);
    assert!(session.selected().1.contains(":81 "));
    session.press("jj");
    session.fail(82, "NO_SOCKET", 1);
    session.connect(22);
    assert!(matches!(session.selected(), (6, line) if line.contains(":80 ")));
    for keys in ["s", "ss", "bbb"] {
        session.press(keys);
        assert!(session.selected().1.contains(":80 "), "{keys}");
    }
}

#[test]
fn rows_are_searched_grouped_and_sorted() {
    let mut session = outage("cart", FULL);
    assert!(session.press("/!FAILING :443\n").contains("0 failing of 3"));
    assert!(session.press("\x1bb").contains("1000 of 1001: kernel drop"));
    assert!(session.press("b").contains("2 destinations"));
    session.connect(22);
    let place = |screen: String, port| screen.find(port).unwrap();
    assert!(place(session.press("bb"), ":22 ") < place(session.press(""), ":443 "));
    assert!(place(session.press("sss"), ":22 ") > place(session.press(""), ":443 "));
}

#[test]
fn a_pause_holds_the_rows_even_once_their_flows_expire() {
    let mut session = outage("cart", FULL);
    let paused = session.press("p");
    session.stage.wait(7 * 60_000);
    assert_eq!(session.press(""), paused);
    assert!(session.press("j2").contains("expired during the pause"));
    assert!(session.press("p").contains("No packet"));
}

#[test]
fn why_is_asked_once_about_the_selected_flow() {
    let mut session = outage("cart", FULL);
    session.press("jww");
    assert!(matches!(session.requests[..], [Request::Why(tuple)] if tuple.dst.port == 443));
}

#[test]
fn any_keys_fill_any_screen() {
    let mut session = outage("漢字", FULL);
    for key in "G\nGg\x1b2a\nG3G4G5G?G1/x\x1bbsjbj\nj\nk".chars() {
        session.press(&key.to_string());
        for (width, height) in [(1, 1), (10, 2), (30, 5), (79, 9), (300, 100)] {
            assert_eq!(session.render(width, height).lines().count(), usize::from(height));
        }
    }
}

#[test]
fn colour_is_used_unless_it_is_turned_off() {
    for theme in [FULL, PLAIN] {
        let mut session = outage("cart", theme);
        for tab in ["1", "2", "3", "4", "5", "6"] {
            session.press(tab);
            let backend = draw(&mut session.screen, 80, 24);
            assert_eq!(backend.buffer().content.iter().any(|cell| cell.fg != Color::Reset), theme.has_colour);
        }
    }
}

#[test]
fn one_cause_with_two_culprits_has_two_rows_only_when_grouped_by_culprit() {
    let mut session = Session::new("cart", FULL);
    session.fail(80, "NETFILTER_DROP", 2);
    session.fail(81, "NETFILTER_DROP", 1);
    session.fail(80, "TCP_MD5FAILURE", 4);
    // Each finding waits for a snapshot of the node, and snapshots are spaced out.
    session.stage.wait(3000);
    assert_eq!(session.press("").matches("kernel drop").count(), 1);
    let screen = session.press("bbbb");
    let rows: Vec<_> = screen.lines().filter(|line| line.contains("kernel drop")).collect();
    assert!(matches!(rows[..], [newer, older] if newer.contains(" 4 ▸") && older.contains(" 3 ▸")), "{screen}");
}

#[test]
fn a_failure_fades_and_can_be_dismissed() {
    let mut session = Session::new("cart", FULL);
    session.fail(80, "NETFILTER_DROP", 1);
    session.connect(443);
    assert!(session.selected().1.contains("DROPPED"));
    session.stage.wait(20_000);
    let faded = session.selected().1;
    assert!(faded.contains("failed") && faded.contains("kernel drop"), "{faded}");

    let dismissed = session.press("d");
    assert!(dismissed.contains("dismissed") && dismissed.contains("0 failing"), "{dismissed}");
    session.fail(80, "NETFILTER_DROP", 1);
    session.stage.wait(3000);
    assert!(!session.press("").contains("> DROPPED"));
}

#[test]
fn the_end_of_a_long_table_and_of_a_long_page_can_be_reached() {
    let mut session = outage("cart", FULL);
    assert_snapshot!("table_end", session.press("\nG"));
    assert_snapshot!("help_end", session.press("?G"));
    assert!(session.press("g").contains("── Keys"));
}

#[test]
fn compare_notices_a_working_flow_that_comes_later() {
    let mut session = Session::new("cart", FULL);
    session.fail(80, "NETFILTER_DROP", 1);
    session.connect(443);
    assert!(session.press("4").contains("There is no working flow to 10.0.2.7:80"));
    session.connect(80);
    assert!(session.press("").contains("≠ dropped"));
}

#[test]
fn a_why_that_works_is_compared_with_the_flow_that_failed() {
    let mut session = outage("cart", FULL);
    session.press("G");
    let working = session.screen.finding().unwrap();
    session.press("g");
    session.replies.push(Reply::Answer(working));
    let screen = session.press("4");
    assert!(screen.lines().any(|line| line.starts_with("\"  DROPPED") && line.contains("DELIVERED")), "{screen}");
}

#[test]
fn a_finding_shows_its_confidence_and_what_could_not_be_read() {
    let screen = outage("cart", FULL).answer(|finding| {
        finding.confidence = Confidence::Suspected;
        let error = "Permission denied".to_owned();
        finding.failed_reads.push(FailedRead { place: "n1".to_owned(), part: StatePart::FirewallRules, error });
    });
    assert!(screen.contains("kernel-drop, suspected"), "{screen}");
    assert!(screen.contains("could not read the firewall rules of n1 (Permission denied)"), "{screen}");
}

#[test]
fn a_long_command_is_never_cut_off() {
    let name = format!("net.ipv4.conf.{}.rp_filter", "x".repeat(70));
    let screen = outage("cart", FULL).answer(|finding| {
        let edit = Edit::SetSysctl { name: name.clone(), value: 2 };
        finding.advice.quick = vec![Command { site: Site::Node("n1".to_owned()), edit }.into()];
    });
    assert!(screen.replace(['"', ' ', '\n'], "").contains(&format!("{name}=2")), "{screen}");
}

#[test]
fn a_long_notice_is_shown_whole_and_stays_text() {
    let mut session = outage("cart", FULL);
    session.replies.push(Reply::Failed(format!("cannot write /{}: \x1b[2JNo space left", "folder/".repeat(12))));
    assert!(session.press("").contains(r"\u{1b}[2JNo space left"));
    assert!(session.press("j").contains("q quit"));
}
