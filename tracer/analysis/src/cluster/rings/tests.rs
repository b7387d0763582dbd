//! A ring that traffic has filled still gives the findings that were made live.

use std::{sync::Arc, time::Duration};

use podpath_model::*;
use podpath_recording::{Budget, Limits, Output, ReadError, Recorder, Recording, StopReason};

use crate::{
    Finding,
    playback::{Report, Timeline},
    testing::*,
};

const RING: Limits = Limits { window: Some(Duration::from_secs(60)), ..Limits::of(30_000) };

/// A node that is traced with a ring, as in the TUI.
struct Traced {
    stage: Stage,
    recorder: Recorder,
    random: u32,
}

impl Traced {
    fn new() -> Self {
        let recorder = Recorder::new(&[Header::default()], None, RING).unwrap();
        Self { stage: Stage::new("cart"), recorder, random: 1 }
    }

    fn wait(&mut self, milliseconds: u64) {
        self.stage.wait(milliseconds);
        for record in self.stage.tape.replace(Vec::new()).unwrap() {
            self.recorder.push(0, &record);
        }
        self.stage.cluster.trim_rings(&mut self.recorder);
        self.recorder.write().unwrap();
    }

    /// A thousand connections a second, which fill the ring in under two. They use the same ports again and again.
    fn flood(&mut self, seconds: u16) {
        for _ in 0..seconds * 10 {
            for port in 0..100 {
                let flow = to_orders(40_000 + port);
                self.random = self.random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                let opening = Segment { seq: self.random, syn: true, ..Segment::default() };
                let answer = Segment { seq: !self.random, ack: Some(self.random.wrapping_add(1)), ..opening };
                self.stage.send(packet(flow, Content::Tcp(opening), 0), false, None);
                self.stage.send(packet(flow.reversed(), Content::Tcp(answer), 0), false, None);
            }
            self.wait(100);
        }
    }

    fn save(&mut self) -> Report {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("saved");
        self.recorder.save(&mut Output::new(&path, false).unwrap()).unwrap();
        assert!(path.metadata().unwrap().len() < 2 * RING.bytes);
        Report::read(&Timeline::new(Recording::open(&path).unwrap()).unwrap(), None).unwrap()
    }
}

fn to_orders(port: u16) -> Tuple {
    tuple(Protocol::Tcp, &format!("{POD_ADDRESS}:{port}"), "10.0.2.7:80")
}

fn texts<'a>(findings: impl IntoIterator<Item = &'a Arc<Finding>>) -> Vec<String> {
    let mut texts: Vec<_> = findings.into_iter().map(|finding| format!("{finding:#?}")).collect();
    texts.sort();
    texts
}

fn reported(report: &Report) -> Vec<String> {
    texts(report.findings.iter().map(|reported| &reported.finding))
}

#[test]
fn healthy_traffic_does_not_push_failures_out() {
    let mut node = Traced::new();
    node.flood(1);
    // The flood goes on to use this one's ports again.
    node.stage.send(syn(to_orders(40_005)), false, Some(dropped(Some("NETFILTER_DROP"), None)));
    node.wait(200);
    // This one leaves the ring before its silence has become a failure.
    node.stage.send(syn(tuple(Protocol::Tcp, "10.0.1.21:5000", "10.0.3.9:443")), false, None);
    node.flood(12);
    let live = node.stage.cluster.take_news();
    let report = node.save();
    assert_eq!(live.len(), 2);
    assert_eq!(reported(&report), texts(&live));
    assert!(report.recordings[0].thinned_seconds > 3.0);
    assert_eq!(report.recordings[0].stop_reason, Some(StopReason::Saved));
}

#[test]
fn a_kept_failure_has_its_verdict_its_route_and_the_state_of_its_time() {
    let mut node = Traced::new();
    let packet = Packet { ip_id: 7, ..syn(tuple(Protocol::Tcp, "10.0.1.21:5000", "10.0.3.9:443")) };
    let at = |point, followed| {
        let event = PacketEvent { buffer: BufferId(9), followed, ..event(NODE, POD_VETH, point, packet) };
        Record::Packet(PacketEvent { ingress: IfIndex::new(POD_VETH), time: Time(2), ..event }.into())
    };
    let key = RouteKey { src: ip(POD_ADDRESS), dst: ip("10.0.3.9"), mark: 0, ingress: IfIndex(POD_VETH) };
    let result = LookupResult::Found(NextHop { device: IfIndex(UPLINK), gateway: Some(ip("10.0.1.1")) });
    let action = RouteAction::Lookup { table: TableId::MAIN, result };
    let records = [
        at(RECEIVE, false),
        Record::Route(RouteStep { buffer: Some(BufferId(9)), netns: Some(NODE), key, action }),
        at(Point::Netfilter { hook: NetfilterHook::ip(NetfilterHook::FORWARD), call: HookCall(3) }, true),
        Record::RuleActed { buffer: BufferId(9), handle: 12 },
        Record::HookVerdict(HookVerdict { call: HookCall(3), result: HookResult::Drop }),
        at(dropped(Some("NETFILTER_DROP"), None), true),
    ];
    records.into_iter().for_each(|record| node.stage.apply(record));
    node.wait(400);
    // The pod has another name by the time that the file is saved.
    node.stage.apply(node_records("successor").pop().unwrap());
    node.flood(3);
    let live = node.stage.cluster.take_news();
    assert_eq!(live.len(), 1);
    assert_eq!(reported(&node.save()), texts(&live));
}

#[test]
fn a_port_scan_does_not_push_out_an_earlier_failure() {
    let mut node = Traced::new();
    let drop = || Some(dropped(Some("NETFILTER_DROP"), None));
    node.stage.send(syn(to_orders(5000)), false, drop());
    node.wait(200);
    let live = node.stage.cluster.take_news();
    for port in 1..=1000 {
        node.stage.send(syn(tuple(Protocol::Tcp, "10.0.1.21:6000", &format!("10.0.3.9:{port}"))), false, drop());
    }
    node.flood(3);
    let report = node.save();
    assert!(reported(&report).contains(&texts(&live)[0]));
    assert!(report.flows[&crate::flow::Health::Failing] < 200);
}

#[test]
fn a_failure_leaves_with_the_window() {
    let mut node = Traced::new();
    node.stage.send(syn(to_orders(5000)), false, Some(dropped(Some("NETFILTER_DROP"), None)));
    node.flood(3);
    assert_eq!(node.save().findings.len(), 1);
    node.wait(62_000);
    node.wait(1000);
    assert_eq!(node.save().findings.len(), 0);
}

#[test]
fn a_report_fails_if_a_recording_passes_the_memory_limit_after_its_start() {
    let mut node = Traced::new();
    node.wait(100);
    node.stage.apply(Record::Pods(vec![Pod::default(); 50_000].into()));
    node.wait(100);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    node.recorder.save(&mut Output::new(&path, false).unwrap()).unwrap();
    let recordings = Recording::open_within(&path, &Budget::new(1 << 20).into()).unwrap();
    assert!(matches!(Report::read(&Timeline::new(recordings).unwrap(), None), Err(ReadError::Refused(_))));
}
