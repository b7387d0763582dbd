//! A recording that sums has the totals and the findings of one that does not.

use std::collections::BTreeMap;

use podpath_model::*;
use podpath_recording::{Limits, Output, Recorder, Recording, StopReason};
use proptest::prelude::*;

use crate::{
    FlowSummary,
    flow::Health,
    playback::{Report, Timeline},
    testing::*,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Course {
    Clean,
    Dropped,
    Unanswered,
    Retransmitted,
    StaysOpen,
}

fn connect(stage: &mut Stage, number: u32, port: u16, course: Course) {
    let flow = tuple(Protocol::Tcp, &format!("{POD_ADDRESS}:{port}"), &format!("10.0.2.{}:80", 7 + number % 3));
    let opening = Segment { seq: number * 1000, syn: true, ..Segment::default() };
    let drop = (course == Course::Dropped).then(|| dropped(Some("NETFILTER_DROP"), None));
    stage.send(packet(flow, Content::Tcp(opening), 0), false, drop);
    if matches!(course, Course::Dropped | Course::Unanswered) {
        return;
    }
    let answer = Segment { seq: 5, ack: Some(opening.seq + 1), ..opening };
    stage.send(packet(flow.reversed(), Content::Tcp(answer), 0), false, None);
    let counts = Counts {
        packets: (3 + number % 5).into(),
        bytes: (200 + number).into(),
        retransmissions: (course == Course::Retransmitted).into(),
        ack: Some(6),
        closed: course != Course::StaysOpen,
        data: TcpData::default(),
        ..Counts::default()
    };
    stage.count(flow, counts);
    stage.count(flow.reversed(), Counts { ack: answer.ack, ..counts });
}

/// Fifty connections start at each tick. The clean ones take turns with a few ports.
fn record(courses: &[Course], sums_connections: bool) -> (Report, Vec<FlowSummary>) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("recording");
    let limits = Limits { sums_connections, ..Limits::of(u64::MAX) };
    let mut recorder = Recorder::new(&[Header::default()], Some(Output::new(&path, false).unwrap()), limits).unwrap();
    let mut stage = Stage::new("cart");
    let mut tick = |stage: &mut Stage, is_last| {
        stage.wait(40);
        stage.tape.replace(Vec::new()).unwrap().iter().for_each(|record| recorder.push(0, record));
        stage.cluster.sum_connections(&mut recorder, is_last);
    };
    for (number, &course) in (0..).zip(courses) {
        let port = if course == Course::Clean { 40_000 + number % 150 } else { 50_000 + number };
        connect(&mut stage, number, port as u16, course);
        if number % 50 == 49 {
            tick(&mut stage, false);
        }
    }
    (0..=100).for_each(|turn| tick(&mut stage, turn == 100));
    recorder.finish(StopReason::TimeUp).unwrap();
    let mut flows = Vec::new();
    let timeline = Timeline::new(Recording::open(&path).unwrap()).unwrap();
    (Report::read(&timeline, Some(&mut |batch| flows.extend(batch))).unwrap(), flows)
}

/// The connections, packets and bytes to each server.
fn totals(flows: &[FlowSummary]) -> BTreeMap<Endpoint, [u64; 3]> {
    let mut totals = BTreeMap::<_, [u64; 3]>::new();
    for flow in flows {
        let total = totals.entry(flow.dst).or_default();
        *total = [total[0] + flow.connections, total[1] + flow.packets, total[2] + flow.bytes];
    }
    totals
}

fn troubled(flows: &[FlowSummary]) -> Vec<String> {
    let is_troubled = |flow: &&FlowSummary| flow.state != Health::Closed || flow.retransmissions > 0;
    flows.iter().filter(is_troubled).map(|flow| format!("{flow:?}")).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, ..podpath_model::seeded!() })]

    #[test]
    fn only_clean_connections_are_summed_and_the_totals_are_exact(
        courses in prop::collection::vec(prop_oneof![
            60 => Just(Course::Clean),
            1 => Just(Course::Dropped),
            1 => Just(Course::Unanswered),
            1 => Just(Course::Retransmitted),
            1 => Just(Course::StaysOpen),
        ], 1000..2000),
    ) {
        let [(summed, sums), (whole, flows)] = [true, false].map(|sums| record(&courses, sums));
        prop_assert_eq!(flows.len(), courses.len());
        prop_assert!(sums.len() < flows.len() / 3, "{} of {} are left", sums.len(), flows.len());
        prop_assert_eq!(totals(&sums), totals(&flows));
        prop_assert_eq!(&summed.flows, &whole.flows);
        prop_assert_eq!(troubled(&sums), troubled(&flows));
        let causes = |report: &Report| Vec::from_iter(report.findings.iter().map(|found| (found.finding.cause.id, found.connections)));
        prop_assert_eq!(causes(&summed), causes(&whole));
    }
}

#[test]
fn a_burst_of_a_hundred_connections_is_kept_whole() {
    let (_, flows) = record(&[Course::Clean; 100], true);
    assert_eq!(flows.len(), 100);
}
