use podpath_analysis::check::{Check, Presence, simulation::Simulation};
use podpath_model::connectivity::Outcome;
use quick_xml::{Reader, events::Event};

use super::*;

/// The second ENI of every third node is cut off, and no example could be traced.
fn broken(nodes: u16) -> Check {
    let simulation = Simulation::new(nodes, 2, false);
    let mut check = simulation.run(|check, test| {
        let [from, to] = [test.from, test.to].map(|host| &check.hosts[host]);
        let is_cut_off =
            [from, to].iter().any(|host| host.eni == Some(1) && host.node.is_some_and(|node| node % 3 == 2));
        (from.node != to.node && is_cut_off).then_some(Outcome::Silent)
    });
    let examples = check.examples(&simulation.api).into_iter();
    check.conclude(
        examples.map(|example| (example, Err("No trace.".to_owned()))).collect(),
        Vec::new(),
        &simulation.api,
    );
    check
}

fn plain(check: &Check) -> String {
    anstream::adapter::strip_str(&text(check, 80, false)).to_string()
}

#[test]
fn a_small_cluster_has_a_column_for_each_node() {
    insta::assert_snapshot!(plain(&broken(3)));
}

#[test]
fn a_large_cluster_fits_a_screen_or_two() {
    let page = plain(&broken(300));
    assert!(page.lines().count() < 50 && page.lines().all(|line| line.len() <= 90), "{page}");
    assert!(page.contains("on a sample of the pairs"), "{page}");
    assert!(plain(&Simulation::new(300, 2, false).run(|_, _| None)).lines().count() < 6);
}

#[test]
fn names_stay_text_in_every_format() {
    let mut check = broken(3);
    let hostile = "<b>|\"&\u{1b}[2J\u{ffff}";
    check.nodes[2].name = hostile.to_owned();
    check.nodes[1].presence = Presence::Failed(hostile.to_owned());
    for page in [plain(&check), markdown(&check), json(&check), junit(&check)] {
        assert!(!page.contains('\u{1b}'), "{page}");
    }
    assert!(!markdown(&check).contains("<b>"));

    let (xml, mut elements) = (junit(&check), Vec::new());
    let mut reader = Reader::from_str(&xml);
    loop {
        match reader.read_event().unwrap() {
            Event::Start(element) | Event::Empty(element) => elements.push(element.name().as_ref().to_vec()),
            Event::Eof => break,
            _ => {}
        }
    }
    let count = |name: &str| elements.iter().filter(|found| *found == name.as_bytes()).count();
    let counts = format!("tests=\"{}\" failures=\"{}\" errors=\"2\"", count("testcase"), count("failure"));
    assert!(count("b") == 0 && count("failure") > 0 && xml.contains(&counts) && !xml.contains('\u{ffff}'), "{xml}");
}
