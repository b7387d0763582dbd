//! What a finding says besides its culprit. A summary reads "CULPRIT, so EFFECT. NOTE. NOTE."

use std::{net::IpAddr, time::Duration};

use podpath_model::{
    Change, Encapsulation, Endpoint, FirewallBackend, KernelProbe, LinkKind, Mac, ObjectName, Protocol, TableId,
    Tunnel, Tuple,
};

use super::{
    Address, Basis, CalicoGuard, Device, NamedAddress, NamedRule, PolicyMatch, RouteDecision, TrafficSide,
    UntrackedLoses,
};
use crate::{ClockSync, flow::QueueFate};

/// What became of the connection, for the finding's first line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered {
        after: Option<Duration>,
    },
    AnsweredByProxy,
    /// The handshake was answered, and its last packet then went astray.
    AckAstray,
    NoReplyYet,
    /// `tries` counts the packets that were seen.
    NoReply {
        tries: Option<u32>,
    },
    Refused,
    Dropped {
        place: String,
    },
    NeverReached {
        node: String,
    },
    NothingArrived,
    /// The connection opens, and the API server would refuse the certificate.
    NotTrusted,
    NothingSent,
    NameNotResolved,
    /// The connection opened, and a packet of this size got no answer.
    LargePacketLost {
        size: u32,
    },
    LargeRepliesDoNotFit,
    /// The connection opened, and the finding is about what came after.
    FailedAfterHandshake,
    DnsCode(String),
    HttpStatus(u16),
    /// Of so many connections, some failed or needed another SYN.
    Sometimes {
        affected: u32,
        of: u32,
    },
    Loss(super::Loss),
    /// No traffic was needed to find it.
    FromState,
    /// It was found by taking a packet that was never sent through the rules and routes.
    DryRun,
}

/// What the culprit does to the traffic.
#[derive(Clone, Debug)]
pub enum Effect {
    /// The pod or node dropped the finding's packet.
    Dropped {
        place: String,
    },
    /// It rejected the packet, or dropped it if no error came back.
    Rejected {
        place: String,
    },
    DropsForwardedTraffic,
    DropsEveryFrame,
    /// `owner` is the ENI that has the address.
    LeftByWrongEni {
        source: IpAddr,
        used: Device,
        owner: Option<Device>,
    },
    LeavesByWrongEni {
        pod: String,
    },
    OutboundLeavesByWrongEni {
        pod: String,
    },
    LeftWithPodAddress {
        source: IpAddr,
        device: Device,
    },
    /// The pod can neither send nor receive.
    CutOff {
        pod: String,
    },
    /// The unspecified address stands for all that a default route leads to.
    CannotReach {
        address: IpAddr,
    },
    NoWayToPeer {
        block: ipnet::IpNet,
    },
    SentElsewhere,
    UnknownTo {
        node: String,
    },
    LeftWithForeignSource {
        source: IpAddr,
    },
    IgnoresArp,
    TakesPacketsOf {
        pod: String,
    },
    ReplyBypassesNode,
    /// The node took the packet for one of its own sockets.
    StayedUntranslated,
    Unreachable {
        pod: String,
    },
    CannotSend,
    /// Routing would send a reply out by another device than the one that the packet came in by.
    FailedReversePath {
        entry: Device,
    },
    TableFull {
        table: KernelTable,
        entries: i64,
        place: String,
    },
    TableNearlyFull {
        table: KernelTable,
        entries: i64,
    },
    PacketTooBig {
        place: String,
        size: u32,
    },
    /// `overhead` is what a tunnel adds to the sender's packets.
    FullSizeTooBig {
        sender: String,
        mtu: u32,
        overhead: Option<u32>,
    },
    ReplyNotTranslatedBack,
    BridgedServicesFail,
    /// `device` is the pod's interface on a second network.
    OffNetwork {
        pod: String,
        device: Device,
    },
    NotSentBackToCaller,
    CannotCallItself {
        pod: String,
    },
    LeftUntranslated {
        device: Device,
    },
    /// The rules sent a new connection to an address that is no endpoint of the Service.
    SentToGoneBackend,
    ResetByNode,
    NewConnectionsIgnored,
    TargetNotTested,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelTable {
    Conntrack,
    Neighbour,
}

/// A further sentence of the summary.
#[derive(Clone, Debug)]
pub enum Note {
    AnsweredUnseen,
    OnlyHandshakeTried,
    PathsNotKept,
    FullSizePassed {
        bytes: u32,
        both_ways: bool,
    },
    /// The server's node has sent a small packet and one of this size, and only the small one came.
    EchoLost(u32),
    /// Packets of `full` bytes are too large, and an ICMP error says so.
    MtuDiscovered {
        full: u32,
        mtu: u32,
    },
    SizeUntested,
    /// How many more SYNs one connection needed.
    SynRepeated(u32),
    PartedWays {
        first: Device,
        later: Device,
    },
    /// The server's packets can have `size` bytes. `was_tried` says that a ping's reply of that size was lost.
    LargeReplies {
        size: u32,
        was_tried: bool,
    },
    /// A client's data never came, and the pod's MTU lets clients send more than the uplink takes.
    AsksForTooMuch {
        mtu: u32,
    },
    /// The server has sent this many bytes that never came.
    ReplyMissing(u32),
    /// The TTLs that the SYN-ACK and the reset came with.
    ResetTtl {
        server: u8,
        reset: u8,
    },
    NetworkIsFine,
    ThroughProxy,
    /// What became of the request that the proxy took.
    ProxyEnded(podpath_model::WebCheck),
    /// The network carries a connection that skips the proxy.
    PassesWithoutProxy,
    /// Connections straight to the backends failed, where the application's own way works.
    OnlyIndirectFails,
    AnswersForCluster,
    Ndots(u32),
    TooEarly,
    OneWay,

    /// What the reset or ICMP error was, and how an application reports it.
    ErrorReply,
    NoErrorReplySeen,
    ByRule(Box<NamedRule>),
    NoRuleAccepted,
    /// It stands in the way too, so no command is given for the first.
    NextRule(Box<NamedRule>),
    CalicoGuard(CalicoGuard),
    Policy(Vec<PolicyMatch>),
    PoliciesDeny(Box<super::PolicyCheck>),
    /// They deny it, and nothing shows that they are enforced.
    PoliciesMayDeny(Box<super::PolicyCheck>),
    PoliciesNotEnforced(Box<super::PolicyCheck>),
    /// The datapath dropped it all the same.
    PoliciesAllow,
    OnlyIpBlockAllows(Box<super::PolicyCheck>),
    MeshPort {
        mesh: super::Mesh,
        port: u16,
    },
    /// The packet's source is a node's address on such a device: this node's own, or another's.
    SourceIsOn {
        source: IpAddr,
        is_own: bool,
        device: Device,
    },
    Queued {
        number: u16,
        fate: QueueFate,
    },
    NoTransparentProxy {
        port: u16,
    },
    Untracked(UntrackedLoses),
    LocalDnsCacheHasAddress(IpAddr),
    CiliumReason(u8),
    MayBeNetworkPolicy,
    WhyInvalid,
    ResetMayEndConnection,
    ClashCauses,
    /// The backends that the rules give today.
    RulesNowGive(Vec<Endpoint>),
    EntryNeverExpires,

    MacChangedAfterPinning,
    /// `is_vpc` says that the AWS VPC CNI set the pod up.
    SourceCheck {
        is_vpc: bool,
    },
    /// The SYN left by this device, and later packets by another.
    SynLeftBy(Device),
    /// The packet had been sent to this address.
    SentBackBy(IpAddr),
    /// Where the packet would go without the culprit.
    Otherwise(RouteDecision),
    MarkedBy(Box<NamedRule>),
    /// What the packet met at the address that it was misdirected to.
    There(super::Culprit),
    /// That node's routes or tunnel entries have the address.
    StillKnownBy {
        node: String,
    },
    GatewayNeedsProxyArp,
    UnusedFdbEntry {
        mac: Mac,
        remote: IpAddr,
    },
    InstalledBy(Option<super::Program>),
    /// A chain that has the rule which was needed.
    NothingJumpsTo(String),
    RouteTried(RouteDecision),
    RouteBack {
        source: IpAddr,
        route: RouteDecision,
    },
    AdvertisementsIgnored,
    SmallPacketsPass,
    DummyDiscards(Device),
    LaterFragment,
    /// The TTL that the packet had when it was first seen.
    FirstTtl(u8),

    /// Each pod's name, and the reason that a container gives for not running.
    UnreadyPods(Vec<(ObjectName, Option<String>)>),
    Endpoints(Vec<IpAddr>),
    ServicePorts(Vec<(Protocol, u16)>),
    /// The address is no known ClusterIP, and only lies near this one.
    NearClusterIp(IpAddr),
    IpvsMayBeLocal,
    IpvsForgets,
    ListensOn(Vec<u16>),
    WaitingConnections(u32),
    UnreadBytes(u32),
    ProxyNotListening,

    /// The packet left by this device, and no answer came.
    NothingCameBack(Device),
    NeverReached {
        node: String,
        device: Device,
    },
    /// The tunnel device, if it was seen, and the far node's name, if the API knows it.
    Encapsulated {
        device: Option<Device>,
        outer: Tunnel,
        node: Option<String>,
    },
    /// The next suspect after the network.
    OrFarHost(IpAddr),
    OrSecurityGroup,
    OrSourceCheck,
    CameInTheClear,
    /// An AWS NIC counted packets that it queued or dropped.
    AllowanceRose {
        device: Device,
        counter: String,
        packets: u64,
    },
    OtherPacketsArrive,
    Sizes {
        largest_passed: u32,
        smallest_lost: u32,
    },
    MayBeCut,
    /// The name and kind of each tunnel device that is up.
    OwnTunnels(Vec<(String, LinkKind)>),
    ChecksumSuspects,
    TunnelRefusalCauses,
    NoHandshake(Device),
    /// How many peers the WireGuard device has.
    AllowedIps {
        peers: usize,
    },
    /// The selector of the IPsec policy.
    WantedByPolicy {
        src: ipnet::IpNet,
        dst: ipnet::IpNet,
    },
    DroppedCiphertext {
        encapsulation: Encapsulation,
        from: IpAddr,
        to: IpAddr,
    },

    NeitherAnsweredNorDropped,
    NoDropFollowed,
    /// Those nodes were traced, and dropped none of it.
    LossMeasured {
        loss: super::Loss,
        nodes: Vec<String>,
    },
    CannotFollow,
    NoPacketSeen,
    UdpMayNeverReply,
    LostEvents(u64),
    NotFollowed,
    MissingProbe(KernelProbe),
    NamesTried(Vec<String>),
    /// The latest warning among the pod's Kubernetes events.
    PodEvent(String),
    CniGaveNoAddress,
    PodGone,
    /// The address that the CNI gave the pod.
    OwnNetworkStack(IpAddr),
    SocketSaid(String),
    /// A balancer at the socket fails a call so, and the API has not said whether the Service has endpoints.
    MayHaveNoBackend,
    /// Only the node's view of the Service is known.
    MayBeLocal,
    NestedMss,
    HasAddressAndRoute,
    Inbound(super::InboundNote),
}

#[derive(Clone, Debug)]
pub struct Evidence {
    pub basis: Basis,
    pub fact: Fact,
}

/// Something that supports a finding.
#[derive(Clone, Debug)]
pub enum Fact {
    /// The node's state shows the culprit itself.
    CulpritInState,
    DryRun,
    Resolved {
        server: Endpoint,
        name: String,
        address: IpAddr,
    },
    /// The connection went straight to a backend of this address.
    TriedDirectly(Endpoint),
    PastProxy(podpath_model::Exemption),
    BalancedAtSocket {
        asked: Address,
        used: NamedAddress,
    },
    SocketError(String),
    PodEvent(String),
    SentOn {
        device: Device,
        packet: Tuple,
    },
    OuterPacket(Tunnel),
    ErrorReplyFrom(IpAddr),
    RepliesThroughTunnel {
        peer: IpAddr,
    },
    /// That many connections between the same two ends have worked, the last of them after this one failed.
    OthersAnswered(u32),
    FrameAddressedTo {
        sent_to: Mac,
        device: Device,
        device_mac: Mac,
    },
    NeighbourEntry(NeighbourEntry),
    CniResult {
        pod: String,
        eni: u32,
        table: TableId,
    },
    /// With no CNI result to go by, the table that a rule names is taken to be an ENI's.
    TableOfRule {
        source: IpAddr,
        table: TableId,
    },
    LastRuleToAct(Box<NamedRule>),
    NoRuleActed(Box<NamedRule>),
    RuleMatches(Box<NamedRule>),
    NoRuleMatches,
    SeveralBackends {
        in_use: Vec<FirewallBackend>,
        matched: FirewallBackend,
    },
    NoConntrackEntry,
    ConntrackExpectsReply(Tuple),
    CiliumReason(u8),
    QdiscDrops(u32),
    ListenOverflows(u64),
    CounterRose(u64),
    PodHasOwnFault(String),
    SelectedByPolicies(PolicySelection),
    LargestArrival {
        node: String,
        bytes: u32,
    },
    /// The node's records cover the time and the traffic, and do not have the packet.
    NeverArrived {
        node: String,
        clocks: ClockSync,
    },
    /// The node's records do not have the packet, and need not have.
    ArrivalUnknown {
        node: String,
        gap: CoverageGap,
    },
}

#[derive(Clone, Debug)]
pub struct NeighbourEntry {
    pub place: String,
    pub device: Device,
    pub address: IpAddr,
    pub mac: Mac,
    pub is_permanent: bool,
}

/// The NetworkPolicies that limit one side of a pod's traffic.
#[derive(Clone, Debug)]
pub struct PolicySelection {
    pub pod: ObjectName,
    pub side: TrafficSide,
    pub policies: Vec<String>,
}

/// Why a node might not have seen a packet that did reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoverageGap {
    ClocksUnrelated,
    FilteredOut,
    NotTracingThen,
    LostEvents,
    NoDeviceProbes,
    Summed,
}

/// Something that was checked and found right, before the blame went elsewhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuledOut {
    /// The pod's links, address, gateway and routes.
    Wiring {
        pod: String,
    },
    WayOut {
        node: String,
        to: IpAddr,
        has_tunnel: bool,
    },
    /// The node's drops were traced, and the packet was not among them.
    Drop {
        node: String,
    },
}

/// A change to a route, rule, link or neighbour on a failed packet's way.
#[derive(Clone, Debug)]
pub struct RecentChange {
    pub place: String,
    pub change: Change,
    /// How long before the packet was sent.
    pub before: Duration,
    /// The process that made it.
    pub by: Option<String>,
}
