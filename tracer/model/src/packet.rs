//! A packet's headers.

use std::{
    fmt,
    hash::{Hash, Hasher},
    net::{IpAddr, SocketAddr},
};

use serde::Serialize;

use super::Tunnel;

/// IPv6 needs every link to carry packets of this length, so few paths carry less.
pub const NEARLY_ALWAYS_FITS: u32 = 1280;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    /// ICMP or ICMPv6.
    Icmp,
    /// IPv4 inside IP. Only a tunnel's outer packet has it.
    Ipip,
    /// IPv6 inside IP. Only a tunnel's outer packet has it.
    #[serde(rename = "ipv6")]
    Ipv6InIp,
    Esp,
}

impl Protocol {
    pub fn from_number(number: u32) -> Option<Self> {
        let all = [Self::Tcp, Self::Udp, Self::Icmp, Self::Ipip, Self::Ipv6InIp, Self::Esp];
        all.into_iter().find(|protocol| protocol.numbers().contains(&number))
    }

    pub fn numbers(self) -> &'static [u32] {
        match self {
            Self::Tcp => &[6],
            Self::Udp => &[17],
            Self::Icmp => &[1, 58],
            Self::Ipip => &[4],
            Self::Ipv6InIp => &[41],
            Self::Esp => &[50],
        }
    }

    pub fn has_ports(self) -> bool {
        matches!(self, Self::Tcp | Self::Udp)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Icmp => "ICMP",
            Self::Ipip => "IPIP",
            Self::Ipv6InIp => "IPv6-in-IP",
            Self::Esp => "ESP",
        })
    }
}

/// For ICMP, the port is the echo identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: IpAddr,
    pub port: u16,
}

impl Endpoint {
    /// With its port, unless the protocol has none.
    pub fn label(self, protocol: Protocol) -> String {
        if protocol.has_ports() { self.to_string() } else { self.address.to_string() }
    }
}

/// In few writes, since flows are looked up by their ends several times for every packet.
impl Hash for Endpoint {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self.address {
            IpAddr::V4(v4) => hasher.write_u64(u64::from(v4.to_bits()) << 16 | u64::from(self.port)),
            IpAddr::V6(v6) => (v6.to_bits(), self.port).hash(hasher),
        }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { address: address.ip(), port: address.port() }
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint.address, endpoint.port)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tuple {
    pub protocol: Protocol,
    pub src: Endpoint,
    pub dst: Endpoint,
}

impl Tuple {
    /// DNS queries are the only UDP packets that are known to need a reply.
    pub fn is_dns(self) -> bool {
        self.protocol == Protocol::Udp && self.dst.port == 53
    }

    pub fn reversed(self) -> Self {
        Self { src: self.dst, dst: self.src, ..self }
    }
}

impl fmt::Display for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} -> {}", self.src.label(self.protocol), self.dst.label(self.protocol))
    }
}

/// The innermost packet. An ICMP error has the reversed tuple of the packet it is about, so it reads as a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub tuple: Tuple,
    pub content: Content,
    /// The IPv4 identification or the IPv6 flow label.
    pub ip_id: u32,
    pub ttl: u8,
    /// Bytes from the IP header on.
    pub length: u32,
    /// Bytes after the transport header.
    pub payload: u32,
    /// The payload of each packet that an offload cuts it into, or merged it from; else 0.
    pub segment_size: u16,
    /// Equal for equal datagrams within one trace; it cannot be turned back into their bytes.
    pub digest: Option<u32>,
    pub tunnel: Option<Tunnel>,
}

impl Packet {
    /// The source in the IP header.
    pub fn sender(&self) -> IpAddr {
        match self.content {
            Content::IcmpError(error) => error.reporter,
            _ => self.tuple.src.address,
        }
    }

    /// Its size on the wire, from the outermost IP header on.
    pub fn wire_length(&self) -> u32 {
        let cut = if self.segment_size == 0 { 0 } else { self.payload.saturating_sub(self.segment_size.into()) };
        self.length.saturating_sub(cut).saturating_add(self.tunnel.map_or(0, Tunnel::overhead))
    }

    /// The source and the destination in its outermost IP header.
    pub fn wire_ends(&self) -> (IpAddr, IpAddr) {
        match self.tunnel {
            Some(outer) if !outer.is_quoted => (outer.src.address, outer.dst.address),
            outer => (self.sender(), outer.map_or(self.tuple.dst, |outer| outer.dst).address),
        }
    }

    /// Whether it is an ICMP error about a tunnel's outer packet.
    pub fn rejects_tunnel(&self) -> bool {
        self.tunnel.is_some_and(|tunnel| tunnel.is_quoted)
    }

    pub fn segment(&self) -> Option<Segment> {
        match self.content {
            Content::Tcp(segment) => Some(segment),
            _ => None,
        }
    }

    /// The acknowledgement that would cover this TCP segment.
    pub fn seq_end(&self) -> Option<u32> {
        let segment = self.segment()?;
        Some(segment.seq.wrapping_add(self.payload).wrapping_add(u32::from(segment.syn) + u32::from(segment.fin)))
    }

    /// Whether it carries the first byte of another TCP segment.
    pub fn resends(&self, other: &Self) -> bool {
        self.segment().zip(other.segment()).is_some_and(|(own, other)| other.seq.wrapping_sub(own.seq) < self.payload)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Tcp(Segment),
    Udp,
    EchoRequest {
        seq: u16,
    },
    EchoReply {
        seq: u16,
    },
    IcmpError(IcmpError),
    /// Its protocol has no header that podpath reads, as with ESP.
    Opaque,
    /// An IP fragment other than the first, which starts at this byte. It has the first one's tuple.
    Fragment {
        offset: u16,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Segment {
    pub seq: u32,
    pub ack: Option<u32>,
    pub syn: bool,
    pub fin: bool,
    pub rst: bool,
}

impl Segment {
    /// The first packet of a connection.
    pub fn opens(self) -> bool {
        self.syn && self.ack.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IcmpError {
    pub reporter: IpAddr,
    pub kind: u8,
    pub code: u8,
    /// The header's second word.
    pub info: u32,
}

impl IcmpError {
    pub fn is_port_unreachable(self) -> bool {
        matches!((self.reporter.is_ipv4(), self.kind, self.code), (true, 3, 3) | (false, 1, 4))
    }

    /// The size it asks for, if it is part of path MTU discovery.
    pub fn mtu(self) -> Option<u32> {
        match (self.reporter.is_ipv4(), self.kind, self.code) {
            (true, 3, 4) => Some(self.info & 0xffff),
            (false, 2, _) => Some(self.info),
            _ => None,
        }
    }
}
