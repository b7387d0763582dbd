//! Made-up state and packets for unit tests and benchmarks.

use std::{net::IpAddr, sync::Arc};

use crate::*;

/// The index of every made-up veth's far end.
pub const PEER_INDEX: u32 = 2;
pub const NODE: NetnsId = NetnsId(100);
pub const POD: NetnsId = NetnsId(101);
pub const UPLINK: u32 = 2;
pub const POD_VETH: u32 = 3;
pub const POD_ADDRESS: &str = "10.0.1.21";

/// A proptest configuration that tries the same cases in every run.
#[macro_export]
macro_rules! seeded {
    () => {
        proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        }
    };
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn veth(index: u32, name: &str, nsid: i32) -> Link {
    let peer = Some(Peer { nsid: Some(nsid), index: IfIndex(PEER_INDEX) });
    Link {
        index: IfIndex(index),
        name: name.to_owned(),
        kind: LinkKind::Veth,
        mac: None,
        up: true,
        mtu: 1500,
        hairpin: false,
        master: None,
        peer,
        has_carrier: true,
        parent: None,
        local: None,
        is_dummy: false,
    }
}

pub fn address(device: u32, address: &str) -> LinkAddress {
    LinkAddress { device: IfIndex(device), address: address.parse().unwrap() }
}

pub fn route(table: u32, dst: &str, device: u32, gateway: Option<&str>) -> Route {
    let next_hops = vec![NextHop { device: IfIndex(device), gateway: gateway.map(ip) }];
    Route {
        table: TableId(table),
        dst: dst.parse().unwrap(),
        metric: 0,
        kind: RouteKind::Unicast,
        next_hops,
        protocol: 0,
        is_onlink: false,
    }
}

pub fn rule(priority: u32, src: &str, table: u32) -> Rule {
    Rule::new(priority, src.parse().unwrap(), RuleAction::Lookup(TableId(table)))
}

/// A node with one uplink and one pod.
pub fn node_records(pod_name: &str) -> Vec<Record> {
    let node = Netns {
        id: NODE,
        links: vec![veth(UPLINK, "eth0", 0), veth(POD_VETH, "eni1", 1)],
        addresses: vec![address(UPLINK, "10.0.1.10/24")],
        rules: vec![rule(32766, "0.0.0.0/0", 254)],
        routes: vec![route(254, "0.0.0.0/0", UPLINK, Some("10.0.1.1")), route(254, "10.0.1.21/32", POD_VETH, None)],
        ..Netns::default()
    };
    let inside = Netns {
        id: POD,
        links: vec![veth(PEER_INDEX, "eth0", 0)],
        addresses: vec![address(PEER_INDEX, "10.0.1.21/32")],
        ..Netns::default()
    };
    let name = Some(ObjectName::new("shop", pod_name));
    let pod = Pod {
        name,
        netns: Some(POD),
        devices: vec![IfIndex(POD_VETH)],
        addresses: vec![ip(POD_ADDRESS)],
        ..Pod::default()
    };
    vec![
        Record::Node { name: "n1".to_owned(), netns: NODE },
        Record::Netns(node.into()),
        Record::Netns(inside.into()),
        Record::Pods([pod].into()),
    ]
}

pub fn tuple(protocol: Protocol, src: &str, dst: &str) -> Tuple {
    let endpoint = |text: &str| text.parse::<std::net::SocketAddr>().unwrap().into();
    Tuple { protocol, src: endpoint(src), dst: endpoint(dst) }
}

pub fn packet(tuple: Tuple, content: Content, payload: u32) -> Packet {
    Packet {
        tuple,
        content,
        ip_id: 0,
        ttl: 64,
        length: payload + 40,
        payload,
        segment_size: 0,
        digest: None,
        tunnel: None,
    }
}

pub fn event(netns: NetnsId, device: u32, point: Point, packet: Packet) -> PacketEvent {
    PacketEvent {
        time: Time::default(),
        buffer: BufferId(0),
        followed: false,
        point,
        netns: Some(netns),
        device: IfIndex::new(device),
        packet,
        conntrack: None,
        connection_state: connection_state::NEW,
        ingress: None,
        routed_to: None,
        mark: 0,
        frame: None,
        counts: None,
        repeat: false,
        while_counting: false,
        sender: None,
        is_podpaths: false,
        dns: None,
    }
}

pub const RECEIVE: Point = Point::Receive(Observer::Tracepoint);
pub const TRANSMIT: Point = Point::Transmit(Observer::Tracepoint);

pub fn dropped(reason: Option<&str>, function: Option<&str>) -> Point {
    Point::Drop(DropSite { reason: reason.map(Arc::from), function: function.map(Arc::from), ..DropSite::default() })
}

pub fn syn(tuple: Tuple) -> Packet {
    packet(tuple, Content::Tcp(Segment { seq: 1000, syn: true, ..Segment::default() }), 0)
}

pub fn syn_ack(request: Tuple) -> Packet {
    packet(request.reversed(), Content::Tcp(Segment { seq: 5000, ack: Some(1001), syn: true, ..Segment::default() }), 0)
}

pub fn segment(tuple: Tuple, seq: u32, ack: u32, payload: u32) -> Packet {
    packet(tuple, Content::Tcp(Segment { seq, ack: Some(ack), ..Segment::default() }), payload)
}
