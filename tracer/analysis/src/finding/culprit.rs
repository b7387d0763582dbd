//! The thing that is to blame.

use std::net::IpAddr;

use podpath_model::{Encapsulation, Mac, ObjectName, Protocol, TableId, WebStage};
use serde::Serialize;

use super::{
    Address, AddressFamily, ApplicationProblem, Destination, Device, FailedRead, Mesh, NamedAddress, NamedRule,
    RouteDecision, RouteResult, RoutingRule, RulePurpose, SnatPurpose, TrafficPolicyField, TrafficSide, as_text,
    as_text_or_null,
};
use crate::flow::DropKind;

/// Findings group by their culprit, so it holds only what identifies the fault: no counts, sizes or ephemeral ports.
///
/// A `place` is a pod's or a node's name. The JSON form is a stable interface (docs/output.md).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Culprit {
    /// Nothing fails.
    None,
    /// What was seen names nothing.
    Unknown {
        /// Where the packet was last seen, if it was seen at all.
        place: Option<String>,
        device: Option<Device>,
    },
    FailedRead(FailedRead),

    /// It is set down, or else it is up and has no carrier.
    LinkDown {
        place: String,
        device: Device,
        is_up: bool,
    },
    /// The device is not a port of this bridge, and should be.
    BridgePort {
        place: String,
        device: Device,
        bridge: Device,
    },
    /// `address` is the one that it should have, if that is known.
    MissingAddress {
        place: String,
        device: Device,
        address: Option<IpAddr>,
    },
    /// The tunnel's address is in none of the blocks that the other nodes route to `place`.
    WrongAddress {
        place: String,
        device: Device,
        address: IpAddr,
    },
    MissingNeighbour {
        place: String,
        device: Device,
        address: IpAddr,
    },
    /// The tunnel has no entry for the MAC of this next hop.
    FdbEntry {
        place: String,
        device: Device,
        #[serde(serialize_with = "as_text")]
        mac: Mac,
        next_hop: IpAddr,
    },
    /// It sends frames for `node` to `remote`, and that node is at `actual`.
    #[serde(rename = "fdb-entry")]
    StaleFdbEntry {
        place: String,
        device: Device,
        #[serde(serialize_with = "as_text")]
        mac: Mac,
        remote: IpAddr,
        node: String,
        actual: IpAddr,
    },
    /// The address is `pod`'s, and is on this device too.
    DuplicateAddress {
        place: String,
        device: Device,
        address: IpAddr,
        pod: String,
    },
    /// The tunnels of two nodes have it.
    DuplicateMac {
        place: String,
        device: Device,
        #[serde(serialize_with = "as_text")]
        mac: Mac,
    },
    /// It is in the node's block, and no pod has it.
    UnusedAddress {
        place: String,
        address: IpAddr,
    },
    /// A pod's permanent neighbour entry for its gateway is not the MAC of its host veth.
    GatewayEntry {
        pod: String,
        gateway: IpAddr,
        #[serde(serialize_with = "as_text")]
        entry_mac: Mac,
        device: Device,
        #[serde(serialize_with = "as_text")]
        device_mac: Mac,
    },
    /// A permanent entry. `actual_mac` is the one that the address has, if that is known.
    NeighbourEntry {
        place: String,
        device: Device,
        address: IpAddr,
        #[serde(serialize_with = "as_text")]
        entry_mac: Mac,
        #[serde(serialize_with = "as_text_or_null")]
        actual_mac: Option<Mac>,
    },
    WrongMac {
        place: String,
        device: Device,
        #[serde(serialize_with = "as_text")]
        device_mac: Mac,
        #[serde(serialize_with = "as_text")]
        sent_to: Mac,
    },
    /// It does not answer ARP or neighbour discovery.
    Neighbour {
        place: String,
        device: Device,
        address: IpAddr,
    },
    Mtu {
        device: Device,
        mtu: u32,
    },
    /// A device inside the pod has a larger MTU than the pod's own interface, which has `fits`.
    NestedMtu {
        place: String,
        device: Device,
        mtu: u32,
        fits: u32,
    },
    /// `device` is its VLAN.
    BranchEni {
        pod: String,
        device: Option<Device>,
        missing: super::BranchPart,
    },
    Hairpin {
        device: Device,
        bridge: Device,
    },
    Qdisc {
        place: String,
        device: Device,
        qdisc: String,
    },
    /// It holds packets for long. `qdisc` is `None` if it could not be read.
    #[serde(rename = "qdisc")]
    SlowQdisc {
        place: String,
        device: Device,
        qdisc: Option<String>,
    },
    TcProgram {
        place: String,
        device: Device,
        side: TrafficSide,
        programs: Vec<String>,
        cilium_reason: Option<u8>,
    },
    /// The name is as `sysctl` spells it.
    Sysctl {
        name: String,
        value: i64,
    },
    #[serde(rename = "sysctl")]
    PodSysctl {
        place: String,
        name: String,
        value: i64,
    },

    /// It has no default route.
    RouteTable {
        #[serde(serialize_with = "as_text")]
        table: TableId,
        /// The ENI that it is for.
        device: Option<Device>,
    },
    MissingRule {
        place: String,
        #[serde(flatten)]
        rule: RoutingRule,
    },
    MissingRoute {
        place: String,
        destination: IpAddr,
        /// The device that the route should have, if that is known.
        device: Option<Device>,
    },
    /// The rule and route that won.
    Route {
        place: String,
        mark: u32,
        rule: Option<u32>,
        #[serde(serialize_with = "as_text_or_null")]
        table: Option<TableId>,
        #[serde(flatten)]
        result: Option<RouteResult>,
    },

    /// A rule, or a chain's policy if it has no position.
    FirewallRule {
        place: String,
        #[serde(flatten)]
        rule: Box<NamedRule>,
    },
    /// A rule that translated or marked the packet.
    #[serde(rename = "firewall-rule")]
    RewritingRule {
        place: String,
        #[serde(flatten)]
        rule: Box<NamedRule>,
    },
    #[serde(rename = "firewall-rule")]
    NotrackRule {
        place: String,
        #[serde(flatten)]
        rule: Box<NamedRule>,
    },
    MissingFirewallRule {
        place: String,
        table: String,
        chain: String,
        purpose: RulePurpose,
    },
    MissingSetMember {
        place: String,
        set: String,
        member: IpAddr,
    },
    /// Nothing translates this source.
    MissingSnat {
        place: String,
        source: IpAddr,
        purpose: SnatPurpose,
    },
    /// One of these, whose matches podpath cannot work out.
    FirewallRules {
        place: String,
        rules: Vec<NamedRule>,
    },
    /// Whatever lies before these nodes, none of which saw the traffic. An empty list stands for any value.
    WayIn {
        from: Vec<IpAddr>,
        to: Vec<ipnet::IpNet>,
        protocol: Option<Protocol>,
        ports: Vec<u16>,
        nodes: Vec<String>,
    },
    WebhookCertificate {
        configuration: String,
        dns_name: String,
        #[serde(serialize_with = "super::flaw_id")]
        flaw: podpath_model::CertificateFlaw,
    },
    /// `policies` are those that the packet was tried against.
    NetworkPolicy {
        pod: String,
        side: TrafficSide,
        /// As the rule saw it, which may be after SNAT.
        source: IpAddr,
        policies: Vec<String>,
        /// The policy whose Deny rule matched. `None` if the packet was merely not allowed.
        denied_by: Option<String>,
    },
    /// It still sends `service` to `backend`.
    ConntrackEntry {
        service: Address,
        backend: Address,
    },
    ConntrackInvalid {
        place: String,
    },
    /// Conntrack could not insert an entry with this translated source.
    ConntrackClash {
        place: String,
        source: IpAddr,
    },

    /// It has no ready endpoint.
    Service {
        service: Destination,
    },
    /// `field` is `Local`, and the node has no endpoint. `None` if it is not known which of the two fields applies.
    TrafficPolicy {
        service: Destination,
        field: Option<TrafficPolicyField>,
    },
    /// It matches no pod. It is spelled as `kubectl get -l` takes it.
    Selector {
        #[serde(serialize_with = "as_text")]
        service: ObjectName,
        selector: String,
    },
    /// None of the pods that the Service selects is ready.
    UnreadyPods {
        #[serde(serialize_with = "as_text")]
        service: ObjectName,
    },
    /// They disagree with the Service's EndpointSlices.
    ServiceRules {
        #[serde(serialize_with = "as_text")]
        service: ObjectName,
    },
    MissingServiceRule {
        address: Address,
    },
    /// No rule for an address of the Service leads to this chain.
    #[serde(rename = "missing-service-rule")]
    ServiceChain {
        #[serde(serialize_with = "as_text")]
        service: ObjectName,
        chain: String,
    },
    /// The address is a ClusterIP, and its Service has no such port.
    ServicePort {
        #[serde(serialize_with = "as_text_or_null")]
        service: Option<ObjectName>,
        protocol: Protocol,
        address: Address,
    },
    /// It is in the Service range, and no Service has it.
    UnallocatedAddress {
        address: IpAddr,
    },
    /// The Service's `loadBalancerSourceRanges` leave `source` out.
    SourceRanges {
        service: Destination,
        source: IpAddr,
    },
    /// No EndpointSlice with a ready endpoint has the Service's port. `target_port` is the name that it points to.
    TargetPort {
        #[serde(serialize_with = "as_text")]
        service: ObjectName,
        port_name: String,
        target_port: Option<String>,
    },
    /// It has no backend.
    IpvsService {
        protocol: Protocol,
        address: Address,
    },
    /// It has forgotten the connection.
    IpvsTimeout {
        protocol: Protocol,
        address: Address,
    },

    MissingListener {
        place: String,
        protocol: Protocol,
        port: u16,
    },
    ListenAddress {
        place: String,
        bound_to: Vec<Address>,
        asked_for: IpAddr,
    },
    AcceptQueue {
        place: String,
        listener: Address,
    },
    /// Of a UDP socket. `port` is `None` for a client's.
    ReceiveBuffer {
        place: String,
        port: Option<u16>,
    },
    /// A rule in the pod hands connections to a proxy there.
    Proxy {
        place: String,
        address: Option<Address>,
        mesh: Option<Mesh>,
        /// The pod is the server.
        is_inbound: bool,
    },
    /// The server has taken the connection, and then not done its part.
    Application {
        server: NamedAddress,
        stage: WebStage,
        problem: ApplicationProblem,
    },
    /// This end of the connection does not read what it is sent.
    ReceiveWindow {
        receiver: String,
    },
    /// Something between the two hosts forgets idle connections.
    IdleTimeout {
        from: IpAddr,
        to: IpAddr,
    },
    /// Something between the two hosts answers in the server's name.
    Middlebox {
        from: IpAddr,
        to: IpAddr,
        stage: WebStage,
    },

    /// Whatever lies between two hosts. `port` is the server's, or the tunnel's.
    Network {
        from: IpAddr,
        to: IpAddr,
        protocol: Protocol,
        port: Option<u16>,
    },
    /// Something on the way from one host to the other loses a share of the packets.
    LossyPath {
        from: IpAddr,
        to: IpAddr,
    },
    /// The network between two nodes does not carry packets as large as the device's MTU.
    PathMtu {
        to: String,
        device: Device,
        mtu: u32,
    },
    /// The network is taken to discard this source, which is in none of the device's subnets.
    SourceCheck {
        source: IpAddr,
        device: Device,
    },
    EnaAllowance {
        device: Device,
        counter: String,
    },
    /// Another host has given a pod's address a new destination, and sent the packet back to this node.
    DnatElsewhere {
        address: IpAddr,
    },
    /// The node at the far end of a tunnel that works, or the destination on it.
    FarNode {
        address: IpAddr,
        destination: IpAddr,
    },
    /// The node has no tunnel of the kind, port and VNI that its peer sends to.
    TunnelSettings {
        place: String,
        peer: IpAddr,
        encapsulation: Encapsulation,
        port: Option<u16>,
        vni: Option<u32>,
    },
    TunnelChecksum {
        peer: IpAddr,
    },
    /// It sent an ICMP error about the outer packet to `peer`.
    TunnelRefusal {
        by: IpAddr,
        peer: IpAddr,
        encapsulation: Encapsulation,
        port: Option<u16>,
    },
    /// The host that sent a reset or an ICMP error.
    Refusal {
        by: String,
    },

    DnsName {
        name: String,
        server: Address,
    },
    DnsServer {
        server: Address,
        /// The backend that answered.
        replica: Option<NamedAddress>,
        /// `None` if it gave no answer.
        code: Option<String>,
    },
    /// Some queries get lost, and others are answered.
    DnsQuery {
        server: Address,
        replica: NamedAddress,
        #[serde(rename = "type")]
        record_type: Option<podpath_model::RecordType>,
    },
    /// The server that the cluster's DNS asks for other names. `address` is known if that query was traced.
    DnsUpstream {
        replica: NamedAddress,
        address: Option<Address>,
        code: Option<String>,
    },
    /// It has a wildcard, which answers for `name` as `answered_as`.
    SearchDomain {
        name: String,
        answered_as: String,
        address: IpAddr,
    },
    /// The pod has no address at all.
    PodAddress {
        pod: String,
        has_namespace: bool,
    },
    /// The pod has no address of this family.
    AddressFamily {
        pod: String,
        family: AddressFamily,
    },
    /// All of its ephemeral ports are taken.
    SourcePorts {
        place: String,
    },
    /// All that is known is the error that the socket got.
    SocketError {
        place: String,
        error: String,
    },
    /// `place` has no IPsec state for packets between these two addresses.
    IpsecState {
        place: String,
        from: IpAddr,
        to: IpAddr,
    },
    /// The device has no peer for `address`, or has one that lacks an endpoint.
    #[serde(rename = "wireguard-peer")]
    WireGuardPeer {
        place: String,
        device: Device,
        address: IpAddr,
        has_peer: bool,
    },
    /// No packet comes out of what `peer` sends to `place`.
    Decryption {
        place: String,
        peer: IpAddr,
        encapsulation: Encapsulation,
    },
    IpsecPolicy {
        place: String,
        from: IpAddr,
        to: IpAddr,
    },
    /// The policy for the opposite direction, or the peer's, calls for this one.
    MissingIpsecPolicy {
        place: String,
        direction: super::IpsecDirection,
        from: ipnet::IpNet,
        to: ipnet::IpNet,
    },
    /// The bridge and its pods have `subnet`, and the other nodes route `leased` to this node.
    PodSubnet {
        place: String,
        device: Device,
        subnet: ipnet::IpNet,
        leased: ipnet::IpNet,
    },
    /// The packet came in by `device` with an address of `place` itself as its source.
    LocalSource {
        place: String,
        source: IpAddr,
        device: Device,
    },
    /// The pod, node or router where it ran out.
    Ttl {
        at: String,
    },
    /// What `place` sends this way comes back to it.
    RoutingLoop {
        place: String,
        destination: IpAddr,
        device: Device,
        gateway: Option<IpAddr>,
    },
    /// All that is known is where the kernel freed the packet.
    DropSite {
        place: String,
        device: Option<Device>,
        #[serde(skip)]
        drop_kind: DropKind,
        reason: Option<String>,
        function: Option<String>,
    },
}

impl Culprit {
    /// Whether it lies outside the node that the finding was made on, where another node's state may know better.
    pub fn is_off_node(&self) -> bool {
        matches!(
            self,
            Self::Network { .. }
                | Self::IdleTimeout { .. }
                | Self::PathMtu { .. }
                | Self::SourceCheck { .. }
                | Self::EnaAllowance { .. }
                | Self::FarNode { .. }
                | Self::TunnelRefusal { .. }
                | Self::Refusal { .. }
                | Self::Neighbour { .. }
        )
    }

    pub fn route(place: String, decision: &RouteDecision) -> Self {
        let winner = decision.winner();
        Self::Route {
            place,
            mark: decision.mark,
            rule: winner.and_then(|winner| winner.rule),
            table: winner.and_then(|winner| winner.table),
            result: winner.map(|winner| winner.result.clone()),
        }
    }
}
