//! Packets of any size on an open TCP connection that give the application nothing.
//!
//! Each ends just before the connection's first byte. The peer's kernel takes it for an old duplicate, discards it and
//! acknowledges.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr},
};

use etherparse::{IpHeaders, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header, PacketBuilder};
use nix::libc;
use podpath_model::{Exemption, Handshake, IcmpError};
use socket2::{Socket, Type};

use super::sockets;

const TTL: u8 = 64;
/// The peer ignores the window of an old segment.
const WINDOW: u16 = 512;

pub struct Segments {
    handshake: Handshake,
    /// It only sends, so it gets no copies of the pod's own traffic.
    socket: Socket,
    /// TCP ignores an ICMP error about data that it has not sent, so those are read here.
    errors: Option<Socket>,
}

impl Segments {
    pub fn new(handshake: Handshake, exemption: Option<Exemption>) -> io::Result<Self> {
        let socket = sockets::open(handshake.tuple.dst.address, Type::RAW, Some(libc::IPPROTO_RAW.into()), exemption)?;
        // Routing rules may go by the source.
        socket.bind(&SocketAddr::new(handshake.tuple.src.address, 0).into())?;
        Ok(Self { handshake, socket, errors: None })
    }

    pub fn send(&self, payload_length: u32) -> io::Result<()> {
        let packet = old_segment(self.handshake, payload_length).map_err(io::Error::other)?;
        self.socket.send_to(&packet, &SocketAddr::new(self.handshake.tuple.dst.address, 0).into()).map(drop)
    }

    pub fn listen_for_errors(&mut self) -> io::Result<()> {
        if self.errors.is_none() {
            self.errors = Some(sockets::icmp(self.handshake.tuple.dst.address)?);
        }
        Ok(())
    }

    /// The MTU that an ICMP error about this connection has asked for since the last call.
    pub fn asked_mtu(&mut self) -> Option<u32> {
        let mut packet = [0; 256];
        loop {
            let length = self.errors.as_mut()?.read(&mut packet).ok()?;
            if let Some(mtu) = mtu_in(self.handshake, &packet[..length]) {
                return Some(mtu);
            }
        }
    }
}

fn old_segment(Handshake { tuple, seq, ack, flow_label }: Handshake, payload_length: u32) -> anyhow::Result<Vec<u8>> {
    let header = match (tuple.src.address, tuple.dst.address) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => {
            let header = Ipv4Header::new(0, TTL, IpNumber::TCP, src.octets(), dst.octets())?;
            let header = Ipv4Header { identification: sockets::random_id(), dont_fragment: true, ..header };
            IpHeaders::Ipv4(header, Default::default())
        }
        (IpAddr::V6(src), IpAddr::V6(dst)) => {
            let header = Ipv6Header {
                flow_label: Ipv6FlowLabel::try_new(flow_label)?,
                hop_limit: TTL,
                source: src.octets(),
                destination: dst.octets(),
                ..Ipv6Header::default()
            };
            IpHeaders::Ipv6(header, Default::default())
        }
        _ => anyhow::bail!("the connection's ends are of different address families"),
    };
    let builder =
        PacketBuilder::ip(header).tcp(tuple.src.port, tuple.dst.port, seq.wrapping_sub(payload_length), WINDOW);
    let mut packet = Vec::new();
    builder.ack(ack).write(&mut packet, &vec![0; payload_length as usize])?;
    Ok(packet)
}

fn mtu_in(Handshake { tuple, .. }: Handshake, packet: &[u8]) -> Option<u32> {
    let (&[kind, code, _, _, a, b, c, d], quoted) =
        sockets::icmp_message(tuple.dst.address, packet)?.split_first_chunk()?;
    let ports = [tuple.src.port.to_be_bytes(), tuple.dst.port.to_be_bytes()].concat();
    let error = IcmpError { reporter: tuple.dst.address, kind, code, info: u32::from_be_bytes([a, b, c, d]) };
    error.mtu().filter(|_| sockets::after_ip_header(quoted).is_some_and(|segment| segment.starts_with(&ports)))
}

#[cfg(test)]
mod tests {
    use etherparse::{SlicedPacket, TransportSlice};
    use podpath_model::{Endpoint, Protocol, Tuple, testing::ip};
    use proptest::prelude::*;

    use super::*;

    fn handshake(is_ipv6: bool, seq: u32) -> Handshake {
        let end = |port| Endpoint { address: ip(if is_ipv6 { "fd00::1" } else { "10.0.0.1" }), port };
        Handshake {
            tuple: Tuple { protocol: Protocol::Tcp, src: end(40_000), dst: end(80) },
            seq,
            ack: 7,
            flow_label: 9,
        }
    }

    proptest! {
        #![proptest_config(podpath_model::seeded!())]

        #[test]
        fn no_byte_of_a_segment_is_new_to_the_peer(is_ipv6: bool, seq: u32, length in 1..9000_u32) {
            let packet = old_segment(handshake(is_ipv6, seq), length).unwrap();
            let Some(TransportSlice::Tcp(tcp)) = SlicedPacket::from_ip(&packet)?.transport else { panic!("it is TCP") };
            prop_assert_eq!(tcp.sequence_number().wrapping_add(tcp.payload().len() as u32), seq);
            prop_assert!(tcp.ack() && !tcp.syn() && !tcp.fin() && !tcp.rst());
        }

        #[test]
        fn only_an_error_about_the_connection_gives_an_mtu(is_ipv6: bool, noise: Vec<u8>) {
            let own = handshake(is_ipv6, 1);
            let other = Handshake { tuple: own.tuple.reversed(), ..own };
            let head: &[u8] = if is_ipv6 { &[2, 0, 0, 0, 0, 0, 5, 20] } else { &[3, 4, 0, 0, 0, 0, 5, 20] };
            let outer: &[u8] = if is_ipv6 { &[] } else { &[0x45; 20] };
            let error = [outer, head, &old_segment(own, 8).unwrap()].concat();
            prop_assert_eq!([mtu_in(own, &error), mtu_in(other, &error), mtu_in(own, &noise)], [Some(1300), None, None]);
        }
    }
}
