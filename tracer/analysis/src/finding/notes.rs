//! The sentences that follow a summary's first.

use std::net::IpAddr;

use podpath_model::{Encapsulation, Endpoint, KernelProbe, LinkKind, Mac, ObjectName, Protocol, Tunnel};

use super::{CalicoGuard, Device, NamedRule, PolicyMatch, RouteDecision, UntrackedLoses};
use crate::flow::QueueFate;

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
    AwaitsNeighbour,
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
    Symptom(super::SymptomNote),
}
