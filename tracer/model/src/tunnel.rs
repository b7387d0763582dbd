//! The outer packet that carries another one between two nodes.

use std::fmt;

use serde::Serialize;

use super::{Endpoint, Protocol, Tuple};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Encapsulation {
    Vxlan,
    Geneve,
    /// IPv4 directly inside IPv4 or IPv6.
    Ipip,
    /// IPv6 directly inside IPv4 or IPv6.
    Ipv6InIp,
    #[serde(rename = "wireguard")]
    WireGuard,
    Esp,
    /// As IPsec sends it through NAT.
    EspInUdp,
}

impl Encapsulation {
    /// That of the outer packet, which is what a firewall has to allow.
    pub fn protocol(self) -> Protocol {
        match self {
            Self::Vxlan | Self::Geneve | Self::WireGuard | Self::EspInUdp => Protocol::Udp,
            Self::Ipip => Protocol::Ipip,
            Self::Ipv6InIp => Protocol::Ipv6InIp,
            Self::Esp => Protocol::Esp,
        }
    }

    pub fn is_encrypted(self) -> bool {
        matches!(self, Self::WireGuard | Self::Esp | Self::EspInUdp)
    }

    /// The bytes that it adds over IPv4, without options or padding. ESP's are those of AES-GCM in tunnel mode.
    pub fn overhead(self) -> u32 {
        match self {
            Self::Vxlan | Self::Geneve => 50,
            Self::Ipip | Self::Ipv6InIp => 20,
            Self::WireGuard => 60,
            Self::Esp => 54,
            Self::EspInUdp => 62,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Vxlan => "VXLAN",
            Self::Geneve => "Geneve",
            Self::Ipip => "IPIP",
            Self::Ipv6InIp => "IPv6-in-IP",
            Self::WireGuard => "WireGuard",
            Self::Esp | Self::EspInUdp => "IPsec",
        }
    }
}

impl fmt::Display for Encapsulation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The packet around another. Its ports are 0 if its protocol has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tunnel {
    pub src: Endpoint,
    pub dst: Endpoint,
    /// VXLAN's or Geneve's.
    pub vni: Option<u32>,
    /// It is not around the packet but quoted in it, and reversed like the tuple.
    pub is_quoted: bool,
    pub encapsulation: Encapsulation,
    /// The length of Geneve's options.
    pub option_bytes: u8,
}

impl Tunnel {
    pub fn new(encapsulation: Encapsulation, src: Endpoint, dst: Endpoint) -> Self {
        Self { src, dst, vni: None, is_quoted: false, encapsulation, option_bytes: 0 }
    }

    pub fn protocol(self) -> Protocol {
        self.encapsulation.protocol()
    }

    pub fn tuple(self) -> Tuple {
        Tuple { protocol: self.protocol(), src: self.src, dst: self.dst }
    }

    /// The destination port, if its protocol has ports.
    pub fn port(self) -> Option<u16> {
        self.protocol().has_ports().then_some(self.dst.port)
    }

    /// The destination, with its port if it has one.
    pub fn dst_label(self) -> String {
        self.dst.label(self.protocol())
    }

    /// The bytes that it adds to the packet inside.
    pub fn overhead(self) -> u32 {
        let longer_header = if self.src.address.is_ipv6() { 20 } else { 0 };
        self.encapsulation.overhead() + longer_header + u32::from(self.option_bytes)
    }
}
