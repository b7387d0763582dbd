//! Made-up records of a busy node: short connections from 30 pods through 200 Services, one in a hundred dropped.

use std::{collections::VecDeque, net::IpAddr, time::Duration};

use podpath_analysis::testing::*;
use podpath_model::*;

const PODS: u32 = 30;
const SERVICES: u32 = 200;

pub struct Traffic {
    random: fastrand::Rng,
    now: Time,
    /// How many connections begin in each tick of 20 ms.
    per_tick: u32,
    /// Each connection goes to a port of its own, so that no two share a row.
    is_scattered: bool,
    connections: u32,
    tallies: VecDeque<FlowCounters>,
}

fn pod_address(pod: u32) -> IpAddr {
    [10, 0, 1, 100 + pod as u8].into()
}

fn service(number: u32) -> Service {
    let entry = ServiceEntry::ClusterIp([172, 20, 0, number as u8].into());
    Service {
        name: ObjectName::new("shop", format!("service-{number}")),
        port_name: None,
        entry,
        protocol: Protocol::Tcp,
        port: 80,
    }
}

impl Traffic {
    pub fn new(per_second: u32, is_scattered: bool) -> Self {
        Self {
            random: fastrand::Rng::with_seed(1),
            now: Time::default(),
            per_tick: per_second / 50,
            is_scattered,
            connections: 0,
            tallies: VecDeque::new(),
        }
    }

    pub fn state() -> Vec<Record> {
        let veths = (0..PODS).map(|pod| veth(10 + pod, &format!("eni{pod}"), pod as i32 + 1));
        let routes = (0..PODS).map(|pod| route(254, &format!("{}/32", pod_address(pod)), 10 + pod, None));
        let node = Netns {
            id: NODE,
            links: veths.chain([veth(UPLINK, "eth0", 0)]).collect(),
            addresses: vec![address(UPLINK, "10.0.1.10/24")],
            rules: vec![rule(32766, "0.0.0.0/0", 254)],
            routes: routes.chain([route(254, "0.0.0.0/0", UPLINK, Some("10.0.1.1"))]).collect(),
            ..Netns::default()
        };
        let inside = |pod| Netns {
            id: NetnsId(1000 + pod),
            links: vec![veth(PEER_INDEX, "eth0", 0)],
            addresses: vec![address(PEER_INDEX, &format!("{}/32", pod_address(pod)))],
            ..Netns::default()
        };
        let pod = |pod| Pod {
            name: Some(ObjectName::new("shop", format!("client-7d9f8c6b5-{pod:05}"))),
            netns: Some(NetnsId(1000 + pod)),
            devices: vec![IfIndex(10 + pod)],
            addresses: vec![pod_address(pod)],
            ..Pod::default()
        };
        let mut records = vec![Record::Node { name: "n1".to_owned(), netns: NODE }, Record::Netns(node.into())];
        records.extend((0..PODS).map(|pod| Record::Netns(inside(pod).into())));
        records.extend([
            Record::Pods((0..PODS).map(pod).collect()),
            Record::Services((0..SERVICES).map(service).collect()),
        ]);
        records
    }

    /// The next 20 ms.
    pub fn tick(&mut self) -> Vec<Record> {
        let (mut records, end) = (Vec::new(), self.now + Duration::from_millis(20));
        (0..self.per_tick).for_each(|_| self.connection(&mut records));
        records.extend(
            std::iter::from_fn(|| self.tallies.pop_front_if(|tally| end.since(tally.time) > Duration::from_secs(1)))
                .map(Record::FlowCounters),
        );
        self.now = end.max(self.now);
        if self.now.0 % 1_000_000_000 < 20_000_000 {
            records.push(Record::Snapshot(
                NetnsSnapshot { netns: NODE, time: self.now, ..NetnsSnapshot::default() }.into(),
            ));
        }
        records.push(Record::Tick(self.now));
        records
    }

    fn connection(&mut self, records: &mut Vec<Record>) {
        self.connections += 1;
        let random = &mut self.random;
        let (pod, target) = (random.u32(..PODS), random.u32(..SERVICES) as u8);
        let src = Endpoint { address: pod_address(pod), port: random.u16(32768..61000) };
        let dst = Endpoint {
            address: [172, 20, 0, target].into(),
            port: if self.is_scattered { self.connections as u16 | 1 } else { 80 },
        };
        let asked = Tuple { protocol: Protocol::Tcp, src, dst };
        let sent = Tuple { dst: Endpoint { address: [10, 0, 2 + random.u8(..3), target].into(), port: 8080 }, ..asked };
        let (seq, own, veth) = (random.u32(..), random.u32(..), 10 + pod);
        let tcp =
            |tuple, seq, ack| packet(tuple, Content::Tcp(Segment { seq, ack, syn: true, ..Segment::default() }), 0);
        let (syn, syn_ack) = (
            Packet { ip_id: random.u32(1..65536), ..tcp(asked, seq, None) },
            tcp(sent.reversed(), own, Some(seq.wrapping_add(1))),
        );
        let onward = |packet: Packet, tuple| Packet { tuple, ttl: 63, ..packet };
        let is_dropped = self.connections.is_multiple_of(100);
        let hops = [
            (NODE, veth, RECEIVE, syn, false),
            (
                NODE,
                UPLINK,
                if is_dropped { dropped(Some("NETFILTER_DROP"), Some("nf_hook_slow")) } else { TRANSMIT },
                onward(syn, sent),
                false,
            ),
            (NODE, UPLINK, RECEIVE, syn_ack, true),
            (NODE, veth, TRANSMIT, onward(syn_ack, asked.reversed()), true),
            (NetnsId(1000 + pod), PEER_INDEX, RECEIVE, onward(syn_ack, asked.reversed()), true),
        ];
        let buffers = [random.u64(..500), random.u64(500..1000)];
        for (index, (netns, device, point, packet, is_reply)) in
            hops.into_iter().enumerate().take(if is_dropped { 2 } else { 5 })
        {
            self.now = self.now + Duration::from_nanos(random.u64(2000..20_000));
            let (is_forwarded, mac) = (index % 2 == 1, |number: u32| Mac([2, 0, 0, 0, 0, number as u8]));
            let counts = Counts {
                packets: 1,
                bytes: 60,
                ack: packet.segment().and_then(|segment| segment.ack),
                ..Counts::default()
            };
            let seen = PacketEvent {
                time: self.now,
                buffer: BufferId(buffers[usize::from(is_reply)]),
                followed: is_forwarded || index == 4,
                conntrack: is_forwarded.then_some(Conntrack { original: asked, reply: sent.reversed(), is_reply }),
                ingress: is_forwarded.then_some(IfIndex(if is_reply { UPLINK } else { veth })),
                routed_to: is_forwarded.then_some(IfIndex(device)),
                frame: Some(Frame { dst: mac(device), src: mac(100 + device), device: mac(device) }),
                counts: (netns == NODE).then_some(counts),
                ..event(netns, device, point, packet)
            };
            records.push(Record::Packet(seen.into()));
            if netns == NODE && !is_dropped {
                let ack = Some(if is_reply { seq } else { own }.wrapping_add(700));
                let counts = Counts { packets: 5, bytes: 900 + u64::from(seq % 4000), ack, closed: true, ..counts };
                self.tallies.push_back(FlowCounters {
                    time: self.now + Duration::from_micros(random.u64(200..900)),
                    tuple: packet.tuple,
                    counts,
                });
            }
        }
    }
}
