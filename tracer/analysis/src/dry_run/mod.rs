//! Takes a connection through the recorded rules and routes of a node and its pods, without sending anything.
//!
//! The outcome has the form of traced packets, so the same causes explain it. `doctor` finds faults this way, and
//! firewall commands are tried this way before they are advised.

mod transit;

use std::net::IpAddr;

use podpath_model::{
    BufferId, Content, IfIndex, NetfilterHook, NetnsId, NodeState, Observer, Packet, PacketEvent, Point, Protocol,
    Ruleset, Segment, Time, Tuple, connection_state,
};

use self::transit::Transit;
use crate::{
    firewall::PacketFields,
    flow::{Direction, End, Path},
};

const FIRST_TTL: u8 = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Connection {
    /// As the client sends it.
    pub tuple: Tuple,
    /// The one to pick, where a Service has several.
    pub backend: Option<IpAddr>,
}

/// What would become of one packet.
pub struct Trip {
    pub direction: Direction,
    pub path: Path,
    pub firewall_drop: Option<FirewallDrop>,
}

pub struct FirewallDrop {
    pub netns: NetnsId,
    pub hook: NetfilterHook,
    pub fields: PacketFields,
}

/// The SYN, the SYN-ACK and the ACK, or one UDP packet. They end early at a drop, or where podpath cannot tell what
/// would happen. `edited` has rules to try in place of a namespace's own.
pub fn run(state: &NodeState, connection: Connection, edited: Option<(NetnsId, &Ruleset)>) -> Vec<Trip> {
    let mut transit = Transit::new(state, connection, edited);
    let first = first_packet(connection.tuple);
    let segment = |syn, tuple| Packet {
        tuple,
        content: Content::Tcp(Segment { seq: 1, ack: Some(1), syn, ..Segment::default() }),
        ..first
    };
    let mut trips = Vec::from_iter(transit.send(Direction::Request, first, None));
    // A host elsewhere is taken to answer, and its answer to come back the way that the request went.
    let goes_on = |trip: &&Trip| trip.path.end != End::Dropped && connection.tuple.protocol == Protocol::Tcp;
    if let Some(request) = trips.first().filter(goes_on).map(|trip| trip.path.last().clone()) {
        trips.extend(transit.send(Direction::Reply, segment(true, request.packet.tuple.reversed()), request.device));
    }
    if trips.get(1).filter(goes_on).is_some() {
        trips.extend(transit.send(Direction::Request, segment(false, connection.tuple), None));
    }
    trips
}

fn first_packet(tuple: Tuple) -> Packet {
    let content = match tuple.protocol {
        Protocol::Tcp => Content::Tcp(Segment { syn: true, ..Segment::default() }),
        Protocol::Udp => Content::Udp,
        Protocol::Icmp => Content::EchoRequest { seq: 1 },
        _ => Content::Opaque,
    };
    Packet {
        tuple,
        content,
        ip_id: 0,
        ttl: FIRST_TTL,
        length: 60,
        payload: 0,
        segment_size: 0,
        digest: None,
        tunnel: None,
    }
}

/// The first packet of a connection, as a socket in the namespace sends it.
pub fn first_event(netns: NetnsId, tuple: Tuple) -> PacketEvent {
    event(netns, first_packet(tuple), None)
}

fn event(netns: NetnsId, packet: Packet, ingress: Option<IfIndex>) -> PacketEvent {
    PacketEvent {
        time: Time::default(),
        buffer: BufferId(0),
        followed: true,
        point: Point::Transmit(Observer::Tracepoint),
        netns: Some(netns),
        device: ingress,
        packet,
        conntrack: None,
        connection_state: connection_state::NEW,
        ingress,
        routed_to: None,
        mark: 0,
        frame: None,
        counts: None,
        repeat: false,
        while_counting: false,
        is_podpaths: false,
        dns: None,
        sender: None,
    }
}
