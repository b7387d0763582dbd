//! Random packets, each as bytes for the kernel and as an event for podpath.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use etherparse::PacketBuilder;
use fastrand::Rng;
use podpath_model::{
    Content, IfIndex, NetfilterHook, Netns, PacketEvent, Point, Protocol, Segment, Tuple, connection_state, testing,
};

use crate::{
    network::{HOSTS, IN_DEVICES, LOCAL_SUBNET, OUT_DEVICES, REMOTE_SUBNET, UNTRACKED_TTL},
    ruleset::{MARKS, Site, pick},
};

/// 255 and 256 are in the wrong order if their bytes are swapped.
pub const DESTINATION_PORTS: [u16; 6] = [53, 80, 255, 256, 443, 8080];
/// Each packet adds its number to one of these, so that no two belong to one connection.
pub const SOURCE_PORTS: [u16; 3] = [1000, 32768, 60000];

#[derive(Clone, Copy, Debug)]
pub struct TestPacket {
    pub src: SocketAddr,
    pub dst: SocketAddr,
    protocol: Protocol,
    /// What conntrack will make of it.
    pub state: u32,
    pub mark: u32,
    /// `None` if a local socket sends it.
    pub in_device: Option<&'static str>,
    /// `None` if it is for a local address.
    out_device: Option<&'static str>,
}

impl TestPacket {
    pub fn random(random: &mut Rng, site: Site, number: u16) -> Self {
        let (is_from_here, is_for_here) = match site.hook {
            NetfilterHook::PREROUTING => (false, random.bool()),
            NetfilterHook::INPUT => (false, true),
            NetfilterHook::FORWARD => (false, false),
            NetfilterHook::OUTPUT => (true, false),
            _ => (random.bool(), false),
        };
        let (out_device, routed_subnet) = pick(random, &OUT_DEVICES);
        let src = site.address(if is_from_here { LOCAL_SUBNET } else { REMOTE_SUBNET }, pick(random, &HOSTS));
        let dst = site.address(if is_for_here { LOCAL_SUBNET } else { routed_subnet }, pick(random, &HOSTS));
        // In the hooks where NOTRACK acts, podpath cannot tell which chains come before it.
        let can_be_untracked = !NetfilterHook::ip(site.hook).precedes_routing();
        let kinds = [
            (Protocol::Tcp, connection_state::NEW),
            (Protocol::Tcp, connection_state::NEW),
            (Protocol::Tcp, connection_state::INVALID),
            (Protocol::Udp, connection_state::NEW),
            (Protocol::Udp, connection_state::ESTABLISHED),
            (Protocol::Udp, if can_be_untracked { connection_state::UNTRACKED } else { connection_state::NEW }),
            (Protocol::Icmp, connection_state::NEW),
        ];
        let (protocol, state) = pick(random, &kinds);
        Self {
            src: SocketAddr::new(src, pick(random, &SOURCE_PORTS) + number),
            dst: SocketAddr::new(dst, pick(random, &DESTINATION_PORTS)),
            protocol,
            state,
            mark: if random.bool() { 0 } else { pick(random, &MARKS) },
            in_device: (!is_from_here).then(|| pick(random, &IN_DEVICES)),
            out_device: (!is_for_here).then_some(out_device),
        }
    }

    /// Once this has been sent, conntrack takes the packet for the reply of an established connection.
    pub fn earlier_request(&self) -> Self {
        Self { src: self.dst, dst: self.src, in_device: None, ..*self }
    }

    /// A SYN-ACK that answers no SYN is what conntrack calls invalid.
    fn segment(&self) -> Segment {
        Segment { syn: true, ack: (self.state == connection_state::INVALID).then_some(1), ..Segment::default() }
    }

    /// From the IP header on.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        let ttl = if self.state == connection_state::UNTRACKED { UNTRACKED_TTL } else { 64 };
        let ip = match (self.src.ip(), self.dst.ip()) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => PacketBuilder::ipv4(src.octets(), dst.octets(), ttl),
            (IpAddr::V6(src), IpAddr::V6(dst)) => PacketBuilder::ipv6(src.octets(), dst.octets(), ttl),
            _ => unreachable!("both addresses come from one site"),
        };
        let (src_port, dst_port) = (self.src.port(), self.dst.port());
        let mut bytes = Vec::new();
        match (self.protocol, self.segment().ack) {
            (Protocol::Tcp, None) => ip.tcp(src_port, dst_port, 0, 1000).syn().write(&mut bytes, &[])?,
            (Protocol::Tcp, Some(ack)) => ip.tcp(src_port, dst_port, 0, 1000).syn().ack(ack).write(&mut bytes, &[])?,
            (Protocol::Udp, _) => ip.udp(src_port, dst_port).write(&mut bytes, &[])?,
            _ if self.dst.is_ipv4() => ip.icmpv4_echo_request(src_port, 1).write(&mut bytes, &[])?,
            _ => ip.icmpv6_echo_request(src_port, 1).write(&mut bytes, &[])?,
        }
        Ok(bytes)
    }

    /// What podpath's probes report for it at the site's hook.
    pub fn event(&self, netns: &Netns, site: Site, point: Point, mark: u32) -> PacketEvent {
        let index = |name: &str| netns.links.iter().find(|link| link.name == name).map(|link| link.index);
        let content = match self.protocol {
            Protocol::Tcp => Content::Tcp(self.segment()),
            Protocol::Udp => Content::Udp,
            _ => Content::EchoRequest { seq: 1 },
        };
        let tuple = Tuple { protocol: self.protocol, src: self.src.into(), dst: self.dst.into() };
        let routed_to = self.out_device.map_or(Some(IfIndex::LOOPBACK), index);
        PacketEvent {
            connection_state: self.state,
            ingress: self.in_device.and_then(index),
            routed_to: routed_to.filter(|_| site.hook != NetfilterHook::PREROUTING),
            mark,
            ..testing::event(netns.id, 0, point, testing::packet(tuple, content, 0))
        }
    }
}
