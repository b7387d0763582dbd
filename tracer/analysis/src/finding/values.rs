//! The small values that findings and hops are made of.

use std::{fmt, net::IpAddr};

use podpath_model::{Content, Endpoint, IcmpError, IfIndex, ObjectName, Packet, Protocol, Segment};
use serde::{Serialize, Serializer};

use crate::flow::Direction;

/// An address, with its port unless the protocol has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub ip: IpAddr,
    pub port: Option<u16>,
}

impl Address {
    pub fn of(endpoint: Endpoint, protocol: Protocol) -> Self {
        Self { ip: endpoint.address, port: protocol.has_ports().then_some(endpoint.port) }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.port {
            Some(port) => Endpoint { address: self.ip, port }.fmt(f),
            None => self.ip.fmt(f),
        }
    }
}

/// An address, with the pod or Service that has it if that is known.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamedAddress {
    pub address: Address,
    pub name: Option<ObjectName>,
}

/// `10.0.2.20:8080 (shop/orders-1)`.
impl fmt::Display for NamedAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "{} ({name})", self.address),
            None => self.address.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// The fault hits all of the source's traffic.
    Any,
    Address(NamedAddress),
    /// A TARGET that the node's state has no address for.
    AsTyped(String),
}

/// As `why` takes it for a TARGET.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::AsTyped(target) => f.write_str(target),
            Self::Address(NamedAddress { address, name: None }) => address.fmt(f),
            Self::Address(NamedAddress { address, name: Some(name) }) => match address.port {
                Some(port) => write!(f, "{name}:{port}"),
                None => name.fmt(f),
            },
        }
    }
}

/// One end of a flow. It becomes text only when it is shown, since a report can list millions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Pod(ObjectName),
    Node(String),
    Unnamed(Address),
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pod(name) => name.fmt(f),
            Self::Node(name) => f.write_str(name),
            Self::Unnamed(address) => address.fmt(f),
        }
    }
}

/// A network device, with the name that it had at the time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    pub index: IfIndex,
    pub name: String,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// In JSON, each of these is the text that it displays as.
macro_rules! serialize_as_text {
    ($($kind:ty),*) => {$(
        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}
serialize_as_text!(Address, NamedAddress, Destination, Host, Device);

/// For `serialize_with`, on a type of the model.
pub(crate) fn as_text<S: Serializer>(value: &impl fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

pub(crate) fn as_text_or_null<S: Serializer>(
    value: &Option<impl fmt::Display>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    value.as_ref().map(ToString::to_string).serialize(serializer)
}

/// Into or out of a device or a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TrafficSide {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedPacket {
    pub kind: PacketKind,
    pub direction: Direction,
    /// What came back about it.
    pub answer: Option<ErrorReply>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketKind {
    Syn,
    SynAck,
    Reset,
    Tcp,
    DnsQuery,
    DnsReply,
    Udp,
    Ping,
    PingReply,
    IcmpError,
    Fragment,
    /// One of those that carry the flow between two nodes.
    Encrypted,
    Other,
}

impl PacketKind {
    pub fn of(packet: &Packet) -> Self {
        match packet.content {
            Content::Tcp(Segment { rst: true, .. }) => Self::Reset,
            Content::Tcp(Segment { syn: true, ack: None, .. }) => Self::Syn,
            Content::Tcp(Segment { syn: true, .. }) => Self::SynAck,
            Content::Tcp(_) => Self::Tcp,
            Content::Udp if packet.tuple.is_dns() => Self::DnsQuery,
            Content::Udp if packet.tuple.reversed().is_dns() => Self::DnsReply,
            Content::Udp => Self::Udp,
            Content::EchoRequest { .. } => Self::Ping,
            Content::EchoReply { .. } => Self::PingReply,
            Content::IcmpError(_) => Self::IcmpError,
            Content::Opaque => Self::Other,
            Content::Fragment { .. } => Self::Fragment,
        }
    }
}

/// A packet that says that another one failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorReply {
    Reset,
    Icmp(IcmpError),
}

impl ErrorReply {
    pub fn of(packet: &Packet) -> Self {
        match packet.content {
            Content::IcmpError(error) => Self::Icmp(error),
            _ => Self::Reset,
        }
    }
}
