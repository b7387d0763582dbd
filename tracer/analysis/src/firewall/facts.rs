//! What a firewall rule can ask about a packet, as far as its event tells.

use std::net::IpAddr;

use podpath_model::{
    BaseChain, Content, Field, IfIndex, LinkKind, NetfilterHook, Netns, Packet, PacketEvent, Protocol, Tuple,
    connection_state,
};

/// The kernel's numbers for kinds of address.
const RTN_UNICAST: u8 = 1;
const RTN_LOCAL: u8 = 2;

/// Where netfilter translates destinations.
const DNAT_PRIORITY: i32 = -100;

#[derive(Clone)]
pub struct PacketFields {
    pub mark: u32,
    packet: Packet,
    untranslated: Tuple,
    /// `None` for a tunnel's outer packet, whose entry is not read.
    state: Option<u32>,
    /// The devices in and out.
    devices: [Option<(IfIndex, String)>; 2],
    local_addresses: Vec<IpAddr>,
}

impl PacketFields {
    pub fn of(event: &PacketEvent, netns: &Netns) -> Self {
        let mut packet = event.packet;
        if let Some(outer) = packet.tunnel {
            (packet.tuple, packet.content) =
                (Tuple { protocol: Protocol::Udp, src: outer.src, dst: outer.dst }, Content::Udp);
        }
        // Rules see a bridge in place of its ports.
        let device = |index: Option<IfIndex>| {
            let link = netns.link(index?)?;
            let bridge =
                link.master.and_then(|master| netns.link(master)).filter(|master| master.kind == LinkKind::Bridge);
            Some((bridge.unwrap_or(link).index, bridge.unwrap_or(link).name.clone()))
        };
        Self {
            mark: event.mark,
            packet,
            untranslated: event.conntrack.map_or(packet.tuple, |entry| entry.untranslated()),
            state: packet.tunnel.is_none().then_some(event.connection_state),
            devices: [device(event.ingress), device(event.routed_to)],
            local_addresses: netns.addresses.iter().map(|held| held.address.addr()).collect(),
        }
    }

    /// As a chain of this hook sees the packet.
    pub(super) fn at(&self, hook: NetfilterHook, chain: BaseChain) -> Self {
        let mut facts = self.clone();
        if hook.precedes_routing() && (chain.is_nat || chain.priority < DNAT_PRIORITY) {
            facts.packet.tuple = self.untranslated;
        }
        // Only a connection's first packet meets the NAT chains.
        if chain.is_nat {
            facts.state = Some(connection_state::NEW);
        }
        match hook.number {
            NetfilterHook::PREROUTING | NetfilterHook::INPUT => facts.devices[1] = None,
            NetfilterHook::OUTPUT => facts.devices[0] = None,
            _ => {}
        }
        facts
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

    /// `None` if a bit that the mask keeps is not known.
    pub(super) fn masked_value(&self, field: &Field, mask: Option<&[u8]>) -> Option<Vec<u8>> {
        let known = |bytes: &[u8]| bytes.iter().map(|&byte| (byte, 0xff)).collect::<Vec<_>>();
        let word = |value: u32| known(&value.to_ne_bytes());
        let device =
            |field: &Field| self.devices[usize::from(matches!(field, Field::OutName | Field::OutIndex))].as_ref();
        let bytes = match *field {
            Field::Network { offset, length } => self.network_header().get(offset..)?.get(..length)?.to_vec(),
            Field::Transport { offset, length } => self.transport_header().get(offset..)?.get(..length)?.to_vec(),
            Field::Protocol => known(&[self.protocol_number()]),
            Field::Family => known(&[if self.is_ipv6() { 10 } else { 2 }]),
            Field::Mark => word(self.mark),
            Field::ConnectionState => word(self.state?),
            Field::InIndex | Field::OutIndex => word(device(field).map_or(0, |(index, _)| index.0)),
            Field::InName | Field::OutName => {
                let name = device(field).map_or("", |(_, name)| name);
                name.bytes().chain(std::iter::repeat(0)).take(16).map(|byte| (byte, 0xff)).collect()
            }
            Field::AddressType { of_source } => {
                let end = if of_source { self.packet.tuple.src } else { self.packet.tuple.dst };
                word(if self.local_addresses.contains(&end.address) { RTN_LOCAL } else { RTN_UNICAST }.into())
            }
            Field::ConnectionMark | Field::Other(_) => return None,
        };
        let masks = mask.into_iter().flatten().copied().chain(std::iter::repeat(0xff));
        bytes.into_iter().zip(masks).map(|((byte, known), mask)| (mask & !known == 0).then_some(byte & mask)).collect()
    }

    /// Each byte with the bits of it that are known.
    fn network_header(&self) -> [(u8, u8); 40] {
        let mut header = [(0, 0); 40];
        match (self.packet.tuple.src.address, self.packet.tuple.dst.address) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => {
                fill(&mut header[9..], &[self.protocol_number()]);
                fill(&mut header[12..], &[src.octets(), dst.octets()].concat());
            }
            (IpAddr::V6(src), IpAddr::V6(dst)) => {
                fill(&mut header[6..], &[self.protocol_number()]);
                fill(&mut header[8..], &[src.octets(), dst.octets()].concat());
            }
            _ => {}
        }
        header
    }

    fn transport_header(&self) -> [(u8, u8); 20] {
        let (mut header, tuple) = ([(0, 0); 20], self.packet.tuple);
        match self.packet.content {
            Content::Tcp(_) | Content::Udp => {
                fill(&mut header, &[tuple.src.port.to_be_bytes(), tuple.dst.port.to_be_bytes()].concat())
            }
            Content::EchoRequest { .. } => fill(&mut header, &[if self.is_ipv6() { 128 } else { 8 }, 0]),
            Content::EchoReply { .. } => fill(&mut header, &[if self.is_ipv6() { 129 } else { 0 }, 0]),
            Content::IcmpError(error) => fill(&mut header, &[error.kind, error.code]),
        }
        if let Some(segment) = self.packet.segment() {
            let flags = u8::from(segment.fin)
                | u8::from(segment.syn) << 1
                | u8::from(segment.rst) << 2
                | u8::from(segment.ack.is_some()) << 4;
            // A SYN has no push or urgent flag either.
            header[13] = (flags, if segment.syn { 0x3f } else { 0x17 });
        }
        header
    }
}

fn fill(header: &mut [(u8, u8)], bytes: &[u8]) {
    header.iter_mut().zip(bytes).for_each(|(slot, &byte)| *slot = (byte, 0xff));
}
