//! A packet's headers as bytes again. What was not recorded, such as checksums and TCP's window and options, is filler.

use std::net::IpAddr;

use etherparse::{
    EtherType, Ethernet2Header, IpFragOffset, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header, TcpHeader, UdpHeader,
};
use podpath_model::{Content, Encapsulation, Frame, Packet, Protocol, Tunnel, Tuple};

/// A security parameter index and a sequence number. Neither was recorded, and an index of 0 would mean IKE.
const ESP_HEADER: [u8; 8] = [0, 0, 1, 0, 0, 0, 0, 1];

/// The start of a packet, and the length of all of it.
pub struct Rebuilt {
    pub bytes: Vec<u8>,
    pub length: u32,
}

impl Rebuilt {
    /// Its bytes must end with a TCP header.
    pub fn cut_after_tcp_ports(&mut self) {
        self.bytes.truncate(self.bytes.len() - TcpHeader::MIN_LEN + 4);
    }

    fn behind(mut self, header: &[u8]) -> Self {
        self.bytes.splice(..0, header.iter().copied());
        Self { length: self.length.saturating_add(header.len() as u32), ..self }
    }

    fn short_length(&self) -> u16 {
        self.length.min(65_000) as u16
    }

    fn in_udp(self, src_port: u16, dst_port: u16) -> Self {
        let header = UdpHeader {
            source_port: src_port,
            destination_port: dst_port,
            length: self.short_length() + 8,
            checksum: 0,
        };
        self.behind(&header.to_bytes())
    }

    fn in_ip(self, (src, dst): (IpAddr, IpAddr), protocol: Protocol, id: u32, ttl: u8) -> Self {
        let numbers = protocol.numbers();
        let header = match (src, dst) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => {
                let header =
                    Ipv4Header::new(self.short_length(), ttl, IpNumber(numbers[0] as u8), src.octets(), dst.octets());
                let mut header = Ipv4Header { identification: id as u16, ..header.expect("the length is capped") };
                header.header_checksum = header.calc_header_checksum();
                header.to_bytes().to_vec()
            }
            _ => {
                let [source, destination] = [src, dst].map(|address| match address {
                    IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
                    IpAddr::V6(v6) => v6.octets(),
                });
                let flow_label = Ipv6FlowLabel::try_new(id).unwrap_or_default();
                let next_header = IpNumber(numbers[numbers.len() - 1] as u8);
                Ipv6Header {
                    traffic_class: 0,
                    flow_label,
                    payload_length: self.short_length(),
                    next_header,
                    hop_limit: ttl,
                    source,
                    destination,
                }
                .to_bytes()
                .to_vec()
            }
        };
        self.behind(&header)
    }

    fn in_fragment(self, packet: &Packet, offset: u16) -> Self {
        let Tuple { protocol, src, dst } = packet.tuple;
        let in_ip = |payload: Self| payload.in_ip((src.address, dst.address), protocol, packet.ip_id, packet.ttl);
        if src.address.is_ipv4() && dst.address.is_ipv4() {
            let mut whole = in_ip(self);
            let (mut header, _) = Ipv4Header::from_slice(&whole.bytes).expect("it has just been written");
            header.dont_fragment = false;
            header.fragment_offset = IpFragOffset::try_new(offset / 8).unwrap_or_default();
            header.header_checksum = header.calc_header_checksum();
            whole.bytes = header.to_bytes().to_vec();
            return whole;
        }
        // The fragment header takes over the IPv6 header's seventh byte, which names the protocol.
        let [high, low] = (offset & !7).to_be_bytes();
        let mut whole = in_ip(self.behind(&[0, 0, high, low, 0, 0, 0, 0]));
        whole.bytes[Ipv6Header::LEN] = std::mem::replace(&mut whole.bytes[6], IpNumber::IPV6_FRAGMENTATION_HEADER.0);
        whole
    }

    fn in_ethernet(self, frame: Option<Frame>) -> Self {
        let ether_type = if self.bytes[0] >> 4 == 6 { EtherType::IPV6 } else { EtherType::IPV4 };
        let (source, destination) = frame.map(|frame| (frame.src.0, frame.dst.0)).unwrap_or_default();
        self.behind(&Ethernet2Header { source, destination, ether_type }.to_bytes())
    }

    fn in_tunnel(self, outer: Tunnel) -> Self {
        let vni = (outer.vni.unwrap_or(0) << 8).to_be_bytes();
        let payload = match outer.encapsulation {
            Encapsulation::Vxlan => self.in_ethernet(None).behind([[8, 0, 0, 0], vni].as_flattened()),
            Encapsulation::Geneve => {
                let header = [[outer.option_bytes / 4, 0, 0x65, 0x58], vni];
                self.in_ethernet(None).behind(&geneve_options(outer.option_bytes)).behind(header.as_flattened())
            }
            Encapsulation::Ipip | Encapsulation::Ipv6InIp => self,
            Encapsulation::WireGuard => self.hidden(outer).behind(&[4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
            Encapsulation::Esp | Encapsulation::EspInUdp => self.hidden(outer).behind(&ESP_HEADER),
        };
        let transport = if outer.port().is_some() { payload.in_udp(outer.src.port, outer.dst.port) } else { payload };
        transport.in_ip((outer.src.address, outer.dst.address), outer.protocol(), 0, 64)
    }

    /// The ciphertext, of which only the length is known.
    fn hidden(self, outer: Tunnel) -> Self {
        let trailer = if outer.encapsulation == Encapsulation::WireGuard { 16 } else { 26 };
        // Wireshark calls a packet malformed if it lacks even the authentication tag's worth of bytes.
        Self { bytes: vec![0; 16], length: self.length.saturating_add(trailer) }
    }
}

/// Only their length was recorded, so they are empty options of the class for experiments.
fn geneve_options(length: u8) -> Vec<u8> {
    [0xff, 0xff, 0, 0].repeat(usize::from(length / 4))
}

pub fn rebuild(packet: &Packet, frame: Option<Frame>) -> Rebuilt {
    let Packet { tuple, content, ip_id, ttl, payload, tunnel, .. } = *packet;
    let inner = match content {
        Content::IcmpError(error) => {
            let asked = tuple.reversed();
            let kind = match asked.protocol {
                Protocol::Tcp => Content::Tcp(Default::default()),
                Protocol::Udp => Content::Udp,
                Protocol::Icmp => Content::EchoRequest { seq: 0 },
                Protocol::Ipip | Protocol::Ipv6InIp | Protocol::Esp => Content::Opaque,
            };
            let mut quote =
                transport(asked, kind, 0).in_ip((asked.src.address, asked.dst.address), asked.protocol, 0, 64);
            if let Some(outer) = tunnel.filter(|outer| outer.is_quoted) {
                quote = quote.in_tunnel(Tunnel { src: outer.dst, dst: outer.src, ..outer });
            }
            let to = if packet.rejects_tunnel() { packet.wire_ends().1 } else { tuple.dst.address };
            quote.behind([[error.kind, error.code, 0, 0], error.info.to_be_bytes()].as_flattened()).in_ip(
                (error.reporter, to),
                Protocol::Icmp,
                ip_id,
                ttl,
            )
        }
        Content::Fragment { offset } => transport(tuple, content, payload).in_fragment(packet, offset),
        _ => {
            transport(tuple, content, payload).in_ip((tuple.src.address, tuple.dst.address), tuple.protocol, ip_id, ttl)
        }
    };
    tunnel.into_iter().filter(|outer| !outer.is_quoted).fold(inner, Rebuilt::in_tunnel).in_ethernet(frame)
}

fn transport(Tuple { src, dst, .. }: Tuple, content: Content, payload: u32) -> Rebuilt {
    let data = Rebuilt { bytes: Vec::new(), length: payload };
    let echo = |[v4, v6]: [u8; 2], seq: u16| {
        [[if src.address.is_ipv4() { v4 } else { v6 }, 0], [0, 0], src.port.to_be_bytes(), seq.to_be_bytes()].concat()
    };
    match content {
        Content::Tcp(segment) => {
            let mut header = TcpHeader::new(src.port, dst.port, segment.seq, u16::MAX);
            (header.syn, header.fin, header.rst) = (segment.syn, segment.fin, segment.rst);
            (header.ack, header.acknowledgment_number) = (segment.ack.is_some(), segment.ack.unwrap_or(0));
            data.behind(&header.to_bytes())
        }
        Content::EchoRequest { seq } => data.behind(&echo([8, 128], seq)),
        Content::EchoReply { seq } => data.behind(&echo([0, 129], seq)),
        Content::Opaque => data.behind(&ESP_HEADER),
        Content::Fragment { .. } => data,
        Content::Udp | Content::IcmpError(_) => data.in_udp(src.port, dst.port),
    }
}
