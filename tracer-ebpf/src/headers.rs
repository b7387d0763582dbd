//! A packet's headers, reduced to what identifies it and its flow.

use core::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

/// IP protocol numbers.
pub mod protocol {
    pub const ICMP: u32 = 1;
    pub const IPIP: u32 = 4;
    pub const TCP: u32 = 6;
    pub const UDP: u32 = 17;
    pub const IPV6: u32 = 41;
    /// IPv6's fragment header. It stands for any fragment but the first, in IPv4 too.
    pub const FRAGMENT: u32 = 44;
    pub const ESP: u32 = 50;
    pub const ICMPV6: u32 = 58;
}

/// Values of [`Headers::encapsulation`] and [`Headers::ciphertext`].
pub mod encapsulation {
    pub const VXLAN: u8 = 1;
    pub const GENEVE: u8 = 2;
    /// IPv4 or IPv6 directly inside IP.
    pub const IP: u8 = 3;
    pub const WIREGUARD: u8 = 4;
    /// By itself, or in UDP.
    pub const ESP: u8 = 5;
}

/// Bits of [`Headers::tcp_flags`].
pub mod tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
}

/// Values of [`Headers::content`].
pub mod content {
    pub const TCP: u8 = 1;
    pub const UDP: u8 = 2;
    pub const ECHO_REQUEST: u8 = 3;
    pub const ECHO_REPLY: u8 = 4;
    pub const ICMP_ERROR: u8 = 5;
    /// Its protocol and ports are those of the first fragment, and are not in the packet.
    pub const LATER_FRAGMENT: u8 = 6;
    pub const ESP: u8 = 7;
}

/// An IPv6 or IPv4-mapped address in network order. It is held as words because BPF has no `memcmp`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Eq, Pod, Zeroable)]
pub struct Address([u64; 2]);

impl Address {
    #[inline(always)]
    pub fn v4([a, b, c, d]: [u8; 4]) -> Self {
        Self([0, u64::from_ne_bytes([0, 0, 0xff, 0xff, a, b, c, d])])
    }

    #[inline(always)]
    pub fn v6(octets: [u8; 16]) -> Self {
        Self(bytemuck::cast(octets))
    }

    /// From the address as a little-endian machine loads it, which is the only kind that podpath is built for.
    #[inline(always)]
    pub fn of_v4_word(word: u32) -> Self {
        Self([0, u64::from(word) << 32 | 0xffff_0000])
    }

    #[inline(always)]
    pub fn of_words(words: [u32; 4]) -> Self {
        let [a, b, c, d] = words.map(u64::from);
        Self([b << 32 | a, d << 32 | c])
    }

    #[inline(always)]
    fn as_v4(self) -> Option<u32> {
        let low = u64::from_be(self.0[1]);
        (self.0[0] == 0 && low >> 32 == 0xffff).then_some(low as u32)
    }

    /// Multicast, or the all-ones broadcast.
    #[inline(always)]
    pub fn is_group(self) -> bool {
        match self.as_v4() {
            Some(v4) => v4 >> 28 == 0xe || v4 == u32::MAX,
            None => u64::from_be(self.0[0]) >> 56 == 0xff,
        }
    }

    #[inline(always)]
    pub fn is_loopback(self) -> bool {
        match self.as_v4() {
            Some(v4) => v4 >> 24 == 127,
            None => self.0[0] == 0 && u64::from_be(self.0[1]) == 1,
        }
    }
}

impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (self.0[0] ^ other.0[0]) | (self.0[1] ^ other.0[1]) == 0
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::v4(v4.octets()),
            IpAddr::V6(v6) => Self::v6(v6.octets()),
        }
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address.0)).to_canonical()
    }
}

/// Ports are in host order. An ICMP echo has its identifier as both ports. Protocol 0 means "no tuple".
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Tuple {
    pub src: Address,
    pub dst: Address,
    pub src_port: u16,
    pub dst_port: u16,
    pub protocol: u32,
}

impl Tuple {
    /// The source and the destination.
    #[inline(always)]
    pub fn addresses(&self) -> &[Address; 2] {
        // SAFETY: they are its first two fields.
        unsafe { &*core::ptr::from_ref(self).cast() }
    }

    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self { src: self.dst, dst: self.src, src_port: self.dst_port, dst_port: self.src_port, protocol: self.protocol }
    }
}

/// The innermost packet. An ICMP error gets the reversed tuple of the packet it quotes, so it counts as a reply.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Headers {
    pub tuple: Tuple,
    /// The tunnel's packet around it, if any.
    pub outer: Tuple,
    /// Who sent an ICMP error.
    pub reporter: Address,
    pub vni: u32,
    /// The IPv4 identification or the IPv6 flow label.
    pub ip_id: u32,
    /// TCP's or an echo's sequence number. For an ICMP error, that of the quoted packet. For a later fragment, its
    /// offset.
    pub seq: u32,
    /// TCP's acknowledgement. For an ICMP error, its second word, which may hold an MTU.
    pub ack: u32,
    /// Bytes from the IP header on.
    pub length: u32,
    /// Bytes after the transport header.
    pub payload: u32,
    /// Tells UDP and echo packets apart: a hash of the first payload bytes, keyed with a secret that is never stored.
    /// It is 0 if those bytes were not captured.
    pub digest: u32,
    pub content: u8,
    pub tcp_flags: u8,
    pub ttl: u8,
    pub icmp_type: u8,
    pub icmp_code: u8,
    /// Whether `outer` comes from the packet that an ICMP error quotes. It is then reversed, like `tuple`.
    pub outer_is_quoted: u8,
    /// How `outer` carries it.
    pub encapsulation: u8,
    /// The length of Geneve's options.
    pub option_bytes: u8,
    /// What the fragments of one packet have in common, and never 0 for them. It is 0 for a whole packet.
    pub fragment_id: u32,
    /// The kind of encrypted packet that it looks like, or 0.
    pub ciphertext: u8,
    /// Whether TCP's receive window is zero.
    pub has_zero_window: u8,
    pub padding: [u8; 6],
}

impl Headers {
    /// Whether it may be a DNS query or reply. Behind a Service, CoreDNS also listens on 1053 and 5353.
    #[inline(always)]
    pub fn may_be_dns(&self) -> bool {
        /// A header and a question about the root.
        const SHORTEST_MESSAGE: u32 = 17;
        let is_dns_port = |port| matches!(port, 53 | 1053 | 5353);
        self.content == content::UDP
            && (is_dns_port(self.tuple.src_port) || is_dns_port(self.tuple.dst_port))
            && self.payload >= SHORTEST_MESSAGE
    }

    /// A hash of the fields that NAT, forwarding and tunnels leave alone.
    #[inline(always)]
    pub fn fingerprint(&self) -> u32 {
        (self.ip_id << 8 | u32::from(self.content)) ^ self.seq.wrapping_mul(0x9e37_79b1) ^ self.ack.rotate_left(13)
    }
}
