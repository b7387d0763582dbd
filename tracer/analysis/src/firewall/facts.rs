//! The fields of a packet that firewall rules test, rebuilt from its event.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use ipnet::IpNet;
use podpath_model::{
    BaseChain, Conntrack, Content, Endpoint, Field, IfIndex, LinkAddress, NetfilterHook, Netns, Packet, PacketEvent,
    Point, Protocol, Segment, Tuple, connection_state, connection_status, iptables_state,
};

use super::{Mark, slot::Slot};

/// The kernel's numbers for kinds of address.
const RTN_UNICAST: u8 = 1;
const RTN_LOCAL: u8 = 2;
const RTN_BROADCAST: u8 = 3;
const RTN_MULTICAST: u8 = 5;
/// Netfilter's numbers for address families.
const NFPROTO_IPV4: u8 = 2;
const NFPROTO_IPV6: u8 = 10;
/// Names are padded with zeroes to this length.
const DEVICE_NAME_LENGTH: usize = 16;

/// The priorities at which netfilter looks up connections and translates destinations.
const CONNTRACK_PRIORITY: i32 = -200;
const DNAT_PRIORITY: i32 = -100;

#[derive(Clone)]
pub struct PacketFields {
    pub mark: Mark,
    /// No probe reads it, so it is known only in a dry run.
    pub connection_mark: Option<u32>,
    /// The event is the packet's drop, so it shows the packet as the rules left it.
    pub(super) was_dropped: bool,
    packet: Packet,
    /// The addresses and ports before NAT.
    untranslated: Tuple,
    /// The conntrack state, if it is known.
    state: Option<u32>,
    /// The connection's bits of [`connection_status`], if they are known.
    status: Option<u32>,
    in_device: Slot,
    out_device: Slot,
    /// The bridge ports behind those two.
    in_port: Slot,
    out_port: Slot,
    /// The device of the event, whose ingress and egress hooks the packet may be in.
    at_device: Slot,
    local_addresses: Arc<[LinkAddress]>,
}

/// A byte of a field, and a mask of the bits in it that the event reveals.
#[derive(Clone, Copy, Default)]
struct PartialByte {
    value: u8,
    known_bits: u8,
}

impl PacketFields {
    pub fn of(event: &PacketEvent, netns: &Netns) -> Self {
        let mut packet = event.packet;
        if let Some(outer) = packet.tunnel {
            packet.tuple = outer.tuple();
            packet.content = if outer.protocol() == Protocol::Udp { Content::Udp } else { Content::Opaque };
        }
        let was_dropped = matches!(event.point, Point::Drop(_));
        let (in_device, in_port) = Slot::with_port(netns, event.ingress);
        let (out_device, mut out_port) = Slot::with_port(netns, event.routed_to);
        // A bridge gives the packet to the port that it has chosen before it calls the hooks.
        if was_dropped && let (_, port @ Slot::Device { .. }) = Slot::with_port(netns, event.device) {
            out_port = port;
        }
        let status = |entry: Conntrack| {
            let flag = |differs: bool, bit| if differs { bit } else { 0 };
            flag(entry.original.src != entry.reply.dst, connection_status::SNAT)
                | flag(entry.original.dst != entry.reply.src, connection_status::DNAT)
        };
        Self {
            mark: event.mark.into(),
            connection_mark: None,
            was_dropped,
            packet,
            untranslated: event.conntrack.map_or(packet.tuple, |entry| entry.untranslated()),
            // Older recordings have this state for every outer packet.
            state: Some(event.connection_state)
                .filter(|&state| packet.tunnel.is_none() || state != connection_state::INVALID),
            status: packet.tunnel.is_none().then(|| event.conntrack.map_or(0, status)),
            in_device,
            out_device,
            in_port,
            out_port,
            at_device: Slot::of(event.device.and_then(|index| netns.link(index))),
            local_addresses: netns.addresses.as_slice().into(),
        }
    }

    /// Names the port by which the packet came to the bridge that has passed it up.
    pub fn entered_by(mut self, netns: &Netns, port: IfIndex) -> Self {
        let (bridge, port) = Slot::with_port(netns, Some(port));
        if bridge.index() == self.in_device.index() && matches!(self.in_port, Slot::Unknown) {
            self.in_port = port;
        }
        self
    }

    /// The packet as it would be if no rule kept conntrack from its connection.
    pub fn as_tracked(&self, is_request: bool) -> Self {
        let is_first = is_request && self.packet.segment().is_none_or(|segment| segment.syn);
        Self {
            state: Some(if is_first { connection_state::NEW } else { connection_state::ESTABLISHED }),
            ..self.clone()
        }
    }

    pub fn came_from_bridge(&self) -> bool {
        !self.in_port.is_empty()
    }

    pub fn goes_to_bridge(&self) -> bool {
        !self.out_port.is_empty()
    }

    /// Whether the chain of an ingress or egress hook is attached to the packet's device.
    pub(super) fn is_at_one_of(&self, devices: &[String]) -> bool {
        let fits = |name: &str, own: &str| name.strip_suffix('*').map_or(name == own, |prefix| own.starts_with(prefix));
        self.at_device.name().is_some_and(|own| devices.iter().any(|name| fits(name, own)))
    }

    /// The answer to this packet, on its way back through the same devices.
    pub fn of_reply(&self) -> Self {
        let content = match self.packet.content {
            Content::Tcp(segment) => Content::Tcp(Segment { ack: Some(0), ..segment }),
            Content::EchoRequest { seq } => Content::EchoReply { seq },
            other => other,
        };
        let tuple = self.packet.tuple.reversed();
        Self {
            mark: Mark::default(),
            connection_mark: self.connection_mark,
            was_dropped: false,
            packet: Packet { tuple, content, ..self.packet },
            untranslated: tuple,
            state: if self.is_untracked() { self.state } else { Some(connection_state::ESTABLISHED) },
            in_device: self.out_device.clone(),
            out_device: self.in_device.clone(),
            status: self.status,
            in_port: self.out_port.clone(),
            out_port: self.in_port.clone(),
            at_device: self.at_device.clone(),
            local_addresses: self.local_addresses.clone(),
        }
    }

    /// The packet after a DNAT rule.
    pub(super) fn send_to(&mut self, address: Option<IpAddr>, port: Option<u16>) {
        self.status = self.status.map(|status| status | connection_status::DNAT);
        let destination = &mut self.packet.tuple.dst;
        *destination =
            Endpoint { address: address.unwrap_or(destination.address), port: port.unwrap_or(destination.port) };
    }

    pub(super) fn untrack(&mut self) {
        self.state = Some(connection_state::UNTRACKED);
    }

    pub fn is_untracked(&self) -> bool {
        self.state == Some(connection_state::UNTRACKED)
    }

    /// The packet that opened its connection, before any NAT.
    pub fn as_first_packet(&self) -> Self {
        let packet = Packet { tuple: self.untranslated, ..self.packet };
        Self { packet, state: Some(connection_state::NEW), status: Some(0), was_dropped: false, ..self.clone() }
    }

    /// Only such a packet passes the NAT chains.
    pub fn is_new(&self) -> bool {
        self.state == Some(connection_state::NEW)
    }

    pub fn is_established(&self) -> bool {
        self.state == Some(connection_state::ESTABLISHED)
    }

    /// Of a tunnel's outer packet, if there is one.
    pub fn tuple(&self) -> Tuple {
        self.packet.tuple
    }

    /// The state of a tunnel's outer packet is not known, but UDP is INVALID only if it is damaged.
    pub fn may_be_invalid(&self) -> bool {
        self.packet.tunnel.is_none()
    }

    /// The packet as it is when it reaches this chain with this mark.
    pub(super) fn as_seen_by(&self, hook: NetfilterHook, chain: BaseChain, mark: Mark) -> Self {
        let mut fields = Self { mark, ..self.clone() };
        if !hook.is_ip() {
            (fields.in_device, fields.out_device) = match hook {
                NetfilterHook::INGRESS => (self.at_device.clone(), Slot::Empty),
                NetfilterHook::EGRESS => (Slot::Unknown, self.at_device.clone()),
                _ => (self.in_port.clone(), self.out_port.clone()),
            };
            if hook == NetfilterHook::INGRESS {
                (fields.packet.tuple, fields.state) = (self.untranslated, self.state_before_conntrack());
            }
            return fields;
        }
        if hook.precedes_routing() && (chain.is_nat || chain.priority < DNAT_PRIORITY) {
            fields.packet.tuple = self.untranslated;
            fields.status = self.status.filter(|&status| status == 0);
        }
        if chain.is_nat {
            // Only a connection's first packet passes the NAT chains.
            fields.state = Some(connection_state::NEW);
        } else if hook.precedes_routing() && chain.priority < CONNTRACK_PRIORITY {
            fields.state = self.state_before_conntrack();
        }
        match hook.number {
            NetfilterHook::PREROUTING | NetfilterHook::INPUT => {
                (fields.out_device, fields.out_port) = (Slot::Empty, Slot::Empty)
            }
            NetfilterHook::OUTPUT => (fields.in_device, fields.in_port) = (Slot::Empty, Slot::Empty),
            _ => {}
        }
        fields
    }

    /// In the raw table a packet has no connection yet, and rules take that for INVALID.
    fn state_before_conntrack(&self) -> Option<u32> {
        let came_by_loopback = self.in_device.index() == Some(IfIndex::LOOPBACK);
        match self.state? {
            // It was tracked on its way out.
            state if came_by_loopback => Some(state),
            // NOTRACK may have come before or after this chain, and the kernel's own ICMP errors start out RELATED.
            connection_state::UNTRACKED | connection_state::RELATED => None,
            _ => Some(connection_state::INVALID),
        }
    }

    pub(super) fn is_ipv6(&self) -> bool {
        self.packet.tuple.dst.address.is_ipv6()
    }

    pub fn is_invalid(&self) -> bool {
        self.state == Some(connection_state::INVALID)
    }

    pub fn protocol(&self) -> Protocol {
        self.packet.tuple.protocol
    }

    fn protocol_number(&self) -> u8 {
        let numbers = self.packet.tuple.protocol.numbers();
        numbers[if self.is_ipv6() { numbers.len() - 1 } else { 0 }] as u8
    }

    /// The field's bytes as nftables would load them, with the mask applied. `None` if the mask keeps an unknown bit.
    pub(super) fn masked_value(&self, field: &Field, mask: Option<&[u8]>) -> Option<Vec<u8>> {
        let word = |value: u32| known(&value.to_ne_bytes());
        let partly = |value: u32, known_bits: u32| {
            let bytes = value.to_ne_bytes().into_iter().zip(known_bits.to_ne_bytes());
            bytes.map(|(value, known_bits)| PartialByte { value, known_bits }).collect()
        };
        let name = |slot: &Slot| {
            let mut bytes = known(slot.name()?.as_bytes());
            bytes.resize(DEVICE_NAME_LENGTH, PartialByte::known(0));
            Some(bytes)
        };
        let bytes = match *field {
            Field::Network { offset, length } => self.network_header().get(offset..)?.get(..length)?.to_vec(),
            Field::Transport { offset, length } => self.transport_header().get(offset..)?.get(..length)?.to_vec(),
            Field::Protocol => known(&[self.protocol_number()]),
            Field::Family => known(&[if self.is_ipv6() { NFPROTO_IPV6 } else { NFPROTO_IPV4 }]),
            Field::Mark => partly(self.mark.value, !self.mark.in_doubt),
            Field::ConnectionState => word(self.state?),
            Field::ConnectionStatus => partly(self.status?, connection_status::SNAT | connection_status::DNAT),
            // An outer packet's NAT is not known.
            Field::IptablesState if self.status.is_none() && !self.is_untracked() => {
                partly(self.state?, !(iptables_state::SNAT | iptables_state::DNAT))
            }
            Field::IptablesState => word(self.iptables_state()?),
            Field::EtherType => known(if self.is_ipv6() { &[0x86, 0xdd] } else { &[0x08, 0x00] }),
            Field::InIndex => word(self.in_device.index()?.0),
            Field::OutIndex => word(self.out_device.index()?.0),
            Field::InName => name(&self.in_device)?,
            Field::OutName => name(&self.out_device)?,
            Field::InPortName => name(&self.in_port)?,
            Field::OutPortName if !self.is_bridged()? => name(&Slot::Empty)?,
            Field::OutPortName => name(&self.out_port)?,
            Field::IsBridged => known(&[self.is_bridged()?.into()]),
            Field::AddressType { of_source } => {
                let address = if of_source { self.packet.tuple.src } else { self.packet.tuple.dst }.address;
                word(self.address_type(address, None).into())
            }
            Field::IngressAddressType => word(
                self.address_type(
                    self.packet.tuple.dst.address,
                    Some(self.in_device.index().filter(|_| !self.in_device.is_empty())?),
                )
                .into(),
            ),
            Field::ConnectionMark => word(self.connection_mark?),
            Field::SocketUser | Field::SocketGroup | Field::Other(_) => return None,
        };
        let masks = mask.into_iter().flatten().copied().chain(std::iter::repeat(0xff));
        let masked = |(byte, mask): (PartialByte, u8)| (mask & !byte.known_bits == 0).then_some(byte.value & mask);
        bytes.into_iter().zip(masks).map(masked).collect()
    }

    fn iptables_state(&self) -> Option<u32> {
        if self.is_untracked() {
            return Some(iptables_state::UNTRACKED);
        }
        let bits = [(connection_status::SNAT, iptables_state::SNAT), (connection_status::DNAT, iptables_state::DNAT)];
        let status = self.status?;
        Some(bits.into_iter().filter(|(had, _)| status & had != 0).fold(self.state?, |state, (_, bit)| state | bit))
    }

    pub fn is_bridged(&self) -> Option<bool> {
        match self.out_port {
            _ if self.in_device.index() != self.out_device.index() => Some(false),
            Slot::Unknown => self.was_dropped.then_some(false),
            _ => Some(self.goes_to_bridge()),
        }
    }

    /// With a device, only that device's addresses are local.
    fn address_type(&self, address: IpAddr, device: Option<IfIndex>) -> u8 {
        let held = self.local_addresses.iter().filter(|held| device.is_none_or(|device| held.device == device));
        let own = || held.clone().map(|held| held.address);
        let ends_subnet = |own: IpNet| address.is_ipv4() && own.prefix_len() < 31 && own.broadcast() == address;
        if address.is_loopback() || own().any(|own| own.addr() == address) {
            RTN_LOCAL
        } else if address.is_multicast() {
            RTN_MULTICAST
        } else if address == Ipv4Addr::BROADCAST || own().any(ends_subnet) {
            RTN_BROADCAST
        } else {
            RTN_UNICAST
        }
    }

    /// Only the protocol and the addresses are known.
    fn network_header(&self) -> [PartialByte; 40] {
        let mut header = [PartialByte::default(); 40];
        match (self.packet.tuple.src.address, self.packet.tuple.dst.address) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => {
                fill(&mut header[9..], &[self.protocol_number()]);
                fill(&mut header[12..], &src.octets());
                fill(&mut header[16..], &dst.octets());
            }
            (IpAddr::V6(src), IpAddr::V6(dst)) => {
                fill(&mut header[6..], &[self.protocol_number()]);
                fill(&mut header[8..], &src.octets());
                fill(&mut header[24..], &dst.octets());
            }
            _ => {}
        }
        header
    }

    /// Only the ports and TCP's flags are known, or ICMP's type and code.
    fn transport_header(&self) -> [PartialByte; 20] {
        let mut header = [PartialByte::default(); 20];
        match self.packet.content {
            Content::Tcp(_) | Content::Udp => {
                fill(&mut header, &self.packet.tuple.src.port.to_be_bytes());
                fill(&mut header[2..], &self.packet.tuple.dst.port.to_be_bytes());
            }
            Content::EchoRequest { .. } => fill(&mut header, &[if self.is_ipv6() { 128 } else { 8 }, 0]),
            Content::EchoReply { .. } => fill(&mut header, &[if self.is_ipv6() { 129 } else { 0 }, 0]),
            Content::IcmpError(error) => fill(&mut header, &[error.kind, error.code]),
            Content::Opaque | Content::Fragment { .. } => {}
        }
        if let Some(segment) = self.packet.segment() {
            let flags = u8::from(segment.fin)
                | u8::from(segment.syn) << 1
                | u8::from(segment.rst) << 2
                | u8::from(segment.ack.is_some()) << 4;
            // Events do not record PSH and URG, but a SYN has neither.
            header[13] = PartialByte { value: flags, known_bits: if segment.syn { 0x3f } else { 0x17 } };
        }
        header
    }
}

impl PartialByte {
    fn known(value: u8) -> Self {
        Self { value, known_bits: 0xff }
    }
}

fn known(bytes: &[u8]) -> Vec<PartialByte> {
    bytes.iter().copied().map(PartialByte::known).collect()
}

fn fill(header: &mut [PartialByte], bytes: &[u8]) {
    header.iter_mut().zip(bytes).for_each(|(slot, &byte)| *slot = PartialByte::known(byte));
}
