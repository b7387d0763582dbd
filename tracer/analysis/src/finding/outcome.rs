//! What became of the traffic. A summary reads "CULPRIT, so EFFECT. NOTE. NOTE."

use std::{net::IpAddr, time::Duration};

use super::Device;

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
    /// With `is_worsening`, the connection has had a finding about a shorter wait.
    Queued {
        wait: Duration,
        is_worsening: bool,
    },
    Reset {
        idle: Option<super::IdleTime>,
    },
    ZeroWindow,
    NoResponse,
    SlowResponse(Duration),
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
