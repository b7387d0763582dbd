use podpath_model::*;
use proptest::{collection::vec, prelude::*};

use super::*;
use crate::testing::*;

/// The events of each path. A test puts each packet's true identity in its mark, which the tracker never reads.
fn track(events: Vec<PacketEvent>) -> Vec<Path> {
    let (mut tracker, mut state) = (Tracker::default(), NodeState::default());
    node_records("cart").iter().for_each(|record| state.apply(record));
    for (index, event) in events.into_iter().enumerate() {
        tracker.add_event(PacketEvent { time: Time(index as u64 * 1000), ..event }.into());
    }
    state.now = Time::default() + Duration::from_secs(1);
    let paths = tracker.settled(&state);
    state.now = state.now + LINGER_IN_TRANSIT;
    tracker.settled(&state);
    let is_empty = tracker.open.is_empty() && tracker.by_buffer.is_empty() && tracker.alike.is_empty();
    assert!(is_empty, "something is never forgotten");
    paths
}

fn in_buffer(buffer: u64, followed: bool, event: PacketEvent) -> PacketEvent {
    PacketEvent { buffer: BufferId(buffer), followed, ..event }
}

#[derive(Clone, Debug)]
struct Plan {
    is_tcp: bool,
    is_ipv6: bool,
    port: u16,
    translated: bool,
    is_encapsulated: bool,
    /// How many of its events happen before it ends unseen.
    length: usize,
    dropped: bool,
    /// The kernel mistakes it for the packet that had its buffer before.
    mistaken: bool,
}

fn plans() -> impl Strategy<Value = Plan> {
    (any::<[bool; 6]>(), 0..2u16, 1..=4usize).prop_map(
        |([is_tcp, is_ipv6, translated, is_encapsulated, dropped, mistaken], port, length)| Plan {
            is_tcp,
            is_ipv6,
            port,
            translated,
            is_encapsulated,
            length,
            dropped,
            mistaken,
        },
    )
}

/// Over IPv6, packets with one plan are alike in every field.
fn sightings_of(plan: &Plan, number: u32) -> Vec<PacketEvent> {
    let protocol = if plan.is_tcp { Protocol::Tcp } else { Protocol::Udp };
    let [client, service, node, backend] = if plan.is_ipv6 {
        ["[fd00::21]", "[fd00::99]", "[fd00::10]", "[fd00::7]"]
    } else {
        ["10.0.1.21", "172.20.0.1", "10.0.1.10", "10.0.2.7"]
    };
    let before = tuple(protocol, &format!("{client}:{}", 4000 + plan.port), &format!("{service}:80"));
    let after = if plan.translated {
        tuple(protocol, &format!("{node}:{}", 9000 + plan.port), &format!("{backend}:8080"))
    } else {
        before
    };
    let sent = if plan.is_tcp { syn(before) } else { Packet { digest: Some(1), ..packet(before, Content::Udp, 8) } };
    let sent = Packet { ip_id: if plan.is_ipv6 { 0 } else { number + 1 }, ..sent };
    let forwarded = Packet { tuple: after, ttl: 63, ..sent };
    let tunnel = plan.is_encapsulated.then_some(Tunnel::new(Encapsulation::Vxlan, before.src, after.dst));
    let conntrack = Some(Conntrack { original: before, reply: after.reversed(), is_reply: false });
    let onward = |device, packet| PacketEvent {
        ingress: IfIndex::new(POD_VETH),
        conntrack,
        ..event(NODE, device, TRANSMIT, packet)
    };

    let mut events = vec![
        event(NODE, POD_VETH, RECEIVE, sent),
        onward(9, forwarded),
        onward(UPLINK, Packet { tunnel, ..forwarded }),
    ];
    events.truncate(plan.length);
    let last = events[events.len() - 1].clone();
    events.extend(plan.dropped.then(|| PacketEvent { point: dropped(Some("TC_EGRESS"), None), ..last }));
    events
        .into_iter()
        .enumerate()
        .map(|(index, event)| PacketEvent { mark: number, followed: index > 0 || plan.mistaken, ..event })
        .collect()
}

proptest! {
    #![proptest_config(podpath_model::seeded!())]

    /// Three buffers each carry one packet after another, and their events interleave as three CPUs' would.
    #[test]
    fn a_reused_buffer_never_joins_two_packets(plans in vec(plans(), 1..30), schedule in vec(0..3usize, 200)) {
        let mut queues: [VecDeque<PacketEvent>; 3] = Default::default();
        let mut expected = Vec::new();
        for (number, plan) in plans.iter().enumerate() {
            let events = sightings_of(plan, number as u32);
            expected.push(vec![number as u32; events.len()]);
            queues[number % 3].extend(events.into_iter().map(|event| PacketEvent { buffer: BufferId(number as u64 % 3), ..event }));
        }
        let mut stream: Vec<_> = schedule.into_iter().filter_map(|buffer| queues[buffer].pop_front()).collect();
        stream.extend(queues.into_iter().flatten());

        let mut found: Vec<Vec<_>> = track(stream).iter().map(|path| path.events().map(|event| event.mark).collect()).collect();
        found.sort();
        prop_assert_eq!(found, expected);
    }

    /// Whichever segment is lost, the path leads from the whole packet to that drop.
    #[test]
    fn a_segment_keeps_its_packets_past(seq: u32, segments in 2..20u32, lost in 0..20u32) {
        let flow = tuple(Protocol::Tcp, "10.0.1.21:4000", "10.0.2.7:80");
        let whole = Packet { ip_id: 50, ..segment(flow, seq, 1, segments * 1000) };
        let mut stream = vec![in_buffer(0, false, event(NODE, POD_VETH, RECEIVE, whole)), in_buffer(0, true, event(NODE, 9, TRANSMIT, whole))];
        for index in 0..segments {
            let part = Packet { ip_id: 50 + index, ..segment(flow, seq.wrapping_add(index * 1000), 1, 1000) };
            stream.push(in_buffer(u64::from(index) + 1, false, event(NODE, UPLINK, TRANSMIT, part)));
            if index == lost {
                stream.push(in_buffer(u64::from(index) + 1, true, event(NODE, UPLINK, dropped(Some("QDISC_DROP"), None), part)));
            }
        }
        let [path] = &track(stream)[..] else { panic!("not one packet") };
        prop_assert_eq!(path.first().packet, whole);
        prop_assert_eq!((path.end, path.steps.len()), if lost < segments { (End::Dropped, 4) } else { (End::Left, 3) });
    }
}

#[test]
fn packets_that_gro_merges_all_arrive() {
    let flow = tuple(Protocol::Tcp, "10.0.2.7:80", "10.0.1.21:4000");
    let part = |index: u32| Packet { ip_id: 50 + index, ..segment(flow, index * 1000, 1, 1000) };
    let whole = Packet { payload: 3000, ..part(0) };
    let mut stream: Vec<_> =
        (0..3).map(|index| in_buffer(index.into(), false, event(NODE, UPLINK, RECEIVE, part(index)))).collect();
    stream.push(in_buffer(0, true, event(NODE, 9, RECEIVE, whole)));
    stream.push(in_buffer(0, true, event(NODE, POD_VETH, TRANSMIT, whole)));
    stream.push(in_buffer(0, true, event(POD, PEER_INDEX, RECEIVE, whole)));
    stream.push(in_buffer(2, true, event(NODE, UPLINK, dropped(None, Some("skb_release_data")), part(2))));
    let ends: Vec<_> = track(stream).iter().map(|path| (path.steps.len(), path.end)).collect();
    assert_eq!(ends, [(4, End::Arrived); 3]);
}

#[test]
fn a_flooded_packet_is_lost_only_if_every_copy_is() {
    let sent = syn(tuple(Protocol::Tcp, "10.0.1.22:4000", "10.0.1.21:80"));
    let flood = |last: Point| {
        let mut stream = vec![in_buffer(0, false, event(NODE, 8, RECEIVE, sent))];
        stream.push(in_buffer(1, false, event(NODE, 7, TRANSMIT, sent)));
        stream.push(in_buffer(0, true, event(NODE, POD_VETH, TRANSMIT, sent)));
        stream.push(in_buffer(1, true, event(NetnsId(7), 2, dropped(Some("OTHERHOST"), None), sent)));
        stream.push(in_buffer(0, true, event(POD, PEER_INDEX, last, sent)));
        track(stream).iter().map(|path| path.end).collect::<Vec<_>>()
    };
    assert_eq!(flood(RECEIVE), [End::Arrived]);
    assert_eq!(flood(dropped(Some("OTHERHOST"), None)), [End::Dropped]);
}

#[test]
fn a_drop_beyond_the_uplink_is_not_seen() {
    let sent = syn(tuple(Protocol::Tcp, "10.0.1.21:4000", "10.0.2.7:80"));
    let beyond = PacketEvent { netns: None, ..event(NODE, 0, dropped(Some("NO_SOCKET"), None), sent) };
    let paths = track(vec![in_buffer(0, false, event(NODE, UPLINK, TRANSMIT, sent)), in_buffer(0, true, beyond)]);
    assert_eq!(paths.iter().map(|path| path.end).collect::<Vec<_>>(), [End::Left]);
}
