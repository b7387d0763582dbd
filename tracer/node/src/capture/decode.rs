//! Turns the kernel's events into records.

use std::{hash::RandomState, net::IpAddr, num::NonZeroUsize, sync::Arc};

use bytemuck::pod_read_unaligned;
use foldhash::HashMap;
use lru::LruCache;
use nix::libc;
use podpath_ebpf::{
    counter::Counter,
    event::{
        EvictionEvent, FirewallRuleEvent, HAS_CONNTRACK_ENTRY, QueueEvent, RouteEvent, SkbEvent, SkbEventWithBytes,
        VerdictEvent, flag, hook, kind,
    },
    headers::{self, Headers, content, encapsulation, tcp},
};
use podpath_model::*;

use super::{btf::Btf, clock, dns, drop_reasons::DropReasons};
use crate::kernel::Symbols;

// Values of the kernel's `enum ip_conntrack_info`.
const IP_CT_ESTABLISHED: u16 = 0;
const IP_CT_NEW: u16 = 2;
const IP_CT_ESTABLISHED_REPLY: u16 = 3;
const IP_CT_UNTRACKED: u16 = 7;

pub enum Event {
    Packet(Box<SkbEvent>, Option<Arc<DnsMessage>>),
    QueueWait(QueueEvent),
    ReplacedCounter(Box<SkbEvent>),
    Eviction(EvictionEvent),
    Verdict(VerdictEvent),
    Route(RouteEvent),
    FirewallRule(FirewallRuleEvent),
}

pub struct Decoder {
    pub node: Arc<Netns>,
    reasons: DropReasons,
    functions: HashMap<u64, Option<Arc<str>>>,
    buffers: Numbering,
    calls: Numbering,
    dns_hasher: RandomState,
}

/// Gives each kernel address a serial number. That keeps kernel addresses out of recordings, and takes less space.
struct Numbering {
    numbers: LruCache<u64, u64>,
    last: u64,
}

impl Default for Numbering {
    fn default() -> Self {
        Self { numbers: LruCache::sparse(Self::CAPACITY), last: 0 }
    }
}

impl Numbering {
    /// An address that has not been seen for this many others gets a new number.
    const CAPACITY: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

    fn of(&mut self, address: u64) -> u64 {
        *self.numbers.get_or_insert(address, || {
            self.last += 1;
            self.last
        })
    }
}

impl Decoder {
    pub fn new(btf: &Btf) -> Self {
        let reasons = DropReasons::new(btf);
        Self {
            node: Arc::default(),
            reasons,
            functions: HashMap::default(),
            buffers: Numbering::default(),
            calls: Numbering::default(),
            dns_hasher: RandomState::new(),
        }
    }

    /// The kernel programs are built from the same types, so the bytes always have the right size.
    pub fn read(&self, bytes: &[u8]) -> Event {
        match pod_read_unaligned(&bytes[..4]) {
            kind::PACKET if bytes.len() == size_of::<SkbEventWithBytes>() => {
                let SkbEventWithBytes { event, snap } = pod_read_unaligned(bytes);
                Event::Packet(Box::new(event), dns::parse(snap.udp_payload(), &self.dns_hasher).map(Arc::new))
            }
            kind::PACKET => Event::Packet(Box::new(pod_read_unaligned(bytes)), None),
            kind::REPLACED_COUNTER => Event::ReplacedCounter(Box::new(pod_read_unaligned(bytes))),
            kind::EVICTED_COUNTER => Event::Eviction(pod_read_unaligned(bytes)),
            kind::QUEUE_WAIT => Event::QueueWait(pod_read_unaligned(bytes)),
            kind::VERDICT => Event::Verdict(pod_read_unaligned(bytes)),
            kind::FIREWALL_RULE => Event::FirewallRule(pod_read_unaligned(bytes)),
            _ => Event::Route(pod_read_unaligned(bytes)),
        }
    }

    pub fn decode(&mut self, event: &Event, mut sink: impl FnMut(Record)) {
        match event {
            Event::Packet(raw, dns) if raw.flags & flag::DECRYPTED != 0 => {
                for event in
                    self.packet_event(raw, dns.clone()).into_iter().flat_map(|event| around_decryption(raw, event))
                {
                    sink(Record::Packet(Arc::new(event)));
                }
            }
            _ => self.record(event).into_iter().for_each(sink),
        }
    }

    fn record(&mut self, event: &Event) -> Option<Record> {
        Some(match event {
            Event::Packet(event, dns) => Record::Packet(Arc::new(self.packet_event(event, dns.clone())?)),
            Event::QueueWait(event) => Record::QueueWait(QueueWait {
                enqueued: clock::from_kernel(event.enqueued),
                dequeued: clock::from_kernel(event.dequeued),
                tuple: tuple(&event.tuple)?,
                netns: netns(event.netns)?,
                device: IfIndex::new(event.ifindex)?,
            }),
            Event::ReplacedCounter(event) => flow_counters(tuple(&event.headers.tuple)?, &event.counter),
            Event::Eviction(_) => return None,
            Event::Verdict(event) => Record::HookVerdict(HookVerdict {
                call: HookCall(self.calls.numbers.pop(&event.call)?),
                result: match event.result {
                    ..0 => HookResult::Drop,
                    0 => HookResult::Taken,
                    1.. => HookResult::Accept,
                },
            }),
            Event::FirewallRule(event) => {
                Record::RuleActed { buffer: BufferId(self.buffers.of(event.skb)), handle: event.handle.into() }
            }
            Event::Route(event) => Record::Route(self.route_step(event)),
        })
    }

    fn packet_event(&mut self, event: &SkbEvent, dns: Option<Arc<DnsMessage>>) -> Option<PacketEvent> {
        let has = |flag| event.flags & flag != 0;
        let observer = match event.flags & (flag::BY_TC | flag::BY_SOCKET) {
            flag::BY_TC => Observer::Tc,
            flag::BY_SOCKET => Observer::Socket,
            _ => Observer::Tracepoint,
        };
        let [dst, src, device] = event.macs.map(|pairs| Mac(bytemuck::cast(pairs)));
        let packet = packet(&event.headers, event.segment_size as u16)?;
        // The node's own ESP packet still names the device that its plaintext came in by.
        let is_encrypted =
            event.headers.ciphertext != 0 || packet.tunnel.is_some_and(|outer| outer.encapsulation.is_encrypted());
        let is_own_ciphertext = is_encrypted && event.netns == self.node.id.0 && self.node.owns(packet.wire_ends().0);
        // The pod's end of a veth stands in for the node's, where the pod's own NAT and devices would not show.
        let is_entering_node =
            event.hook == hook::TRANSMIT && event.netns != self.node.id.0 && has(flag::COUNTED) && !has(flag::FOLLOWED);
        let mut totals = counts(&event.counter);
        // A drop site gets only some of a flow's segments, so it finds holes where there are none.
        if event.hook == hook::DROP {
            totals = Counts { data: TcpData::default(), first_data: None, zero_window_since: None, ..totals };
        }
        let entry = tuple(&event.original).zip(tuple(&event.reply)).filter(|_| !is_entering_node);
        Some(PacketEvent {
            time: clock::from_kernel(event.time),
            buffer: BufferId(self.buffers.of(event.skb)),
            followed: has(flag::FOLLOWED),
            point: match event.hook {
                hook::RECEIVE => Point::Receive(observer),
                hook::TRANSMIT => Point::Transmit(observer),
                hook::ENCAPSULATE => Point::Encapsulate,
                hook::DECAPSULATE => Point::Decapsulate,
                hook::NETFILTER => Point::Netfilter {
                    hook: NetfilterHook { family: (event.detail >> 8) as u8, number: event.detail as u8 },
                    call: HookCall(self.calls.of(event.location)),
                },
                _ => Point::Drop(self.drop_site(event)),
            },
            netns: netns(event.netns),
            device: IfIndex::new(event.ifindex),
            packet,
            conntrack: entry.map(|(original, reply)| Conntrack {
                original,
                reply,
                is_reply: event.conntrack_info & !HAS_CONNTRACK_ENTRY >= IP_CT_ESTABLISHED_REPLY,
            }),
            connection_state: state_of_connection(event.conntrack_info),
            ingress: IfIndex::new(event.ingress).filter(|_| !is_own_ciphertext && !is_entering_node),
            routed_to: IfIndex::new(event.routed_to),
            mark: event.mark,
            frame: has(flag::HAS_MACS).then_some(Frame { dst, src, device }),
            counts: has(flag::COUNTED).then_some(totals),
            repeat: has(flag::COUNTED) && event.counter.last_was_repeat != 0,
            while_counting: has(flag::WHILE_COUNTING),
            // `live` fills these two in.
            sender: None,
            is_podpaths: false,
            dns,
        })
    }

    fn drop_site(&mut self, event: &SkbEvent) -> DropSite {
        let reason = (event.flags & flag::HAS_REASON != 0).then(|| self.reasons.name(event.detail)).flatten();
        DropSite {
            // Unless tc dropped the packet, this byte is whatever a protocol left there.
            tc_code: if reason.as_deref().is_none_or(|reason| reason.starts_with("TC_")) {
                event.tc_control_word as u8
            } else {
                0
            },
            reason,
            function: self.function(event.location),
            other_host: event.flags & flag::OTHER_HOST != 0,
            in_socket: event.ifindex == 0,
        }
    }

    fn function(&mut self, address: u64) -> Option<Arc<str>> {
        self.functions.entry(address).or_insert_with(|| Symbols::get().function_at(address).map(Arc::from)).clone()
    }

    fn route_step(&mut self, event: &RouteEvent) -> RouteStep {
        let gateway = Some(IpAddr::from(event.gateway)).filter(|gateway| !gateway.is_unspecified());
        let result = match -event.error {
            0 => LookupResult::Found(NextHop { device: IfIndex(event.device), gateway }),
            libc::EINVAL => LookupResult::Rejected(Rejection::Blackhole),
            libc::EHOSTUNREACH => LookupResult::Rejected(Rejection::Unreachable),
            libc::EACCES => LookupResult::Rejected(Rejection::Prohibit),
            _ => LookupResult::Miss,
        };
        RouteStep {
            buffer: (event.skb != 0).then(|| BufferId(self.buffers.of(event.skb))),
            netns: netns(event.netns),
            key: RouteKey {
                src: event.src.into(),
                dst: event.dst.into(),
                mark: event.mark,
                ingress: IfIndex(event.ingress),
            },
            action: match event.kind {
                kind::RULE => RouteAction::Rule { priority: event.priority },
                _ => RouteAction::Lookup { table: TableId(event.table), result },
            },
        }
    }
}

/// The kernel reports a decrypted packet's arrival late, since nothing says until then whether it is of interest.
fn around_decryption(raw: &SkbEvent, event: PacketEvent) -> [PacketEvent; 2] {
    let plaintext = PacketEvent { packet: Packet { tunnel: None, ..event.packet }, followed: true, ..event.clone() };
    let arrival = PacketEvent {
        time: clock::from_kernel(raw.location),
        point: Point::Receive(Observer::Tracepoint),
        device: IfIndex::new(raw.detail),
        followed: false,
        ingress: None,
        frame: None,
        counts: None,
        ..event
    };
    [arrival, plaintext]
}

fn state_of_connection(info: u16) -> u32 {
    if info & HAS_CONNTRACK_ENTRY == 0 {
        return if info == IP_CT_UNTRACKED { connection_state::UNTRACKED } else { connection_state::INVALID };
    }
    match info & !HAS_CONNTRACK_ENTRY {
        IP_CT_ESTABLISHED | IP_CT_ESTABLISHED_REPLY => connection_state::ESTABLISHED,
        IP_CT_NEW => connection_state::NEW,
        _ => connection_state::RELATED,
    }
}

fn netns(inode: u32) -> Option<NetnsId> {
    (inode != 0).then_some(NetnsId(inode))
}

pub fn tuple(raw: &headers::Tuple) -> Option<Tuple> {
    Some(Tuple {
        protocol: Protocol::from_number(raw.protocol)?,
        src: Endpoint { address: raw.src.into(), port: raw.src_port },
        dst: Endpoint { address: raw.dst.into(), port: raw.dst_port },
    })
}

pub fn flow_counters(tuple: Tuple, counter: &Counter) -> Record {
    Record::FlowCounters(FlowCounters { time: clock::from_kernel(counter.last_packet), tuple, counts: counts(counter) })
}

fn counts(counter: &Counter) -> Counts {
    let seen = |flags: u8| counter.tcp_flags & u32::from(flags) != 0;
    let time = |nanoseconds: u64| (nanoseconds != 0).then(|| clock::from_kernel(nanoseconds));
    Counts {
        packets: counter.packets,
        bytes: counter.bytes,
        retransmissions: counter.retransmissions,
        ack: seen(tcp::ACK).then_some(counter.ack),
        closed: seen(tcp::FIN | tcp::RST),
        data: TcpData { sent: counter.data, repeated: counter.repeated_data, skipped: counter.skipped_data },
        finished: seen(tcp::FIN),
        first_data: time(counter.first_data),
        zero_window_since: time(counter.zero_window_since),
    }
}

fn packet(headers: &Headers, segment_size: u16) -> Option<Packet> {
    let has = |flag| headers.tcp_flags & flag != 0;
    let content = match headers.content {
        content::TCP => Content::Tcp(Segment {
            seq: headers.seq,
            ack: has(tcp::ACK).then_some(headers.ack),
            syn: has(tcp::SYN),
            fin: has(tcp::FIN),
            rst: has(tcp::RST),
        }),
        content::UDP => Content::Udp,
        content::ESP => Content::Opaque,
        content::LATER_FRAGMENT => Content::Fragment { offset: headers.seq as u16 },
        content::ECHO_REQUEST => Content::EchoRequest { seq: headers.seq as u16 },
        content::ECHO_REPLY => Content::EchoReply { seq: headers.seq as u16 },
        _ => Content::IcmpError(IcmpError {
            reporter: headers.reporter.into(),
            kind: headers.icmp_type,
            code: headers.icmp_code,
            info: headers.ack,
        }),
    };
    Some(Packet {
        tuple: tuple(&headers.tuple)?,
        content,
        ip_id: headers.ip_id,
        ttl: headers.ttl,
        length: headers.length,
        payload: headers.payload,
        segment_size,
        digest: (headers.digest != 0).then_some(headers.digest),
        tunnel: tunnel(headers),
    })
}

fn tunnel(headers: &Headers) -> Option<Tunnel> {
    let Tuple { protocol, src, dst } = tuple(&headers.outer)?;
    let (encapsulation, vni) = match headers.encapsulation {
        encapsulation::VXLAN => (Encapsulation::Vxlan, Some(headers.vni)),
        encapsulation::GENEVE => (Encapsulation::Geneve, Some(headers.vni)),
        encapsulation::WIREGUARD => (Encapsulation::WireGuard, None),
        encapsulation::ESP if protocol == Protocol::Udp => (Encapsulation::EspInUdp, None),
        encapsulation::ESP => (Encapsulation::Esp, None),
        _ if protocol == Protocol::Ipip => (Encapsulation::Ipip, None),
        _ => (Encapsulation::Ipv6InIp, None),
    };
    let is_quoted = headers.outer_is_quoted != 0;
    Some(Tunnel { src, dst, vni, is_quoted, encapsulation, option_bytes: headers.option_bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_in_flight_keeps_its_number_however_many_others_pass() {
        let mut numbering = Numbering::default();
        let number = numbering.of(0);
        for other in 1..=Numbering::CAPACITY.get() as u64 + 1000 {
            assert_ne!(numbering.of(other), number);
            if other % 1000 == 0 {
                assert_eq!(numbering.of(0), number);
            }
        }
        assert_eq!(numbering.numbers.len(), Numbering::CAPACITY.get());
    }
}
