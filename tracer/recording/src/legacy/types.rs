//! The types of formats 1 and 2, as they were released. Their names, fields and order must never change.

use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

use ipnet::IpNet;
use podpath_model as model;
use serde::Deserialize;

use super::upgrade::{InArc, List, Map, Name, NetworkSet, Text, Upgrade};

frozen_newtypes!(
    Time(u64),
    NetnsId(u32),
    IfIndex(u32),
    Mac([u8; 6]),
    TableId(u32),
    BufferId(u64),
    HookCall(u64),
    Selector(List<Requirement>),
);

// Packets and events.
frozen_structs! {
    Endpoint { address: IpAddr, port: u16 };
    Tuple { protocol: Protocol, src: Endpoint, dst: Endpoint };
    Tunnel {
        src: Endpoint, dst: Endpoint, vni: Vni, is_quoted: bool,
    } with { encapsulation: model::Encapsulation::Vxlan, option_bytes: 0 };
    Segment { seq: u32, ack: Option<u32>, syn: bool, fin: bool, rst: bool };
    IcmpError { reporter: IpAddr, kind: u8, code: u8, info: u32 };
    Frame { dst: Mac, src: Mac, device: Mac };
    Counts {
        packets: u64, bytes: u64, retransmissions: u32, ack: Option<u32>, closed: bool,
    } with { data: model::TcpData::default(), finished: false, first_data: None, zero_window_since: None };
    DropSite { reason: Option<Name>, function: Option<Name>, other_host: bool, in_socket: bool, tc_code: u8 };
    DropCounter { after: Time, tuple: Tuple, packets: u64 };
    NetfilterHook { family: u8, number: u8 };
    HookVerdict { call: HookCall, result: HookResult };
    RouteKey { src: IpAddr, dst: IpAddr, mark: u32, ingress: IfIndex };
    RouteStep { buffer: Option<BufferId>, netns: Option<NetnsId>, key: RouteKey, action: RouteAction };
    EnaAllowanceRise { time: Time, device: IfIndex, counter: Text, packets: u64 };
}
frozen_enums! {
    #[serde(rename_all = "lowercase")]
    Protocol { Tcp, Udp, Icmp }
    Content { Tcp(segment: Segment), Udp, EchoRequest { seq: u16 }, EchoReply { seq: u16 }, IcmpError(error: IcmpError) }
    Point {
        Receive(observer: Observer), Transmit(observer: Observer), Netfilter { hook: NetfilterHook, call: HookCall },
        Encapsulate, Decapsulate, Drop(site: DropSite),
    }
    Observer { Tc, Tracepoint, Kprobe }
    HookResult { Accept, Drop, Taken }
    RouteAction { Rule { priority: u32 }, Lookup { table: TableId, result: LookupResult } }
    LookupResult { Miss, Found(hop: NextHop), Rejected(rejection: Rejection) }
}

/// These formats knew no tunnel without one.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Vni(u32);

impl Upgrade for Vni {
    type Model = Option<u32>;

    fn upgrade(self) -> Self::Model {
        Some(self.0)
    }
}

// Namespaces.
frozen_structs! {
    Netns {
        id: NetnsId, links: List<Link>, addresses: List<LinkAddress>, neighbours: List<Neighbour>, rules: List<Rule>,
        routes: List<Route>,
    } with { fdb: None, wireguard_peers: model::Reading::NotAsked };
    Link {
        index: IfIndex, name: Text, kind: LinkKind, mac: Option<Mac>, up: bool, mtu: u32, hairpin: bool,
        master: Option<IfIndex>, peer: Option<Peer>,
    } with { has_carrier: true, parent: None, local: None, is_dummy: false };
    Peer { nsid: Option<i32>, index: IfIndex };
    LinkAddress { device: IfIndex, address: IpNet };
    Neighbour { device: IfIndex, address: IpAddr, mac: Mac, permanent: bool };
    Rule {
        priority: u32, src: IpNet, dst: Option<IpNet>, mark: Option<(u32, u32)>, ingress: Option<Text>,
        protocol: Option<u8>, src_ports: Option<RangeInclusive<u16>>, dst_ports: Option<RangeInclusive<u16>>,
        has_other_selectors: bool, inverted: bool, suppress_prefix: Option<u8>, action: RuleAction,
    };
    Route {
        table: TableId, dst: IpNet, metric: u32, kind: RouteKind, next_hops: List<NextHop>,
    } with { protocol: 0, is_onlink: false };
    NextHop { device: IfIndex, gateway: Option<IpAddr> };
}
frozen_enums! {
    LinkKind { Loopback, Physical, Veth, Bridge, Vxlan { port: u16, vni: Option<u32> }, Other }
    RuleAction { Lookup(table: TableId), Goto(priority: u32), Continue, Reject(rejection: Rejection) }
    RouteKind { Unicast, Local, Throw, Reject(rejection: Rejection) }
    Rejection { Blackhole, Unreachable, Prohibit }
    RoutingEntry { Rule(rule: Rule), Route(route: Route) }
}

// The parts of a snapshot.
frozen_structs! {
    Listener { protocol: Protocol, endpoint: Endpoint, queued: u32 };
    TableUse { entries: i64, limit: i64 };
    TcProgram { device: IfIndex, on_ingress: bool, name: Text };
    Queue { device: IfIndex, description: Text, drops: u32 };
    VirtualService { protocol: Protocol, endpoint: Endpoint, backends: List<Endpoint> };
    Ruleset { tables: List<FirewallTable> };
    FirewallTable {
        backend: FirewallBackend, family: TableFamily, name: Text, chains: List<InArc<Chain>>,
        sets: List<InArc<NamedSet>>,
    };
    Chain { name: Text, base: Option<BaseChain>, rules: List<FirewallRule> } with { devices: Vec::new() };
    BaseChain { hook: u8, priority: i32, is_nat: bool, policy_drops: bool };
    FirewallRule { handle: Option<u64>, conditions: List<Condition>, actions: List<RuleEffect>, comment: Option<Text> };
    NamedSet { name: Text, has_intervals: bool, elements: List<SetElement> } with { is_volatile: false };
    SetElement {
        key: List<u8>, key_end: Option<List<u8>>, ends_interval: bool, verdict: Option<Action>, comment: Option<Text>,
    };
}
frozen_enums! {
    FirewallBackend { Nftables, IptablesNft, IptablesLegacy }
    TableFamily { Ip, Ip6, Inet }
    Field {
        Network { offset: usize, length: usize }, Transport { offset: usize, length: usize }, Protocol, Family, Mark,
        InName, OutName, InIndex, OutIndex, ConnectionState, ConnectionMark, AddressType { of_source: bool },
        Other(name: Text),
    }
    Condition {
        Compare { field: Field, mask: Option<List<u8>>, ranges: List<(List<u8>, List<u8>)>, negated: bool },
        InSet { fields: List<Field>, set: Text, negated: bool },
        Unknown(name: Text),
    }
    Action {
        Accept, Drop, Reject, Return, Jump(chain: Text), Goto(chain: Text),
        VerdictMap { fields: List<Field>, set: Text }, SetMark { keep: u32, flip: u32 },
        SetConnectionMark { keep: u32, flip: u32 }, RestoreMark, Dnat { address: Option<IpAddr>, port: Option<u16> },
        Final(name: Text),
    }
}

/// An action of a firewall rule. These formats knew source NAT only by the name of its target or expression.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct RuleEffect(Action);

impl Upgrade for RuleEffect {
    type Model = model::Action;

    fn upgrade(self) -> Self::Model {
        match self.0.upgrade() {
            model::Action::Final(name) if matches!(&*name, "SNAT" | "MASQUERADE" | "nat" | "masq") => {
                model::Action::Snat { address: None }
            }
            action => action,
        }
    }
}

// Pods, Services and the API's objects.
frozen_structs! {
    ObjectName { namespace: Name, name: Name };
    Pod {
        name: Option<ObjectName>, netns: Option<NetnsId>, devices: List<IfIndex>, addresses: List<IpAddr>,
        eni: Option<Eni>,
    } with { assigned: Vec::new() };
    Eni { device_number: u32, table: TableId };
    Service { name: ObjectName, port_name: Option<Text>, entry: ServiceEntry, protocol: Protocol, port: u16 };
    ApiNode { addresses: List<IpAddr>, is_linux: bool } with { zone: None };
    ApiPod {
        node: Option<Text>, addresses: List<IpAddr>, is_on_host_network: bool, is_ready: bool, waiting: Option<Text>,
        labels: Map<Text>,
    } with { identity: Default::default(), ports: Vec::new(), mesh: None };
    ApiService {
        entries: List<Service>, selector: Option<Selector>,
    } with { named_target_ports: Default::default(), is_external_local: false, source_ranges: Vec::new(), balancer_name: None };
    ApiSlice { service: Text, endpoints: List<ApiEndpoint> } with { port_names: None, port_numbers: Vec::new() };
    ApiEndpoint { address: IpAddr, is_ready: bool, node: Option<Text> } with { zone: None };
    ApiPolicy { pods: Selector, limits_ingress: bool, limits_egress: bool } with { rules: None };
    Requirement { key: Text, values: Option<List<Text>>, negated: bool };
}
frozen_enums! {
    ServiceEntry { ClusterIp(address: IpAddr), External(address: IpAddr), NodePort }
    Kind { Node, Pod, Service, EndpointSlice, NetworkPolicy }
    Object {
        Node(node: ApiNode), Pod(pod: ApiPod), Service(service: ApiService), EndpointSlice(slice: ApiSlice),
        NetworkPolicy(policy: ApiPolicy),
    }
    ApiChange {
        Asked, Put(name: ObjectName, object: InArc<Object>), Gone(kind: Kind, name: ObjectName),
        Listed(kind: Kind, namespace: Option<Text>), Settled,
    }
}

// What podpath could see, and what it did.
frozen_structs! {
    Coverage { missing: List<MissingProbe>, tc_devices: List<Text> } with { tier: model::Tier::Following };
    MissingProbe { probe: KernelProbe, why: Text };
    Selection { addresses: Option<NetworkSet>, ports: List<u16>, protocols: List<Protocol>, follow_all: bool };
    AttemptStart {
        source: Text, netns: NetnsId, protocol: Protocol, local_port: u16, target: Endpoint, started: Time,
        timeout: Option<Duration>,
    } with { id: model::AttemptId(0), round: 0, backend_of: None, exemption: None };
    SocketError { was_refused: bool, message: Text };
}
frozen_enums! {
    #[serde(rename_all = "kebab-case")]
    KernelProbe { Devices, Drops, DropReasons, DropPlaces, RouteTables, RouteRules, Netfilter, Vxlan }
    ProbeStep {
        NoAddress { source: Text, destination: Text, protocol: Protocol, has_namespace: bool, reason: Option<Text> },
        Attempt(start: AttemptStart), Outcome(outcome: SocketOutcome; model::AttemptId(0)),
        Lookup { name: Text, server: Endpoint, result: Lookup }, Service { label: Text, protocol: Protocol, port: u16 },
        Checkup { pod: Text }, Examination, Done,
    }
    Lookup {
        Resolved { whole_name: Text, address: IpAddr }, Undelivered, NoSuchName(names: List<Text>), Error(code: Text),
    }
    SocketOutcome { Waiting, Answered, NotSent(error: SocketError), Failed(error: SocketError) }
}
