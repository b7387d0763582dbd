//! What probes report about packets.

use std::{fmt, sync::Arc};

use serde::Serialize;

use super::{DnsMessage, Endpoint, IfIndex, Mac, NetnsId, ObjectName, Packet, Time, Tuple};

/// Stands for an skb's address without revealing it. The kernel reuses addresses at once, so it names no packet alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub u64);

/// A packet as one probe saw it.
#[derive(Clone, Debug)]
pub struct PacketEvent {
    pub time: Time,
    pub buffer: BufferId,
    /// The kernel has followed this buffer here from an earlier event.
    pub followed: bool,
    pub point: Point,
    /// `None` when a socket drops a packet that no longer points to its namespace.
    pub netns: Option<NetnsId>,
    pub device: Option<IfIndex>,
    pub packet: Packet,
    pub conntrack: Option<Conntrack>,
    /// One of [`connection_state`](super::connection_state).
    pub connection_state: u32,
    /// The device it last came in by.
    pub ingress: Option<IfIndex>,
    /// The device of the route attached to it.
    pub routed_to: Option<IfIndex>,
    pub mark: u32,
    pub frame: Option<Frame>,
    /// The totals of its direction of its flow at this point, where the kernel counts.
    pub counts: Option<Counts>,
    /// It repeats TCP sequence numbers that this point has seen.
    pub repeat: bool,
    /// Not every device was watched at the time, so the packet's later hops may have gone unseen.
    pub while_counting: bool,
    /// The pod on the host network whose socket sent it.
    pub sender: Option<Arc<ObjectName>>,
    /// One of its ends is a socket of the podpath that is tracing, such as its connection to the API server.
    pub is_podpaths: bool,
    /// Only the packet's first event has it.
    pub dns: Option<Arc<DnsMessage>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Point {
    Receive(Observer),
    Transmit(Observer),
    Netfilter { hook: NetfilterHook, call: HookCall },
    Encapsulate,
    Decapsulate,
    Drop(DropSite),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Observer {
    Tc,
    Tracepoint,
    Kprobe,
    /// The filter of a packet socket.
    Socket,
    /// Nothing saw it. It follows from the event before, or from the node's state.
    Inferred,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DropSite {
    /// The kernel's name for the reason, less `SKB_DROP_REASON_`. `None` if it gave none.
    pub reason: Option<Arc<str>>,
    /// The kernel function that freed it.
    pub function: Option<Arc<str>>,
    /// The device had classed the frame as meant for another MAC.
    pub other_host: bool,
    /// It had left the device layer for a socket.
    pub in_socket: bool,
    /// The scratch byte in which Cilium leaves its reason. It means nothing unless Cilium dropped the packet.
    pub tc_code: u8,
}

impl DropSite {
    /// Whether the packet waited for a neighbour that failed, and was freed with the reason of a harmless purge. The
    /// kernel does that if another packet for the neighbour comes while it empties the queue.
    pub fn purges_failed_neighbour(&self) -> bool {
        (self.reason.as_deref(), self.function.as_deref()) == (Some("QUEUE_PURGE"), Some("neigh_invalidate"))
    }

    /// Whether it frees a sniffer's clone, a piece that GRO merged into another packet, or what was left in a socket
    /// that closed. The kernel programs stop reporting such a site, so only its function and its reason may decide.
    pub fn frees_spare_copy(&self) -> bool {
        const FUNCTIONS: [&str; 11] = [
            "skb_release_data",
            "packet_",
            "tpacket_",
            "raw_",
            "rawv6_",
            "skb_queue_purge",
            "skb_rbtree_purge",
            "sk_stream_kill_queues",
            "inet_sock_destruct",
            "udp_destruct",
            "udpv6_destruct",
        ];
        matches!(self.reason.as_deref(), Some("QUEUE_PURGE" | "PACKET_SOCK_ERROR")) && !self.purges_failed_neighbour()
            || self
                .function
                .as_deref()
                .is_some_and(|function| FUNCTIONS.iter().any(|start| function.starts_with(start)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NetfilterHook {
    pub family: u8,
    pub number: u8,
}

impl NetfilterHook {
    const NETDEV: u8 = 5;
    const BRIDGE: u8 = 7;

    pub const PREROUTING: u8 = 0;
    pub const INPUT: u8 = 1;
    pub const FORWARD: u8 = 2;
    pub const OUTPUT: u8 = 3;
    pub const POSTROUTING: u8 = 4;

    /// The hooks of a device, which tables of the netdev family use.
    pub const INGRESS: Self = Self { family: Self::NETDEV, number: 0 };
    pub const EGRESS: Self = Self { family: Self::NETDEV, number: 1 };

    pub fn bridge(number: u8) -> Self {
        Self { family: Self::BRIDGE, number }
    }

    pub fn is_bridge(self) -> bool {
        self.family == Self::BRIDGE
    }

    /// Of either IP family.
    pub fn ip(number: u8) -> Self {
        Self { family: 1, number }
    }

    pub fn precedes_routing(self) -> bool {
        matches!(self.number, Self::PREROUTING | Self::OUTPUT)
    }

    pub fn is_ip(self) -> bool {
        !matches!(self.family, Self::NETDEV | Self::BRIDGE)
    }
}

impl fmt::Display for NetfilterHook {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING", "ingress"];
        let name = names.get(usize::from(self.number)).unwrap_or(&"hook");
        match self.family {
            Self::NETDEV => f.write_str(if self.number == 0 { "netdev ingress" } else { "netdev egress" }),
            Self::BRIDGE => write!(f, "bridge {name}"),
            _ => f.write_str(name),
        }
    }
}

/// Names one run of a netfilter hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HookCall(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct HookVerdict {
    pub call: HookCall,
    pub result: HookResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HookResult {
    Accept,
    Drop,
    /// Queued, or carried on by the hook itself, as bridge netfilter and IPVS do.
    Taken,
}

/// The connection that conntrack assigned the packet to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conntrack {
    pub original: Tuple,
    pub reply: Tuple,
    pub is_reply: bool,
}

impl Conntrack {
    pub fn has_nat(&self) -> bool {
        self.reply != self.original.reversed()
    }

    /// The packet's tuple before this namespace translated it.
    pub fn untranslated(&self) -> Tuple {
        if self.is_reply { self.reply } else { self.original }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub dst: Mac,
    pub src: Mac,
    /// The address that the device had at that moment.
    pub device: Mac,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub packets: u64,
    pub bytes: u64,
    pub retransmissions: u32,
    /// The latest TCP acknowledgement.
    pub ack: Option<u32>,
    /// A FIN or a reset has passed.
    pub closed: bool,
    /// Recordings in formats 1 and 2 have zeroes.
    pub data: TcpData,
    /// A FIN has passed.
    pub finished: bool,
    /// When the first TCP data passed.
    pub first_data: Option<Time>,
    /// Set while the sender of these packets advertises no room for TCP data.
    pub zero_window_since: Option<Time>,
}

/// TCP's data in bytes, which offloads do not change as they do the number of packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpData {
    /// With the retransmissions.
    pub sent: u64,
    /// It came after later data, or for a second time.
    pub repeated: u64,
    /// It had not come when later data did.
    pub skipped: u64,
}

impl TcpData {
    pub fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            sent: operation(self.sent, other.sent),
            repeated: operation(self.repeated, other.repeated),
            skipped: operation(self.skipped, other.skipped),
        }
    }
}

/// The totals at a device, after packets that were counted but not followed.
#[derive(Clone, Copy, Debug)]
pub struct FlowCounters {
    pub time: Time,
    pub tuple: Tuple,
    pub counts: Counts,
}

/// The total at a drop site, after drops that were counted but not reported.
#[derive(Clone, Copy, Debug)]
pub struct DropCounter {
    /// The time of the event that it continues.
    pub after: Time,
    pub tuple: Tuple,
    pub packets: u64,
}

/// A followed packet has waited in a device's qdisc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueWait {
    pub enqueued: Time,
    pub dequeued: Time,
    pub tuple: Tuple,
    pub netns: NetnsId,
    pub device: IfIndex,
}

impl QueueWait {
    pub fn duration(&self) -> std::time::Duration {
        self.dequeued.since(self.enqueued)
    }
}

/// The totals of TCP connections between the same ends that were answered and closed without any trouble.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionSum {
    /// When the latest of them began.
    pub time: Time,
    /// As the clients sent it, with 0 as their port.
    pub tuple: Tuple,
    /// Where DNAT sent them.
    pub backend: Option<Endpoint>,
    pub connections: u64,
    pub request: Counts,
    pub reply: Counts,
}
