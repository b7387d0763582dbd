//! How each type of the model is written in format 3.
//!
//! These tables are the format. Add a field or a variant at the end, with the next number, and never move or remove
//! one. A new field needs a type that has a value for older files: an `Option`, a list, a `Reading`, a number or a flag.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use podpath_model::*;

use super::{
    Fault, Input, Measure, Out, Wire,
    changes::{self, Changes, Gaps, ListItem},
};
use crate::StopReason;

/// Stands in for a firewall condition that only a newer podpath understands.
const UNKNOWN_MATCH: &str = "unknown match";

newtypes!(AttemptId, Time, NetnsId, IfIndex, Mac, TableId, BufferId, HookCall, Selector, DnsCode, RecordType);

// Packets and events.
structs! {
    #[inline(always)]
    Endpoint { 0 address, 1 port }
    Tuple { 0 protocol, 1 src, 2 dst }
    Tunnel { 0 src, 1 dst, 2 vni, 3 is_quoted, 4 encapsulation = Encapsulation::Vxlan, 5 option_bytes }
    #[inline(always)]
    Segment { 0 seq, 1 ack, 2 syn, 3 fin, 4 rst }
    IcmpError { 0 reporter, 1 kind, 2 code, 3 info }
    Frame { 0 dst, 1 src, 2 device }
    Counts {
        0 packets, 1 bytes, 2 retransmissions, 3 ack, 4 closed, 5 data = TcpData::default(), 6 finished, 7 first_data,
        8 zero_window_since,
    }
    DnsMessage { 0 id, 1 code, 2 record_type, 3 stem, 4 name }
    QueueWait { 0 enqueued, 1 dequeued, 2 tuple, 3 netns, 4 device }
    #[inline(always)]
    TcpData { 0 sent, 1 repeated, 2 skipped }
    DropSite { 0 reason, 1 function, 2 other_host, 3 in_socket, 4 tc_code }
    DropCounter { 0 after, 1 tuple, 2 packets }
    ConnectionSum { 0 time, 1 tuple, 2 backend, 3 connections, 4 request, 5 reply }
    NetfilterHook { 0 family, 1 number }
    HookVerdict { 0 call, 1 result }
    RouteKey { 0 src, 1 dst, 2 mark, 3 ingress }
    RouteStep { 0 buffer, 1 netns, 2 key, 3 action }
    EnaAllowanceRise { 0 time, 1 device, 2 counter, 3 packets }
}
enums! {
    #[inline(always)]
    Protocol { 0 Tcp, 1 Udp, 2 Icmp, 3 Ipip, 4 Ipv6InIp, 5 Esp }
    Encapsulation { 0 Vxlan, 1 Geneve, 2 Ipip, 3 Ipv6InIp, 4 WireGuard, 5 Esp, 6 EspInUdp }
    #[inline(always)]
    Content {
        0 Tcp(segment), 1 Udp, 2 EchoRequest { seq }, 3 EchoReply { seq }, 4 IcmpError(error), 5 Opaque,
        6 Fragment { offset },
    }
    Point {
        0 Receive(observer), 1 Transmit(observer), 2 Netfilter { hook, call }, 3 Encapsulate, 4 Decapsulate,
        5 Drop(site),
    }
    Observer { 0 Tc, 1 Tracepoint, 2 Kprobe, 3 Socket, 4 Inferred }
    HookResult { 0 Accept, 1 Drop, 2 Taken }
    RouteAction { 0 Rule { priority }, 1 Lookup { table, result } }
    LookupResult { 0 Miss, 1 Found(hop), 2 Rejected(rejection) }
}

// Namespaces.
changing_structs! {
    Netns { 0 id, 1 links, 2 addresses, 3 neighbours, 4 rules, 5 routes, 6 fdb, 7 wireguard_peers }
}
structs! {
    Link {
        0 index, 1 name, 2 kind, 3 mac, 4 up, 5 mtu, 6 hairpin, 7 master, 8 peer, 9 has_carrier = true, 10 parent,
        11 local, 12 is_dummy,
    }
    FdbEntry { 0 device, 1 mac, 2 remote }
    WireGuardPeer { 0 device, 1 listen_port, 2 mark, 3 endpoint, 4 allowed }
    Peer { 0 nsid, 1 index }
    LinkAddress { 0 device, 1 address }
    Neighbour { 0 device, 1 address, 2 mac, 3 permanent }
    Rule {
        0 priority, 1 src, 2 dst, 3 mark, 4 ingress, 5 protocol, 6 src_ports, 7 dst_ports, 8 has_other_selectors,
        9 inverted, 10 suppress_prefix, 11 action,
    }
    Route { 0 table, 1 dst, 2 metric, 3 kind, 4 next_hops, 5 protocol, 6 is_onlink }
    NextHop { 0 device, 1 gateway }
}
enums! {
    LinkKind {
        0 Loopback, 1 Physical, 2 Veth, 3 Bridge, 4 Vxlan { port, vni }, 5 Other, 6 Geneve { port, vni },
        7 Ipip { is_multipoint }, 8 WireGuard, 9 Xfrm, 10 Bond, 11 Vlan, 12 Macvlan, 13 Ipvlan { is_routed }, 14 Netkit,
        15 OpenVswitch,
        _ => Self::Other
    }
    RuleAction { 0 Lookup(table), 1 Goto(priority), 2 Continue, 3 Reject(rejection) }
    RouteKind { 0 Unicast, 1 Local, 2 Throw, 3 Reject(rejection) }
    Rejection { 0 Blackhole, 1 Unreachable, 2 Prohibit }
    RoutingEntry { 0 Rule(rule), 1 Route(route) }
}
list_items!(Link, LinkAddress, Neighbour, Rule, Route, WireGuardPeer);

// Snapshots.
changing_structs! {
    NetnsSnapshot {
        0 netns, 1 time, 2 sysctls, 3 listeners, 4 listen_overflows, 5 neighbour_tables, 6 ruleset, 7 tc_programs,
        8 queues, 9 virtual_services, 10 daemons, 11 ipsec, 12 silent_neighbours,
    }
    Ipsec { 0 policies, 1 states, 2 forward_policies }
}
structs! {
    Listener { 0 protocol, 1 endpoint, 2 queued }
    IpsecPolicy {
        0 src, 1 dst, 2 protocol, 3 src_port, 4 dst_port, 5 mark, 6 is_for_interface, 7 priority, 8 template, 9 blocks,
    }
    IpsecState { 0 src, 1 dst, 2 reqid }
    TableUse { 0 entries, 1 limit }
    TcProgram { 0 device, 1 on_ingress, 2 name }
    Queue { 0 device, 1 description, 2 drops }
    VirtualService { 0 protocol, 1 endpoint, 2 backends }
}
enums! {
    NetworkDaemon { 0 Networkd { keeps_foreign_rules }, 1 NetworkManager, 2 Udevd { keeps_veth_macs } }
}
list_items!(Listener, TcProgram, Queue, VirtualService, NetworkDaemon, IpsecPolicy, IpsecState, (IfIndex, IpAddr));
replaced_whole!(bool, u64, String, Time, NetnsId, BTreeMap<String, i64>, [Option<TableUse>; 2]);

// Firewall rules.
changing_structs! {
    Ruleset { 0 tables }
    FirewallTable { 0 backend, 1 family, 2 name, 3 chains, 4 sets }
    Chain { 0 name, 1 base, 2 rules, 3 devices }
    NamedSet { 0 name, 1 has_intervals, 2 elements, 3 is_volatile }
}
structs! {
    BaseChain { 0 hook, 1 priority, 2 is_nat, 3 policy_drops }
    FirewallRule { 0 handle, 1 conditions, 2 actions, 3 comment }
    SetElement { 0 key, 1 key_end, 2 ends_interval, 3 verdict, 4 comment }
}
enums! {
    FirewallBackend { 0 Nftables, 1 IptablesNft, 2 IptablesLegacy }
    TableFamily { 0 Ip, 1 Ip6, 2 Inet, 3 Bridge, 4 Netdev }
    Field {
        0 Network { offset, length }, 1 Transport { offset, length }, 2 Protocol, 3 Family, 4 Mark, 5 InName, 6 OutName,
        7 InIndex, 8 OutIndex, 9 ConnectionState, 10 ConnectionMark, 11 AddressType { of_source }, 12 Other(name),
        13 IngressAddressType, 14 EtherType, 15 InPortName, 16 OutPortName, 17 IsBridged, 18 ConnectionStatus,
        19 IptablesState, 20 SocketUser, 21 SocketGroup,
        _ => Self::Other(UNKNOWN_MATCH.to_owned())
    }
    // A rule without one of its conditions would seem to match more than it does.
    Condition {
        0 Compare { field, mask, ranges, negated }, 1 InSet { fields, set, negated }, 2 Unknown(name),
        _ => Self::Unknown(UNKNOWN_MATCH.to_owned())
    }
    Action {
        0 Accept, 1 Drop, 2 Reject, 3 Return, 4 Jump(chain), 5 Goto(chain), 6 VerdictMap { fields, set },
        7 SetMark { keep, flip }, 8 SetConnectionMark { keep, flip }, 9 RestoreMark, 10 Dnat { address, port },
        11 Final(name), 12 Redirect { port }, 13 Snat { address }, 14 Queue { number, bypass }, 15 Tproxy { port },
        16 Untrack,
    }
}
list_items!(SetElement);
replaced_whole!(FirewallBackend, TableFamily, FirewallRule);

impl ListItem for FirewallTable {
    fn write_identity(&self, out: &mut Out) {
        self.backend.write(out);
        self.family.write(out);
        self.name.write(out);
    }
}

impl ListItem for String {
    fn write_identity(&self, out: &mut Out) {
        self.write(out);
    }
}

impl ListItem for Arc<Chain> {
    fn write_identity(&self, out: &mut Out) {
        self.name.write(out);
    }
}

impl ListItem for Arc<NamedSet> {
    fn write_identity(&self, out: &mut Out) {
        self.name.write(out);
    }
}

// Pods, Services and the API's objects.
structs! {
    ObjectName { 0 namespace, 1 name }
    Pod { 0 name, 1 netns, 2 devices, 3 addresses, 4 eni, 5 assigned }
    AssignedAddress { 0 address, 1 gateway, 2 eni }
    Eni { 0 device_number, 1 table }
    Service { 0 name, 1 port_name, 2 entry, 3 protocol, 4 port }
    ApiNode { 0 addresses, 1 is_linux, 2 zone }
    ApiPod { 0 node, 1 addresses, 2 is_on_host_network, 3 is_ready, 4 waiting, 5 labels, 6 identity, 7 ports, 8 mesh }
    ContainerPort { 0 name, 1 protocol, 2 number }
    ApiService { 0 entries, 1 selector, 2 named_target_ports, 3 is_external_local, 4 source_ranges, 5 balancer_name }
    ApiSlice { 0 service, 1 endpoints, 2 port_names, 3 port_numbers }
    ApiEndpoint { 0 address, 1 is_ready, 2 node, 3 zone }
    ApiPolicy { 0 pods, 1 limits_ingress, 2 limits_egress, 3 rules }
    PolicyRules { 0 ingress, 1 egress }
    PolicyRule { 0 peers, 1 ports }
    PolicyPort { 0 protocol, 1 numbers }
    Requirement { 0 key, 1 values, 2 negated }
}
enums! {
    ServiceEntry { 0 ClusterIp(address), 1 External(address), 2 NodePort }
    Kind { 0 Node, 1 Pod, 2 Service, 3 EndpointSlice, 4 NetworkPolicy, 5 Namespace }
    Object {
        0 Node(node), 1 Pod(pod), 2 Service(service), 3 EndpointSlice(slice), 4 NetworkPolicy(policy), 5 Namespace(labels),
    }
    PolicyPeer { 0 Pods { namespaces, pods }, 1 IpBlock { cidr, except } }
    PortNumbers { 0 All, 1 Range(range), 2 Named(name) }
    ApiChange {
        0 Asked, 1 Put(name, object), 2 Gone(kind, name), 3 Listed(kind, namespace), 4 Settled,
        5 EndpointsChanged(service, time),
    }
}
list_items!(Pod, Service);

// What podpath could see, and what it did.
structs! {
    Coverage { 0 missing, 1 tc_devices, 2 tier = Tier::Following }
    MissingProbe { 0 probe, 1 why }
    Selection { 0 addresses, 1 ports, 2 protocols, 3 follow_all }
    AttemptStart {
        0 source, 1 netns, 2 protocol, 3 local_port, 4 target, 5 started, 6 timeout, 7 id, 8 round, 9 backend_of,
        10 exemption,
    }
    SizeCheck { 0 full, 1 result, 2 way_back }
    WebCheck { 0 tls_time, 1 certificate, 2 first_byte_time, 3 status, 4 is_from_proxy, 5 failure }
    Certificate { 0 names, 1 expires }
    DnsAnswer { 0 name, 1 is_ipv6, 2 code, 3 address, 4 time, 5 fault }
    InboundAttempt {
        0 client, 1 from, 2 local_port, 3 asked, 4 name, 5 dialled, 6 node_port, 7 backends, 8 outcome, 9 status,
        10 webhook,
    }
    WebhookCheck { 0 configuration, 1 flaw }
    SocketError { 0 was_refused, 1 message }
}
enums! {
    Tier { 0 Following, 1 CountingByTracepoint, 2 CountingByTc _ => Self::CountingByTc }
    KernelProbe {
        0 Devices, 1 Drops, 2 DropReasons, 3 DropPlaces, 4 RouteTables, 5 RouteRules, 6 Netfilter, 7 Vxlan, 8 Queues,
    }
    ProbeStep {
        0 NoAddress { source, destination, protocol, has_namespace, reason }, 1 Attempt(start),
        2 Outcome(outcome, attempt), 3 Lookup { name, server, result }, 4 Service { label, protocol, port },
        5 Checkup { pod }, 6 Examination, 7 Done, 8 Checked(attempt, check), 9 Sampled { target, listed },
        10 Inbound(attempt),
    }
    Lookup {
        0 Resolved { whole_name, address }, 1 Undelivered, 2 NoSuchName(names), 3 Error(code), 4 UpstreamFails(code),
        5 Captured { whole_name, address, ndots },
    }
    Mesh { 0 Istio, 1 Linkerd }
    Exemption { 0 User(id), 1 Group(id), 2 Mark(mark) }
    Check { 0 SynRepeated(count), 1 Size(check), 2 Web(check), 3 Dns(answer) }
    SizeResult { 0 Passed, 1 Discovered { mtu }, 2 Lost { size, largest_passed }, 3 Untested, 4 Stalled }
    WayBack { 0 Passed, 1 Lost, 2 Untested, 3 EchoLost }
    WebStage { 0 Tls, 1 Response, 2 Body }
    WebFailure {
        0 Silence { was_acknowledged }, 1 Reset, 2 Closed, 3 OtherProtocol, 4 TlsDeclined { alert, wants_certificate },
        5 CertificateOutOfDate, 6 CertificateForOthers,
    }
    DnsFault { 0 Server, 1 Upstream }
    InboundClient { 0 ApiServer, 1 Here }
    CertificateFlaw { 0 Expired, 1 NotYetValid, 2 WrongName, 3 UnknownIssuer, 4 IssuerExpired, 5 NoCaBundle, 6 NoTls }
    SocketOutcome { 0 Waiting, 1 Answered, 2 NotSent(error), 3 Failed(error) }
    StopReason { 0 TimeUp, 1 Signal, 2 SizeLimit, 3 Finding, 4 Answer, 5 Saved, 6 Error }
}
