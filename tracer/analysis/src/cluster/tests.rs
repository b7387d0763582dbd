//! When a recording proves that a packet never arrived.

use std::time::Duration;

use podpath_model::*;

use super::*;
use crate::{playback::Timeline, testing::*};

/// n1's pod sends a SYN to n2's after one second. `far` gives what n2 records at each tick.
fn cause(
    tie: Option<ClockSync>,
    far_span: std::ops::Range<u64>,
    far: impl Fn(u64) -> Option<Record>,
) -> Vec<&'static str> {
    const SKEW: Duration = Duration::from_secs(300);
    let mut near = Stage::new("cart");
    near.wait(1000);
    near.send(syn(tuple(Protocol::Tcp, "10.0.1.21:4000", "10.0.2.7:80")), false, None);
    near.wait(7000);
    let far_time = |milliseconds| Time::default() + SKEW + Duration::from_millis(milliseconds);
    let offsets = [
        ClockOffset { shift: SKEW.as_nanos() as i64, ties: vec![None, tie], ..ClockOffset::default() },
        ClockOffset { shift: 0, span: far_time(far_span.start)..far_time(far_span.end), ties: vec![tie, None] },
    ];
    let mut cluster = Cluster::new(offsets.map(|offset| (Analysis::default(), offset)));
    let pod = Pod { addresses: vec![ip("10.0.2.7")], ..Pod::default() };
    let state = [
        Record::Node { name: "n2".to_owned(), netns: NODE },
        Record::Pods([pod].into()),
        Record::Selection(Selection::default()),
    ];
    state.into_iter().for_each(|record| cluster.apply(1, &record));
    for record in near.tape.unwrap() {
        if let Record::Tick(time) = record
            && let milliseconds = time.0 / 1_000_000
            && far_span.contains(&milliseconds)
        {
            far(milliseconds)
                .into_iter()
                .chain([Record::Tick(far_time(milliseconds))])
                .for_each(|record| cluster.apply(1, &record));
        }
        cluster.apply(0, &record);
    }
    cluster.finish();
    cluster.take_news().iter().map(|finding| finding.cause.id).collect()
}

#[test]
fn a_packet_never_arrived_only_if_the_far_node_would_have_seen_it() {
    let (packets, nothing) = (Some(ClockSync::Packets), |_| None);
    let lost_at = |when| {
        move |now| {
            (now == when).then(|| {
                Record::Lost(LostEvents {
                    time: Time::default() + Duration::from_millis(300_000 + now),
                    count: 1,
                    between: None,
                })
            })
        }
    };
    let filtered = |now| (now == 20).then(|| Record::Selection(Selection { ports: vec![53], ..Selection::default() }));
    let loosely = Some(ClockSync::Synchronised(Duration::from_millis(600)));
    for proof in
        [cause(packets, 0..2000, nothing), cause(packets, 0..8000, lost_at(500)), cause(loosely, 0..2000, nothing)]
    {
        assert_eq!(proof, ["lost-between-nodes"]);
    }
    let doubts = [
        cause(None, 0..8000, nothing),
        cause(packets, 1500..8000, nothing),
        cause(packets, 0..1040, nothing),
        cause(loosely, 500..8000, nothing),
        cause(packets, 0..8000, lost_at(1020)),
        cause(packets, 0..8000, filtered),
    ];
    assert_eq!(doubts, [["no-reply"]; 6]);
}

#[test]
fn a_counter_that_rose_does_not_outweigh_a_blocked_tunnel_that_two_nodes_prove() {
    let is_blocked = |folder: &std::path::PathBuf| {
        let is_joined = fixture_recordings(folder).len() == 2;
        is_joined
            && fixture_report(folder).findings.iter().any(|reported| reported.finding.cause.id == "tunnel-blocked")
    };
    let folder = fixtures().into_iter().find(is_blocked).unwrap();
    let causes = |nodes: usize| {
        let timeline = Timeline::new(fixture_recordings(&folder).into_iter().take(nodes).collect()).unwrap();
        let (mut playback, mut cluster) = timeline.play().unwrap();
        while playback.step(&mut cluster, Time(u64::MAX), |_, _, _| {}) {
            let state = &mut cluster.members[0].analysis.state;
            let rise = |link: &Link| EnaAllowanceRise {
                time: state.now,
                device: link.index,
                counter: "bw_out_allowance_exceeded".into(),
                packets: 1,
            };
            state.allowance_rises = state.node.links.iter().map(rise).collect();
        }
        cluster.take_news().iter().map(|finding| finding.cause.id).collect::<Vec<_>>()
    };
    assert_eq!((causes(1), causes(2)), (vec!["tunnel-no-reply"], vec!["tunnel-blocked"]));
}

#[test]
fn pairs_count_every_connection_however_many_clients_a_workload_has() {
    const CONNECTIONS: u32 = 25_000;
    let address = |number: u32| std::net::Ipv4Addr::from_bits(0x0a40_0000 + number).into();
    let pod = |number| Pod {
        name: Some(ObjectName::new("shop", format!("client-{number}"))),
        addresses: vec![address(number)],
        ..Pod::default()
    };
    let mut cluster = Cluster::from(Analysis::default());
    cluster.apply(0, &Record::Pods((0..CONNECTIONS).map(pod).collect()));
    for number in 0..CONNECTIONS {
        let src = Endpoint { address: address(number), port: 0 };
        let tuple = Tuple { src, ..tuple(Protocol::Tcp, "10.0.0.1:0", "10.96.0.1:80") };
        let (request, reply) = Default::default();
        let sum = ConnectionSum { time: Time(1), tuple, backend: None, connections: 1, request, reply };
        cluster.apply(0, &Record::Summed(sum.into()));
    }
    let pairs: Vec<_> = cluster.take_pairs().into_iter().map(|pair| (pair.source, pair.connections)).collect();
    assert_eq!(pairs, [("shop/client".to_owned(), CONNECTIONS.into())]);
}
