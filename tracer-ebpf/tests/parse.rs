//! The kernel programs' parser, against packets built by an independent library.

use std::net::IpAddr;

use bytemuck::Zeroable;
use etherparse::{
    EtherType, Icmpv4Type, Icmpv6Type, IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6Header, Ipv6RawExtHeader,
    PacketBuilder, PacketBuilderStep, icmpv4, icmpv6,
};
use podpath_ebpf::{
    glance::{Words, glance},
    headers::{Headers, Tuple, content, encapsulation, protocol, tcp},
    parse::{ParseSettings, SNAP_LENGTH, Snap},
};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};

const VXLAN_PORT: u16 = 8472;
const GENEVE_PORT: u16 = 6081;
const SETTINGS: ParseSettings = ParseSettings {
    digest_secret: 0x1234_5678_9abc,
    vxlan_ports: [VXLAN_PORT, 0, 0, 0],
    geneve_ports: [GENEVE_PORT, 0],
    has_wireguard: 1,
};

#[derive(Clone, Copy, Debug)]
enum Tunnel {
    Vxlan,
    Geneve { option_words: u8 },
    Ip,
}

/// With as many Geneve options as always fit in the snap length.
fn tunnels(max_option_words: u8) -> impl Strategy<Value = Tunnel> {
    let geneve = (0..=max_option_words).prop_map(|option_words| Tunnel::Geneve { option_words });
    prop_oneof![Just(Tunnel::Vxlan), geneve, Just(Tunnel::Ip)]
}

/// `leftovers` is what the scratch space held before.
fn parse(packet: &[u8], leftovers: u8) -> Option<Headers> {
    let (mut snap, mut headers) = (Snap::zeroed(), Headers::zeroed());
    let captured = packet.len().min(SNAP_LENGTH);
    snap.bytes.fill(leftovers);
    snap.bytes[..captured].copy_from_slice(&packet[..captured]);
    (snap.captured, snap.length) = (captured as u16, packet.len() as u32);
    snap.parse(&SETTINGS, &mut headers).then_some(headers)
}

struct Bytes<'a>(&'a [u8]);

impl Words for Bytes<'_> {
    fn at<const N: usize>(&self, offset: usize) -> Option<[u32; N]> {
        let (words, _) = self.0.get(offset..offset + 4 * N)?.as_chunks();
        Some(std::array::from_fn(|index| u32::from_ne_bytes(words[index])))
    }
}

#[derive(Clone, Copy, Debug)]
struct Hosts {
    is_ipv6: bool,
    /// IPv4 options or an IPv6 extension header.
    has_extras: bool,
    src: u8,
    dst: u8,
}

fn hosts() -> impl Strategy<Value = Hosts> {
    any::<(bool, bool, u8, u8)>().prop_map(|(is_ipv6, has_extras, src, dst)| Hosts { is_ipv6, has_extras, src, dst })
}

impl Hosts {
    fn address(self, host: u8) -> IpAddr {
        if self.is_ipv6 { [0xfd00, 0, 0, 0, 0, 0, 0, host.into()].into() } else { [10, 0, 0, host].into() }
    }

    fn tuple(self, protocol: u32, src_port: u16, dst_port: u16) -> Tuple {
        Tuple { src: self.address(self.src).into(), dst: self.address(self.dst).into(), src_port, dst_port, protocol }
    }

    fn builder(self) -> PacketBuilderStep<IpHeaders> {
        PacketBuilder::ip(match (self.address(self.src), self.address(self.dst)) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => {
                let mut header = Ipv4Header::new(0, 64, IpNumber::UDP, src.octets(), dst.octets()).unwrap();
                header.options = (&[1; 8][..if self.has_extras { 8 } else { 0 }]).try_into().unwrap();
                IpHeaders::Ipv4(header, Default::default())
            }
            (IpAddr::V6(src), IpAddr::V6(dst)) => {
                let header =
                    Ipv6Header { source: src.octets(), destination: dst.octets(), hop_limit: 64, ..Default::default() };
                let hop_by_hop_options =
                    self.has_extras.then(|| Ipv6RawExtHeader::new_raw(IpNumber::UDP, &[0; 6]).unwrap());
                IpHeaders::Ipv6(header, Ipv6Extensions { hop_by_hop_options, ..Default::default() })
            }
            _ => unreachable!("both are of one family"),
        })
    }

    fn udp(self, src_port: u16, dst_port: u16, payload: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        self.builder().udp(src_port, dst_port).write(&mut packet, payload).unwrap();
        packet
    }

    fn syn(self, src_port: u16, seq: u32, payload: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        self.builder().tcp(src_port, 80, seq, 1000).syn().ece().write(&mut packet, payload).unwrap();
        packet
    }

    fn carrying(self, protocol: IpNumber, payload: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        self.builder().write(&mut packet, protocol, payload).unwrap();
        packet
    }

    fn encapsulate(self, tunnel: Tunnel, vni: u32, inner: &[u8]) -> Vec<u8> {
        let is_ipv6 = inner[0] >> 4 == 6;
        let kind = if is_ipv6 { EtherType::IPV6 } else { EtherType::IPV4 };
        let (vni, frame) = ((vni << 8).to_be_bytes(), [&[2; 12][..], &kind.0.to_be_bytes(), inner].concat());
        match tunnel {
            Tunnel::Vxlan => self.udp(50_000, VXLAN_PORT, &[&[8, 0, 0, 0][..], &vni, &frame].concat()),
            Tunnel::Geneve { option_words } => {
                let options = vec![0x45; usize::from(option_words) * 4];
                self.udp(50_000, GENEVE_PORT, &[&[option_words, 0, 0x65, 0x58][..], &vni, &options, &frame].concat())
            }
            Tunnel::Ip => self.carrying(if is_ipv6 { IpNumber::IPV6 } else { IpNumber::IPV4 }, inner),
        }
    }

    fn port_unreachable(self, quoted: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        if self.is_ipv6 {
            self.builder()
                .icmpv6(Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port))
                .write(&mut packet, quoted)
                .unwrap();
        } else {
            self.builder()
                .icmpv4(Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port))
                .write(&mut packet, quoted)
                .unwrap();
        }
        packet
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_segment_reads_the_same_inside_a_tunnel(inner in hosts(), outer in hosts(), tunnel in tunnels(11), port: u16, seq: u32, vni in 0..1u32 << 24, payload in vec(any::<u8>(), 0..300)) {
        let packet = inner.syn(port, seq, &payload);
        let bare = parse(&packet, 0).unwrap();
        prop_assert_eq!(bare.tuple, inner.tuple(protocol::TCP, port, 80));
        prop_assert_eq!((bare.seq, bare.tcp_flags, bare.payload as usize, bare.length as usize), (seq, tcp::SYN, payload.len(), packet.len()));
        let in_udp = |port, encapsulation| Headers { outer: outer.tuple(protocol::UDP, 50_000, port), vni, encapsulation, ..bare };
        let expected = match tunnel {
            Tunnel::Vxlan => in_udp(VXLAN_PORT, encapsulation::VXLAN),
            Tunnel::Geneve { option_words } => Headers { option_bytes: option_words * 4, ..in_udp(GENEVE_PORT, encapsulation::GENEVE) },
            Tunnel::Ip => Headers { outer: outer.tuple(if inner.is_ipv6 { 41 } else { 4 }, 0, 0), encapsulation: encapsulation::IP, ..bare },
        };
        prop_assert_eq!(parse(&outer.encapsulate(tunnel, vni, &packet), 0xff), Some(expected));
    }

    #[test]
    fn an_icmp_error_answers_the_flow_it_quotes(flow in hosts(), router: u8, port: u16, seq: u32, tunnel in proptest::option::of(tunnels(0))) {
        let (reporter, outer) = (Hosts { src: router, has_extras: false, ..flow }, Hosts { src: 1, dst: 2, has_extras: false, ..flow });
        let quoted = tunnel.map_or(flow.syn(port, seq, &[]), |tunnel| outer.encapsulate(tunnel, 1, &flow.syn(port, seq, &[])));
        // Routers need quote only eight bytes of the transport header.
        let error = parse(&reporter.port_unreachable(&quoted[..quoted.len() - 12]), 0).unwrap();
        prop_assert_eq!((error.content, error.tuple, error.seq), (content::ICMP_ERROR, flow.tuple(protocol::TCP, port, 80).reversed(), seq));
        prop_assert_eq!(IpAddr::from(error.reporter), flow.address(router));
        prop_assert_eq!(error.outer_is_quoted == 1 && error.outer.protocol != 0 && error.outer.src == outer.address(2).into(), tunnel.is_some());
    }

    #[test]
    fn a_datagrams_digest_follows_its_bytes_and_not_its_addresses(before in hosts(), after in hosts(), payload in vec(any::<u8>(), 1..20)) {
        let digest = |hosts: Hosts, payload: &[u8], leftovers| parse(&hosts.udp(1, 53, payload), leftovers).unwrap().digest;
        prop_assert_eq!(digest(before, &payload, 0), digest(after, &payload, 0xff));
        prop_assert_ne!(digest(before, &payload, 0), digest(before, &[&[!payload[0]], &payload[1..]].concat(), 0));
    }

    #[test]
    fn a_glance_gives_what_the_parser_gives_or_nothing(
        inner in hosts(), outer in hosts(), tunnel in proptest::option::of(tunnels(2)), is_tcp: bool, seq: u32,
        port in prop_oneof![Just(4500), Just(VXLAN_PORT), Just(GENEVE_PORT), any::<u16>()],
        first_byte in 0..8u8, damage in vec((0..44usize, any::<u8>()), 0..2),
    ) {
        let payload = [&[first_byte, 0, 0, 0][..], &[7; 40]].concat();
        let packet = if is_tcp { inner.syn(port, seq, &payload) } else { inner.udp(1, port, &payload) };
        let mut packet = tunnel.map_or(packet.clone(), |tunnel| outer.encapsulate(tunnel, 1, &packet));
        let is_plain = match tunnel {
            None => true,
            Some(tunnel) => matches!(tunnel, Tunnel::Vxlan) && !outer.has_extras,
        };
        let must_be_read = is_tcp && is_plain && !inner.has_extras && damage.is_empty();
        damage.into_iter().for_each(|(at, byte)| packet[at] = byte);
        let quick = glance(&Bytes(&packet), &SETTINGS);
        prop_assert!(quick.is_some() || !must_be_read);
        if let Some(quick) = quick {
            let counted = |it: Headers| (it.tuple, it.content, it.length, it.payload, it.seq, it.ack, it.tcp_flags, it.ciphertext, it.fragment_id, it.fingerprint());
            prop_assert_eq!(Some(counted(quick)), parse(&packet, 0).map(counted));
        }
    }

    #[test]
    fn nothing_past_a_cut_or_damaged_packet_is_read(inner in hosts(), outer in hosts(), tunnel in tunnels(63), length in 0..200usize, damage in vec((0..100usize, any::<u8>()), 0..4)) {
        let mut packet = outer.encapsulate(tunnel, 1, &inner.udp(1, 53, &[7; 60]));
        damage.into_iter().for_each(|(at, byte)| packet[at] = byte);
        packet.truncate(length);
        prop_assert_eq!(parse(&packet, 0), parse(&packet, 0x45));
    }
}

#[test]
fn other_udp_on_a_tunnels_port_is_a_flow_of_its_own() {
    let hosts = Hosts { is_ipv6: false, has_extras: false, src: 1, dst: 2 };
    for port in [VXLAN_PORT, GENEVE_PORT] {
        let headers = parse(&hosts.udp(1, port, &[0; 64]), 0).unwrap();
        assert_eq!((headers.tuple, headers.outer.protocol), (hosts.tuple(protocol::UDP, 1, port), 0));
    }
}

#[test]
fn ciphertext_is_told_from_other_udp() {
    let hosts = Hosts { is_ipv6: false, has_extras: false, src: 1, dst: 2 };
    let kind = |packet: Vec<u8>| parse(&packet, 0xff).unwrap().ciphertext;
    let starting = |port, first_word: [u8; 4]| kind(hosts.udp(port, port, &[&first_word[..], &[9; 60]].concat()));
    assert_eq!(kind(hosts.carrying(IpNumber::ENCAPSULATING_SECURITY_PAYLOAD, &[9; 60])), encapsulation::ESP);
    assert_eq!([starting(4500, [0, 0, 1, 0]), starting(4500, [0; 4])], [encapsulation::ESP, 0]);
    assert_eq!([starting(51820, [4, 0, 0, 0]), starting(51820, [4, 0, 1, 0])], [encapsulation::WIREGUARD, 0]);
    assert_eq!([kind(hosts.syn(4500, 1, &[4, 0, 0, 0])), kind(hosts.udp(1, 4500, &[0xff]))], [0, 0]);
}

#[test]
fn multicast_is_left_out() {
    let mut packet = Hosts { is_ipv6: false, has_extras: false, src: 1, dst: 2 }.udp(1, 53, &[0; 16]);
    assert!(parse(&packet, 0).is_some());
    packet[16] = 224;
    assert_eq!(parse(&packet, 0), None);
}

#[test]
fn the_fragments_of_a_packet_share_an_id_and_only_the_first_has_ports() {
    let datagram = [&[0, 1, 0, 53, 11, 184, 0, 0][..], &[7; 40]].concat();
    let ipv4 = |offset: u16| {
        let mut packet = Hosts { is_ipv6: false, has_extras: false, src: 1, dst: 2 }.carrying(IpNumber::UDP, &datagram);
        packet[6..8].copy_from_slice(&(0x2000 | (offset / 8)).to_be_bytes());
        packet
    };
    let ipv6 = |offset: u16| {
        let header = [&[17, 0][..], &(offset | 1).to_be_bytes(), &[0; 4]].concat();
        let mut packet = Hosts { is_ipv6: true, has_extras: false, src: 1, dst: 2 }
            .carrying(IpNumber::UDP, &[&header[..], &datagram].concat());
        packet[6] = 44;
        packet
    };
    for packets in [[0, 1480].map(ipv4), [0, 1480].map(ipv6)] {
        let [first, later] = packets.map(|packet| parse(&packet, 0).unwrap());
        assert_eq!((first.content, first.tuple.dst_port), (content::UDP, 53));
        assert_eq!((later.content, later.seq, later.payload), (content::LATER_FRAGMENT, 1480, 48));
        assert!(first.fragment_id != 0 && later.fragment_id == first.fragment_id);
    }
}
