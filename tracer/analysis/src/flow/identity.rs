//! When two events can be one packet.
//!
//! No single sign is enough. The kernel reuses a buffer at once, NAT rewrites the tuple, offloads cut and join
//! segments, and over IPv6 two datagrams can be alike to the last bit. So the fields that survive forwarding must
//! agree, and any change between two events needs an explanation.

use podpath_model::{Content, IfIndex, NetfilterHook, NetnsId, Packet, PacketEvent, Point, Segment, Tuple};

/// A GSO packet's segments take consecutive IPv4 identifications, and it has at most this many.
const MAX_DATAGRAM_SEGMENTS: u16 = 128;

/// The fields that NAT, forwarding, tunnels and cloning leave alone. They are packed, since every event is hashed and
/// compared by them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PacketFingerprint(u128);

impl PacketFingerprint {
    #[inline]
    pub fn of(packet: &Packet) -> Self {
        let content: [u32; 3] = match packet.content {
            Content::Udp => [0, 0, 0],
            Content::Opaque => [1, 0, 0],
            Content::EchoRequest { seq } => [2, seq.into(), 0],
            Content::EchoReply { seq } => [3, seq.into(), 0],
            Content::IcmpError(error) => [4, error.kind.into(), error.code.into()],
            Content::Fragment { offset } => [5, offset.into(), 0],
            // Segmentation moves the FIN to the last piece.
            Content::Tcp(Segment { seq, ack, syn, rst, fin: _ }) => {
                [u32::from_le_bytes([6, syn.into(), rst.into(), ack.is_some().into()]), seq, ack.unwrap_or(0)]
            }
        };
        Self(content.into_iter().fold(packet.ip_id.into(), |packed, word| packed << 32 | u128::from(word)))
    }
}

/// Whether its fingerprint differs from those of its flow's other packets. An IPv6 flow label is the same for all.
pub fn is_distinct(packet: &Packet) -> bool {
    let has_own_id = packet.tuple.src.address.is_ipv4() && packet.ip_id != 0;
    has_own_id || packet.segment().is_some_and(|segment| segment.syn)
}

/// Whether `later` shows the same packet as `earlier`, or a copy of it.
pub fn same_packet(earlier: &PacketEvent, later: &PacketEvent) -> bool {
    let (before, after) = (&earlier.packet, &later.packet);
    PacketFingerprint::of(before) == PacketFingerprint::of(after)
        && before.digest.zip(after.digest).is_none_or(|(a, b)| a == b)
        && after.ttl <= before.ttl
        && (before.tuple == after.tuple || is_translation(earlier, later))
}

fn is_translation(earlier: &PacketEvent, later: &PacketEvent) -> bool {
    let (before, after) = (&earlier.packet.tuple, &later.packet.tuple);
    if later.conntrack.is_some_and(|entry| entry.untranslated() == *before || Some(entry) == earlier.conntrack) {
        return true;
    }
    // IPVS and tc programs translate without conntrack. Then the kernel must have followed the buffer a single hop.
    let is_next_hop = match (&earlier.point, &later.point) {
        (Point::Transmit(_), Point::Receive(_)) => before.src == after.src || before.dst == after.dst,
        (_, Point::Receive(_)) => false,
        // A netkit device's program and `bpf_redirect_peer` take it into another namespace, past any hook.
        _ if earlier.netns.zip(later.netns).is_some_and(|(from, to)| from != to) => {
            before.src == after.src || before.dst == after.dst
        }
        (Point::Receive(_), _) => earlier.netns == later.netns && later.ingress == earlier.device,
        _ => earlier.netns == later.netns && later.ingress == earlier.ingress,
    };
    // Open vSwitch hands a flow's first packets to its daemon, which sends them on in new buffers with no input device.
    let is_reinjected =
        matches!((&earlier.point, &later.point), (Point::Receive(_), Point::Transmit(_) | Point::Drop(_)))
            && (earlier.netns, None) == (later.netns, later.ingress)
            && (before.src == after.src || before.dst == after.dst)
            && earlier.packet.length == later.packet.length
            && is_distinct(&later.packet);
    is_reinjected || is_next_hop && later.followed && later.buffer == earlier.buffer
}

/// Whether segmentation could have cut `part` from `whole`, or GRO have merged it into `whole`.
pub fn contains(whole: &Packet, part: &Packet) -> bool {
    let fits = whole.tuple == part.tuple && part.payload > 0 && part.payload < whole.payload;
    fits && match (whole.content, part.content) {
        (Content::Tcp(outer), Content::Tcp(inner)) => inner.seq.wrapping_sub(outer.seq) <= whole.payload - part.payload,
        (Content::Udp, Content::Udp) => (part.ip_id.wrapping_sub(whole.ip_id) as u16) < MAX_DATAGRAM_SEGMENTS,
        _ => false,
    }
}

/// A point on a packet's way, in the form the packet has there. One packet passes each at most once: if it loops, its
/// TTL has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint<'a> {
    ttl: u8,
    hook_point: HookPoint,
    netns: Option<NetnsId>,
    is_encapsulated: bool,
    tuple: &'a Tuple,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HookPoint {
    In(Option<IfIndex>),
    Out(Option<IfIndex>),
    Hook(NetfilterHook),
    Wrap,
    Unwrap,
    Drop,
}

impl<'a> Checkpoint<'a> {
    pub fn of(event: &'a PacketEvent) -> Self {
        let hook_point = match event.point {
            Point::Receive(_) => HookPoint::In(event.device),
            Point::Transmit(_) => HookPoint::Out(event.device),
            Point::Netfilter { hook, .. } => HookPoint::Hook(hook),
            Point::Encapsulate => HookPoint::Wrap,
            Point::Decapsulate => HookPoint::Unwrap,
            Point::Drop(_) => HookPoint::Drop,
        };
        let Packet { ref tuple, ttl, ref tunnel, .. } = event.packet;
        Self { netns: event.netns, hook_point, tuple, ttl, is_encapsulated: tunnel.is_some() }
    }

    /// Where a packet that was first seen further on came in.
    pub fn entry_of(event: &'a PacketEvent) -> Self {
        Self { hook_point: HookPoint::In(event.ingress), ..Self::of(event) }
    }
}
