//! Reads just enough of an ordinary TCP or UDP packet to count it, in place and at fixed offsets.
//!
//! Anything else is left to [`parse`](crate::parse), and a property test holds the two to the same results.

use bytemuck::Zeroable;

use crate::{
    headers::{Address, Headers, content, protocol, tcp},
    parse::{IPSEC_PORT, ParseSettings},
};

const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;

enum Family {
    V4,
    V6,
}

/// A packet from its IP header on.
pub trait Words {
    /// The words at this byte offset, as they lie in memory. `None` if the packet is not at hand that far.
    fn at<const N: usize>(&self, offset: usize) -> Option<[u32; N]>;
}

/// Has only the tuple, the lengths, the IP id, the content and TCP's fields. VXLAN is looked through.
#[inline(always)]
pub fn glance(packet: &impl Words, settings: &ParseSettings) -> Option<Headers> {
    let mut headers = Headers::zeroed();
    // Each branch has its own copy of what follows, so that every offset is a constant. Old verifiers need that.
    match network_layer(packet, 0, &mut headers)? {
        Family::V4 => outer_transport_layer(packet, IPV4_HEADER, settings, &mut headers)?,
        Family::V6 => outer_transport_layer(packet, IPV6_HEADER, settings, &mut headers)?,
    }
    (!headers.tuple.dst.is_group()).then_some(headers)
}

#[inline(always)]
fn network_layer(packet: &impl Words, start: usize, headers: &mut Headers) -> Option<Family> {
    const IPV4_WITHOUT_OPTIONS: u32 = 0x45;
    const MORE_FRAGMENTS_AND_OFFSET: u32 = 0x3fff;

    let [first, second, third, src, dst] = packet.at(start)?;
    let [first, second, third] = [first, second, third].map(u32::from_be);
    let family = if first >> 24 == IPV4_WITHOUT_OPTIONS && second & MORE_FRAGMENTS_AND_OFFSET == 0 {
        (headers.tuple.src, headers.tuple.dst) = (Address::of_v4_word(src), Address::of_v4_word(dst));
        (headers.tuple.protocol, headers.length) = (third >> 16 & 0xff, first & 0xffff);
        (headers.payload, headers.ip_id) = (headers.length.saturating_sub(IPV4_HEADER as u32), second >> 16);
        Family::V4
    } else if first >> 28 == 6 {
        [headers.tuple.src, headers.tuple.dst] = [packet.at(start + 8)?, packet.at(start + 24)?].map(Address::of_words);
        (headers.tuple.protocol, headers.payload) = (second >> 8 & 0xff, second >> 16);
        (headers.length, headers.ip_id) = (headers.payload + IPV6_HEADER as u32, first & 0xf_ffff);
        Family::V6
    } else {
        return None;
    };
    // A GSO packet that is too long for its length field has 0 there.
    (headers.payload > 0).then_some(family)
}

#[inline(always)]
fn outer_transport_layer(
    packet: &impl Words,
    start: usize,
    settings: &ParseSettings,
    headers: &mut Headers,
) -> Option<()> {
    const HAS_VNI: u32 = 0x0800_0000;
    /// The UDP, VXLAN and Ethernet headers.
    const VXLAN_HEADERS: usize = 30;

    let [ports] = packet.at(start)?.map(u32::from_be);
    let port = ports as u16;
    if headers.tuple.protocol != protocol::UDP || !(settings.is_vxlan_port(port) || settings.is_geneve_port(port)) {
        return transport_layer(packet, start, settings, headers);
    }
    let [flags, _, _, _, _, ether_type] = packet.at(start + 8)?.map(u32::from_be);
    if settings.is_geneve_port(port) || flags & HAS_VNI == 0 || !matches!(ether_type >> 16, 0x0800 | 0x86dd) {
        return None;
    }
    let inner = start + VXLAN_HEADERS;
    match network_layer(packet, inner, headers)? {
        Family::V4 => transport_layer(packet, inner + IPV4_HEADER, settings, headers),
        Family::V6 => transport_layer(packet, inner + IPV6_HEADER, settings, headers),
    }
}

#[inline(always)]
fn transport_layer(packet: &impl Words, start: usize, settings: &ParseSettings, headers: &mut Headers) -> Option<()> {
    let [ports, seq] = packet.at(start)?.map(u32::from_be);
    let (src_port, dst_port) = ((ports >> 16) as u16, ports as u16);
    (headers.tuple.src_port, headers.tuple.dst_port) = (src_port, dst_port);
    let header_length = match headers.tuple.protocol {
        protocol::TCP => {
            let [ack, control, _] = packet.at(start + 8)?.map(u32::from_be);
            (headers.content, headers.seq, headers.ack) = (content::TCP, seq, ack);
            headers.tcp_flags = (control >> 16) as u8 & (tcp::FIN | tcp::SYN | tcp::RST | tcp::ACK);
            headers.has_zero_window = (control as u16 == 0).into();
            (control >> 28) * 4
        }
        // Ciphertext is noted packet by packet.
        protocol::UDP if src_port != IPSEC_PORT && dst_port != IPSEC_PORT => {
            if settings.has_wireguard != 0 && matches!(packet.at(start + 8)?.map(u32::from_le), [1..=4]) {
                return None;
            }
            headers.content = content::UDP;
            8
        }
        _ => return None,
    };
    headers.payload = headers.payload.saturating_sub(header_length);
    Some(())
}
