//! Reads [`Headers`] from the first bytes of an IP packet, through a tunnel and into the packet that an ICMP error quotes.
//!
//! The verifier must accept this code, so results go through `&mut` arguments and every loop has a small fixed bound.

use bytemuck::{Pod, Zeroable};
use network_types::{
    eth::EthHdr,
    icmp::Icmpv4Hdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
};

use crate::headers::{Address, Headers, content, encapsulation, protocol, tcp};

/// Enough for an ICMPv6 error inside VXLAN over IPv6, and for TCP behind 60 bytes of Geneve options.
pub const SNAP_LENGTH: usize = 192;
/// Offsets are masked with this, and the buffer has room for any header behind it: a bound the verifier can see.
const OFFSET_MASK: usize = 0xff;
const LONGEST_HEADER: usize = 64;
const MAX_EXTENSION_HEADERS: usize = 3;
const DIGEST_BYTES: u32 = 8;
/// IKE and ESP share it behind NAT.
pub(crate) const IPSEC_PORT: u16 = 4500;
/// Keeps a fragment's id from being 0.
const IS_FRAGMENT: u32 = 1 << 31;
/// VXLAN's header, and Geneve's without options. Both have the VNI in the same place.
const TUNNEL_HEADER: u32 = 8;

/// The captured start of a packet, from its IP header on, as with tcpdump's snap length.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Snap {
    pub bytes: [u8; OFFSET_MASK + 1 + LONGEST_HEADER],
    /// How many of `bytes` are filled.
    pub captured: u16,
    /// Where the transport header of the layer parsed last begins.
    transport: u16,
    /// The whole packet's length, for GSO packets that are too long for their own length field.
    pub length: u32,
}

/// What the parser needs to know about the node.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ParseSettings {
    pub digest_secret: u64,
    /// The UDP ports that carry each. Unused entries are 0.
    pub vxlan_ports: [u16; 4],
    pub geneve_ports: [u16; 2],
    /// The node has a WireGuard device. Its packets are known by their first bytes, which other UDP can have too.
    pub has_wireguard: u32,
}

impl ParseSettings {
    #[inline(always)]
    pub(crate) fn is_vxlan_port(&self, port: u16) -> bool {
        let [a, b, c, d] = self.vxlan_ports;
        port != 0 && (port == a || port == b || port == c || port == d)
    }

    #[inline(always)]
    pub(crate) fn is_geneve_port(&self, port: u16) -> bool {
        let [a, b] = self.geneve_ports;
        port != 0 && (port == a || port == b)
    }
}

/// Headers made of bytes alone: any bit pattern is valid and the alignment is 1.
trait Wire {}
impl Wire for Ipv4Hdr {}
impl Wire for Ipv6Hdr {}
impl Wire for TcpHdr {}
impl Wire for UdpHdr {}
impl Wire for Icmpv4Hdr {}
impl<const N: usize> Wire for [u8; N] {}

impl Snap {
    #[inline(always)]
    fn at<T: Wire>(&self, offset: u32) -> Option<&T> {
        const { assert!(size_of::<T>() <= LONGEST_HEADER && align_of::<T>() == 1) };
        if u64::from(offset) + size_of::<T>() as u64 > u64::from(self.captured) {
            return None;
        }
        // SAFETY: the masked offset plus the longest header lies within `bytes`, and `Wire` types fit any bytes.
        Some(unsafe { &*self.bytes.as_ptr().add(offset as usize & OFFSET_MASK).cast() })
    }

    /// What was captured of the payload of the UDP packet that was parsed last.
    pub fn udp_payload(&self) -> &[u8] {
        self.bytes.get(usize::from(self.transport) + UdpHdr::LEN..self.captured.into()).unwrap_or_default()
    }

    /// Fills `headers`. False for anything but unicast TCP, UDP, ESP, ICMP echoes, ICMP errors about those, and
    /// later fragments.
    #[inline(always)]
    pub fn parse(&mut self, settings: &ParseSettings, headers: &mut Headers) -> bool {
        self.try_parse(settings, headers).is_some() && !headers.tuple.dst.is_group()
    }

    #[inline(always)]
    fn try_parse(&mut self, settings: &ParseSettings, headers: &mut Headers) -> Option<()> {
        (headers.outer.protocol, headers.outer_is_quoted) = (0, 0);
        // Most packets have only this layer, so it is parsed inline: Spectre mitigations make a function's return slow.
        (self.network_layer(0, headers) && self.through_tunnel(settings, headers)).then_some(())?;
        (headers.ack, headers.digest, headers.tcp_flags, headers.ciphertext) = (0, 0, 0, 0);
        match headers.tuple.protocol {
            protocol::TCP => self.tcp(self.transport(), headers),
            protocol::UDP => self.udp(self.transport(), settings, headers),
            protocol::ICMP | protocol::ICMPV6 => self.icmp(self.transport(), settings, headers),
            protocol::ESP => {
                (headers.content, headers.ciphertext) = (content::ESP, encapsulation::ESP);
                (headers.tuple.src_port, headers.tuple.dst_port, headers.seq) = (0, 0, 0);
                headers.digest = self.digest(self.transport(), headers.payload, settings);
                Some(())
            }
            protocol::FRAGMENT => {
                headers.content = content::LATER_FRAGMENT;
                Some(())
            }
            _ => None,
        }
    }

    /// If the layer parsed last is a tunnel's, parses the IP header inside it.
    #[inline(always)]
    fn through_tunnel(&mut self, settings: &ParseSettings, headers: &mut Headers) -> bool {
        if headers.tuple.protocol == protocol::TCP {
            return true;
        }
        let inner = match headers.tuple.protocol {
            protocol::UDP => {
                let Some(frame) = self.udp_tunnel(self.transport(), settings, headers) else { return true };
                let inner = frame + EthHdr::LEN as u32;
                if !self.at(inner - 2).is_some_and(|kind| matches!(u16::from_be_bytes(*kind), 0x0800 | 0x86dd)) {
                    return false;
                }
                inner
            }
            protocol::IPIP | protocol::IPV6 => {
                (headers.tuple.src_port, headers.tuple.dst_port) = (0, 0);
                (headers.encapsulation, headers.option_bytes) = (encapsulation::IP, 0);
                self.transport()
            }
            _ => return true,
        };
        headers.outer = headers.tuple;
        self.transport = inner as u16;
        self.inner_layer(self.transport(), headers)
    }

    #[inline(never)]
    fn inner_layer(&mut self, start: u32, headers: &mut Headers) -> bool {
        self.network_layer(start, headers)
    }

    /// The offset goes through memory, where the verifier does not track it. In a register, each range that it can
    /// have would be verified anew, which takes ten times as long.
    #[inline(always)]
    fn transport(&self) -> u32 {
        // SAFETY: a field of `self`.
        unsafe { core::ptr::read_volatile(&raw const self.transport) }.into()
    }

    /// Sets `transport`, and leaves the bytes from there on in `headers.payload`.
    #[inline(always)]
    fn network_layer(&mut self, start: u32, headers: &mut Headers) -> bool {
        let transport = match self.at::<[u8; 1]>(start).map(|[first]| first >> 4) {
            Some(4) => self.ipv4(start, headers),
            Some(6) => self.ipv6(start, headers),
            _ => None,
        };
        let Some(transport) = transport else { return false };
        self.transport = transport as u16;
        if headers.length == 0 {
            headers.length = self.length.saturating_sub(start);
        }
        headers.payload = headers.length.saturating_sub(self.transport().wrapping_sub(start));
        true
    }

    #[inline(always)]
    fn ipv4(&self, start: u32, headers: &mut Headers) -> Option<u32> {
        const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;

        let ip: &Ipv4Hdr = self.at(start)?;
        if usize::from(ip.ihl()) < Ipv4Hdr::LEN {
            return None;
        }
        headers.tuple.src = Address::v4(ip.src_addr);
        headers.tuple.dst = Address::v4(ip.dst_addr);
        headers.tuple.protocol = ip.proto.into();
        (headers.ip_id, headers.length, headers.ttl) = (ip.id().into(), ip.tot_len().into(), ip.ttl);
        headers.fragment_id = 0;
        if u16::from_be_bytes(ip.frags) & MORE_FRAGMENTS_AND_OFFSET != 0 {
            headers.fragment_id = headers.ip_id | IS_FRAGMENT;
            if ip.frag_offset() != 0 {
                (headers.tuple.protocol, headers.seq) = (protocol::FRAGMENT, u32::from(ip.frag_offset()) * 8);
            }
        }
        Some(start + u32::from(ip.ihl()))
    }

    #[inline(always)]
    fn ipv6(&self, start: u32, headers: &mut Headers) -> Option<u32> {
        const HOP_BY_HOP: u8 = 0;
        const ROUTING: u8 = 43;
        const FRAGMENT: u8 = 44;
        const DESTINATION: u8 = 60;

        let ip: &Ipv6Hdr = self.at(start)?;
        headers.tuple.src = Address::v6(ip.src_addr);
        headers.tuple.dst = Address::v6(ip.dst_addr);
        headers.ip_id = u32::from_be_bytes(ip.vcf) & 0xf_ffff;
        (headers.ttl, headers.fragment_id) = (ip.hop_limit, 0);
        headers.length = match u16::from_be_bytes(ip.payload_len) {
            0 => 0,
            payload => u32::from(payload) + Ipv6Hdr::LEN as u32,
        };
        let (mut next, mut offset) = (ip.next_hdr, start + Ipv6Hdr::LEN as u32);
        for _ in 0..MAX_EXTENSION_HEADERS {
            if !matches!(next, HOP_BY_HOP | ROUTING | DESTINATION) {
                break;
            }
            let &[following, words] = self.at(offset)?;
            offset += (u32::from(words) + 1) * 8;
            next = following;
        }
        // It comes after those that routers read.
        if next == FRAGMENT {
            let &[following, _, high, low, a, b, c, d] = self.at(offset)?;
            headers.fragment_id = u32::from_be_bytes([a, b, c, d]) | IS_FRAGMENT;
            headers.seq = u32::from(u16::from_be_bytes([high, low]) & !7);
            next = if headers.seq == 0 { following } else { FRAGMENT };
            offset += 8;
        }
        headers.tuple.protocol = next.into();
        Some(offset)
    }

    /// Reads a VXLAN or Geneve header, and returns where the Ethernet frame behind it starts.
    #[inline(always)]
    fn udp_tunnel(&self, transport: u32, settings: &ParseSettings, headers: &mut Headers) -> Option<u32> {
        const VXLAN_HAS_VNI: u8 = 0x08;
        /// The protocol type for an Ethernet frame.
        const GENEVE_ETHERNET: u16 = 0x6558;

        let udp: &UdpHdr = self.at(transport)?;
        let port = udp.dst_port();
        let is_geneve = settings.is_geneve_port(port);
        if !is_geneve && !settings.is_vxlan_port(port) {
            return None;
        }
        let start = transport + UdpHdr::LEN as u32;
        let &[first, _, kind_high, kind_low, vni_high, vni_middle, vni_low, _] = self.at(start)?;
        // Geneve's first byte has the version, which is 0, and the length of the options in words.
        (headers.encapsulation, headers.option_bytes) = match is_geneve {
            true if first >> 6 == 0 && u16::from_be_bytes([kind_high, kind_low]) == GENEVE_ETHERNET => {
                (encapsulation::GENEVE, first << 2)
            }
            false if first & VXLAN_HAS_VNI != 0 => (encapsulation::VXLAN, 0),
            _ => return None,
        };
        headers.vni = u32::from_be_bytes([0, vni_high, vni_middle, vni_low]);
        (headers.tuple.src_port, headers.tuple.dst_port) = (udp.src_port(), port);
        Some(start + TUNNEL_HEADER + u32::from(headers.option_bytes))
    }

    #[inline(always)]
    fn tcp(&self, offset: u32, headers: &mut Headers) -> Option<()> {
        let header: &TcpHdr = self.at(offset)?;
        let &[data_offset, flags] = self.at(offset + 12)?;
        headers.content = content::TCP;
        headers.tuple.src_port = u16::from_be_bytes(header.source);
        headers.tuple.dst_port = u16::from_be_bytes(header.dest);
        headers.seq = u32::from_be_bytes(header.seq);
        headers.ack = u32::from_be_bytes(header.ack_seq);
        headers.tcp_flags = flags & (tcp::FIN | tcp::SYN | tcp::RST | tcp::ACK);
        headers.has_zero_window = (u16::from_ne_bytes(header.window) == 0).into();
        headers.payload = headers.payload.saturating_sub(u32::from(data_offset >> 4) * 4);
        Some(())
    }

    #[inline(always)]
    fn udp(&self, offset: u32, settings: &ParseSettings, headers: &mut Headers) -> Option<()> {
        let header: &UdpHdr = self.at(offset)?;
        (headers.content, headers.seq) = (content::UDP, 0);
        (headers.tuple.src_port, headers.tuple.dst_port) = (header.src_port(), header.dst_port());
        headers.payload = headers.payload.saturating_sub(UdpHdr::LEN as u32);
        headers.digest = self.digest(offset + UdpHdr::LEN as u32, headers.payload, settings);
        let is_on_ipsec_port = header.src_port() == IPSEC_PORT || header.dst_port() == IPSEC_PORT;
        if is_on_ipsec_port || settings.has_wireguard != 0 {
            // WireGuard starts with a message type from 1 to 4, and IKE with four zeroes where ESP has its SPI.
            let first_word = self.at(offset + UdpHdr::LEN as u32).map_or(0, |word| u32::from_le_bytes(*word));
            headers.ciphertext = match first_word {
                1..=4 if settings.has_wireguard != 0 => encapsulation::WIREGUARD,
                1.. if is_on_ipsec_port => encapsulation::ESP,
                _ => 0,
            };
        }
        Some(())
    }

    #[inline(always)]
    fn icmp(&mut self, offset: u32, settings: &ParseSettings, headers: &mut Headers) -> Option<()> {
        let header: Icmpv4Hdr = *self.at(offset)?;
        let body = offset + Icmpv4Hdr::LEN as u32;
        let word = u32::from_be_bytes(header.data);
        (headers.icmp_type, headers.icmp_code) = (header.type_, header.code);
        headers.payload = headers.payload.saturating_sub(Icmpv4Hdr::LEN as u32);
        headers.content = match (headers.tuple.protocol, header.type_) {
            (protocol::ICMP, 8) | (protocol::ICMPV6, 128) => content::ECHO_REQUEST,
            (protocol::ICMP, 0) | (protocol::ICMPV6, 129) => content::ECHO_REPLY,
            (protocol::ICMP, 3 | 11 | 12) | (protocol::ICMPV6, 1..=4) => {
                headers.content = content::ICMP_ERROR;
                headers.ack = word;
                return self.quoted_packet(body, settings, headers);
            }
            _ => return None,
        };
        (headers.tuple.src_port, headers.tuple.dst_port) = ((word >> 16) as u16, (word >> 16) as u16);
        headers.seq = word & 0xffff;
        headers.digest = self.digest(body, headers.payload, settings);
        Some(())
    }

    #[inline(always)]
    fn quoted_packet(&mut self, start: u32, settings: &ParseSettings, headers: &mut Headers) -> Option<()> {
        headers.reporter = headers.tuple.src;
        let own = (headers.ip_id, headers.length, headers.payload, headers.ttl);
        let was_encapsulated = headers.outer.protocol != 0;
        (self.inner_layer(start, headers) && self.through_tunnel(settings, headers)).then_some(())?;
        // An error about a tunnel's outer packet counts as a reply to the flow inside.
        if !was_encapsulated {
            (headers.outer, headers.outer_is_quoted) = (headers.outer.reversed(), 1);
        }
        (headers.ip_id, headers.length, headers.payload, headers.ttl) = own;
        let transport = self.transport();
        // Only eight bytes of the transport header are sure to be quoted.
        let first = u32::from_be_bytes(*self.at(transport)?);
        let second = u32::from_be_bytes(*self.at(transport + 4)?);
        let ports = ((first >> 16) as u16, first as u16);
        let echo_id = (second >> 16) as u16;
        ((headers.tuple.src_port, headers.tuple.dst_port), headers.seq) = match headers.tuple.protocol {
            protocol::TCP => (ports, second),
            protocol::UDP => (ports, 0),
            protocol::ICMP | protocol::ICMPV6 => ((echo_id, echo_id), second & 0xffff),
            _ => return None,
        };
        headers.tuple = headers.tuple.reversed();
        Some(())
    }

    #[inline(always)]
    fn digest(&self, offset: u32, payload: u32, settings: &ParseSettings) -> u32 {
        let wanted = payload.min(DIGEST_BYTES);
        if offset + wanted > self.captured.into() {
            return 0;
        }
        // SAFETY: the masked offset plus eight bytes lies within `bytes`. Bytes past `wanted` are masked away below.
        let raw = unsafe { self.bytes.as_ptr().add(offset as usize & OFFSET_MASK).cast::<[u8; 8]>().read() };
        let kept = if wanted == DIGEST_BYTES { u64::MAX } else { (1 << (wanted * 8)) - 1 };
        let mixed = ((u64::from_le_bytes(raw) & kept) ^ settings.digest_secret).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(settings.digest_secret | 1) >> 32) as u32 | 1
    }
}
