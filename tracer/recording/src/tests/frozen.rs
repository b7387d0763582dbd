//! `samples/v3-every-kind.gz` must always read as these records, which have every entry, field and variant that format 3
//! started with. Where the model gains a field, give it its neutral value here.

use std::sync::Arc;

use podpath_model::testing::*;

use super::*;

fn text(text: &str) -> String {
    text.to_owned()
}

fn endpoint(text: &str) -> Endpoint {
    text.parse::<std::net::SocketAddr>().unwrap().into()
}

fn events() -> Vec<Record> {
    let flow = tuple(Protocol::Tcp, "10.0.0.1:1", "10.0.0.2:2");
    let reply = tuple(Protocol::Udp, "[fd00::3]:3", "[fd00::4]:4");
    let counts = Counts { packets: 1, bytes: 2, retransmissions: 3, ack: Some(4), closed: true, ..Counts::default() };
    let site = DropSite {
        reason: Some("reason".into()),
        function: Some("function".into()),
        other_host: true,
        in_socket: false,
        tc_code: 5,
    };
    let points_and_contents = [
        (
            Point::Receive(Observer::Tc),
            Content::Tcp(Segment { seq: 1, ack: Some(2), syn: true, fin: false, rst: false }),
        ),
        (Point::Transmit(Observer::Tracepoint), Content::Tcp(Segment { fin: true, ..Segment::default() })),
        (Point::Receive(Observer::Kprobe), Content::Udp),
        (Point::Netfilter { hook: NetfilterHook { family: 1, number: 2 }, call: HookCall(3) }, Content::Udp),
        (Point::Encapsulate, Content::EchoRequest { seq: 1 }),
        (Point::Decapsulate, Content::EchoReply { seq: 2 }),
        (Point::Drop(site), Content::IcmpError(IcmpError { reporter: ip("10.0.0.5"), kind: 1, code: 2, info: 3 })),
    ];
    let tunnel =
        Some(Tunnel { vni: Some(6), is_quoted: true, ..Tunnel::new(Encapsulation::Vxlan, flow.src, flow.dst) });
    let packet_event = |(point, content)| {
        let packet = Packet { ip_id: 1, segment_size: 2, digest: Some(3), tunnel, ..packet(flow, content, 7) };
        let event = PacketEvent {
            time: Time(9),
            buffer: BufferId(10),
            followed: true,
            conntrack: Some(Conntrack { original: flow, reply, is_reply: true }),
            ingress: IfIndex::new(11),
            routed_to: IfIndex::new(12),
            mark: 13,
            frame: Some(Frame { dst: Mac([1; 6]), src: Mac([2; 6]), device: Mac([3; 6]) }),
            counts: Some(counts),
            sender: Some(ObjectName::new("shop", "cart").into()),
            ..event(NODE, UPLINK, point, packet)
        };
        Record::Packet(event.into())
    };
    let mut records = points_and_contents.map(packet_event).to_vec();
    records.extend([
        Record::FlowCounters(FlowCounters { time: Time(5), tuple: Tuple { protocol: Protocol::Icmp, ..flow }, counts }),
        Record::DropCounter(DropCounter { after: Time(1), tuple: flow, packets: 2 }),
        Record::RuleActed { buffer: BufferId(1), handle: 2 },
    ]);
    for result in [HookResult::Accept, HookResult::Drop, HookResult::Taken] {
        records.push(Record::HookVerdict(HookVerdict { call: HookCall(3), result }));
    }
    let found = LookupResult::Found(NextHop { device: IfIndex(1), gateway: Some(ip("10.0.0.6")) });
    let results = [LookupResult::Miss, found, LookupResult::Rejected(Rejection::Prohibit)];
    let lookups = results.map(|result| RouteAction::Lookup { table: TableId(2), result });
    let key = RouteKey { src: flow.src.address, dst: flow.dst.address, mark: 1, ingress: IfIndex(2) };
    for action in [RouteAction::Rule { priority: 1 }].into_iter().chain(lookups) {
        records.push(Record::Route(RouteStep { buffer: Some(BufferId(1)), netns: Some(NODE), key, action }));
    }
    records
}

fn namespaces() -> Vec<Record> {
    let vxlan = LinkKind::Vxlan { port: 1, vni: Some(2) };
    let kinds = [LinkKind::Loopback, LinkKind::Physical, LinkKind::Veth, LinkKind::Bridge, vxlan, LinkKind::Other];
    let link = |kind| Link { kind, mac: Some(Mac([4; 6])), master: IfIndex::new(5), ..veth(7, "eth0", -1) };
    let actions = [
        RuleAction::Lookup(TableId(1)),
        RuleAction::Goto(2),
        RuleAction::Continue,
        RuleAction::Reject(Rejection::Blackhole),
    ];
    let rules = actions.map(|action| Rule {
        dst: "10.1.0.0/16".parse().ok(),
        mark: Some((1, 2)),
        ingress: Some(text("eth1")),
        protocol: Some(3),
        src_ports: Some(4..=5),
        dst_ports: Some(6..=7),
        has_other_selectors: true,
        suppress_prefix: Some(8),
        action,
        ..rule(9, "10.0.0.0/8", 0)
    });
    let routes = [RouteKind::Unicast, RouteKind::Local, RouteKind::Throw, RouteKind::Reject(Rejection::Unreachable)]
        .map(|kind| Route { kind, metric: 1, ..route(2, "fd00::/64", 3, Some("fd00::1")) });
    let netns = Netns {
        wireguard_peers: Reading::NotAsked,
        id: NODE,
        links: kinds.map(link).to_vec(),
        addresses: vec![address(1, "10.0.0.1/24")],
        neighbours: vec![Neighbour { device: IfIndex(1), address: ip("10.0.0.2"), mac: Mac([5; 6]), permanent: true }],
        rules: rules.to_vec(),
        routes: routes.to_vec(),
        fdb: None,
    };
    let changed = Netns { routes: routes[1..].to_vec(), ..netns.clone() };
    vec![
        Record::Node { name: text("n1"), netns: NODE },
        Record::Netns(netns.into()),
        Record::Netns(changed.into()),
        Record::ChangedBy { entry: RoutingEntry::Rule(rules[0].clone()), process: text("ip") },
        Record::ChangedBy { entry: RoutingEntry::Route(routes[0].clone()), process: text("ip") },
        Record::NetnsGone(POD),
        Record::EnaAllowanceRise(EnaAllowanceRise {
            time: Time(1),
            device: IfIndex(2),
            counter: text("pps"),
            packets: 3,
        }),
    ]
}

fn ruleset(handle: u64) -> Ruleset {
    let fields = vec![
        Field::src(false),
        Field::TCP_FLAGS,
        Field::Protocol,
        Field::Family,
        Field::Mark,
        Field::InName,
        Field::OutName,
        Field::InIndex,
        Field::OutIndex,
        Field::ConnectionState,
        Field::ConnectionMark,
        Field::AddressType { of_source: true },
        Field::Other(text("other")),
    ];
    let conditions = vec![
        Condition::Compare { field: Field::Mark, mask: Some(vec![1]), ranges: vec![(vec![2], vec![3])], negated: true },
        Condition::InSet { fields, set: text("set"), negated: false },
        Condition::Unknown(text("limit")),
    ];
    let actions = vec![
        Action::Accept,
        Action::Drop,
        Action::Reject,
        Action::Return,
        Action::Jump(text("a")),
        Action::Goto(text("b")),
        Action::VerdictMap { fields: vec![Field::Mark], set: text("map") },
        Action::SetMark { keep: 1, flip: 2 },
        Action::SetConnectionMark { keep: 3, flip: 4 },
        Action::RestoreMark,
        Action::Dnat { address: Some(ip("10.0.0.1")), port: Some(5) },
        Action::Final(text("SNAT")),
        Action::Redirect { port: Some(6) },
    ];
    let chain = Chain {
        devices: Vec::new(),
        name: text("chain"),
        base: Some(BaseChain { hook: 1, priority: -2, is_nat: true, policy_drops: false }),
        rules: vec![FirewallRule { handle: Some(handle), conditions, actions, comment: Some(text("rule")) }],
    };
    let element = SetElement {
        key: vec![1],
        key_end: Some(vec![2]),
        ends_interval: true,
        verdict: Some(Action::Drop),
        comment: Some(text("element")),
    };
    let set = NamedSet { name: text("set"), has_intervals: true, elements: vec![element], is_volatile: false };
    let empty = |backend, family| FirewallTable { backend, family, ..table_of("empty", Vec::new(), Vec::new()) };
    let tables = vec![
        table_of("nat", vec![chain], vec![set]),
        empty(FirewallBackend::Nftables, TableFamily::Inet),
        empty(FirewallBackend::IptablesLegacy, TableFamily::Ip6),
    ];
    Ruleset { tables }
}

fn snapshots() -> Vec<Record> {
    let protocol = Protocol::Udp;
    let backends = vec![endpoint("10.0.0.2:2")];
    let endpoint = endpoint("10.0.0.1:1");
    let first = NetnsSnapshot {
        ipsec: Reading::NotAsked,
        netns: NODE,
        time: Time(1),
        sysctls: Reading::Value([(text("ipv4/ip_forward"), -1)].into()),
        listeners: Reading::Value(vec![Listener { protocol, endpoint, queued: 2 }]),
        listen_overflows: Reading::Value(3),
        neighbour_tables: Reading::Value([Some(TableUse { entries: 4, limit: 5 }), None]),
        ruleset: Reading::Value(ruleset(1).into()),
        tc_programs: Reading::Value(vec![TcProgram { device: IfIndex(6), on_ingress: true, name: text("program") }]),
        queues: Reading::Value(vec![Queue { device: IfIndex(7), description: text("tbf"), drops: 8 }]),
        virtual_services: Reading::Value(vec![VirtualService { protocol, endpoint, backends }]),
        daemons: Vec::new(),
        silent_neighbours: Vec::new(),
    };
    let second = NetnsSnapshot {
        listeners: Reading::NotAsked,
        queues: Reading::Failed { error: text("denied") },
        ruleset: Reading::Value(ruleset(9).into()),
        ..first.clone()
    };
    vec![Record::Snapshot(first.into()), Record::Snapshot(second.into())]
}

fn objects() -> Vec<Record> {
    let name = ObjectName::new("shop", "cart");
    let addresses = vec![ip("10.0.0.1")];
    let pod = Pod {
        name: Some(name.clone()),
        netns: Some(POD),
        devices: vec![IfIndex(1)],
        addresses: addresses.clone(),
        eni: Some(Eni { device_number: 2, table: TableId(3) }),
        assigned: Vec::new(),
    };
    let services =
        [ServiceEntry::ClusterIp(addresses[0]), ServiceEntry::External(addresses[0]), ServiceEntry::NodePort]
            .map(|entry| Service { entry, port_name: Some(text("http")), ..service_of(1) });
    let selector = Selector(vec![Requirement { key: text("app"), values: Some(vec![text("cart")]), negated: true }]);
    let endpoints = vec![ApiEndpoint { address: addresses[0], is_ready: true, node: Some(text("n1")), zone: None }];
    let objects = [
        Object::Node(ApiNode { addresses: addresses.clone(), is_linux: true, zone: None }),
        Object::Pod(ApiPod {
            node: Some(text("n1")),
            addresses,
            is_on_host_network: true,
            is_ready: false,
            waiting: Some(text("CrashLoopBackOff")),
            labels: [(text("app"), text("cart"))].into(),
            ..ApiPod::default()
        }),
        Object::Service(ApiService {
            entries: services.to_vec(),
            selector: Some(selector.clone()),
            ..ApiService::default()
        }),
        Object::EndpointSlice(ApiSlice {
            service: text("cart"),
            endpoints,
            port_names: None,
            port_numbers: Vec::new(),
        }),
        Object::NetworkPolicy(ApiPolicy { pods: selector, limits_ingress: true, limits_egress: false, rules: None }),
    ];
    let mut changes = vec![ApiChange::Asked, ApiChange::Listed(Kind::Pod, Some(text("shop"))), ApiChange::Settled];
    for object in objects {
        changes.push(ApiChange::Gone(object.kind(), name.clone()));
        changes.push(ApiChange::Put(name.clone(), Arc::new(object)));
    }
    changes.push(ApiChange::EndpointsChanged(name, Some(Time(1))));
    vec![Record::Pods([pod].into()), Record::Services(services.into()), Record::Api(changes.into())]
}

fn podpaths_own() -> Vec<Record> {
    use KernelProbe::*;
    let probes = [Devices, Drops, DropReasons, DropPlaces, RouteTables, RouteRules, Netfilter, Vxlan];
    let missing = probes.map(|probe| MissingProbe { probe, why: text("why") }).to_vec();
    let protocol = Protocol::Tcp;
    let addresses = Some(["10.0.0.0/8".parse().unwrap()].into());
    let target = endpoint("10.0.0.2:2");
    let timeout = Some(Duration::from_millis(1500));
    let error = SocketError { was_refused: true, message: text("refused") };
    let outcomes = [
        SocketOutcome::Waiting,
        SocketOutcome::Answered,
        SocketOutcome::NotSent(error.clone()),
        SocketOutcome::Failed(error),
    ];
    let lookups = [
        Lookup::Resolved { whole_name: text("cart.shop"), address: target.address },
        Lookup::Undelivered,
        Lookup::NoSuchName(vec![text("cart.")]),
        Lookup::Error(text("SERVFAIL")),
    ];
    let mut steps = vec![
        ProbeStep::NoAddress {
            source: text("a"),
            destination: text("b"),
            protocol,
            has_namespace: true,
            reason: Some(text("c")),
        },
        ProbeStep::Attempt(AttemptStart {
            source: text("a"),
            netns: POD,
            protocol,
            local_port: 1,
            target,
            started: Time(3),
            timeout,
            id: AttemptId(0),
            round: 0,
            backend_of: None,
            exemption: None,
        }),
        ProbeStep::Service { label: text("cart"), protocol, port: 4 },
        ProbeStep::Checkup { pod: text("cart") },
        ProbeStep::Examination,
        ProbeStep::Done,
    ];
    steps.extend(outcomes.map(|outcome| ProbeStep::Outcome(outcome, AttemptId(0))));
    steps.extend(lookups.map(|result| ProbeStep::Lookup { name: text("cart"), server: target, result }));
    let mut records = vec![
        Record::Coverage(Coverage { missing, tc_devices: vec![text("eth0")], ..Coverage::default() }),
        Record::Selection(Selection { addresses, ports: vec![1], protocols: vec![protocol], follow_all: true }),
        Record::Lost(LostEvents { time: Time(1), count: 2, between: None }),
    ];
    records.extend(steps.into_iter().map(Record::Probe));
    records
}

fn every_kind() -> Vec<Record> {
    [namespaces(), snapshots(), objects(), vec![tick(1)], events(), podpaths_own(), vec![tick(2)]].concat()
}

#[test]
fn the_sample_of_every_kind_reads_as_it_was_written() {
    let recording = sample("v3-every-kind.gz");
    let mut reader = recording.read().unwrap();
    assert_eq!(texts(&Vec::from_iter(&mut reader)), texts(&every_kind()));
    assert_eq!((reader.ending, reader.stop_reason()), (Some(Ending::Whole), Some(StopReason::SizeLimit)));
    assert_eq!(recording.header.thinned, Some(Thinned { all_flows_from: Time(2), failures_from: Time(1) }));
}
