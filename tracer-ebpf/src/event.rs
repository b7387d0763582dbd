//! What the kernel programs write to the ring buffer. Each event starts with its [`kind`].

use bytemuck::{Pod, Zeroable};

use crate::{
    counter::Counter,
    headers::{Address, Headers, Tuple},
    parse::Snap,
};

pub mod kind {
    pub const PACKET: u32 = 1;
    pub const VERDICT: u32 = 2;
    pub const RULE: u32 = 3;
    pub const LOOKUP: u32 = 4;
    pub const FIREWALL_RULE: u32 = 5;
    /// An [`SkbEvent`](super::SkbEvent) whose `counter` has the last totals of the connection that had these ports before.
    pub const REPLACED_COUNTER: u32 = 6;
    pub const QUEUE_WAIT: u32 = 7;
    pub const EVICTED_COUNTER: u32 = 8;
}

/// Where a packet was seen.
pub mod hook {
    pub const RECEIVE: u32 = 1;
    pub const TRANSMIT: u32 = 2;
    pub const DROP: u32 = 3;
    pub const NETFILTER: u32 = 4;
    pub const ENCAPSULATE: u32 = 5;
    pub const DECAPSULATE: u32 = 6;
}

/// Bits of [`SkbEvent::flags`].
pub mod flag {
    /// A tc program saw it, not a tracepoint.
    pub const BY_TC: u32 = 1 << 0;
    pub const HAS_MACS: u32 = 1 << 1;
    /// The packet was counted at this hook, and `counter` is filled.
    pub const COUNTED: u32 = 1 << 2;
    /// The receiving device marked it `PACKET_OTHERHOST`: its destination MAC is not the device's.
    pub const OTHER_HOST: u32 = 1 << 4;
    /// The kernel gave a drop reason.
    pub const HAS_REASON: u32 = 1 << 5;
    /// An earlier hook reported the same skb with the same header fingerprint.
    pub const FOLLOWED: u32 = 1 << 3;
    /// It has just been decrypted. `headers.outer` is the packet that it arrived as, `location` the time of that, and
    /// `detail` the device.
    pub const DECRYPTED: u32 = 1 << 6;
    /// A packet socket's filter saw it.
    pub const BY_SOCKET: u32 = 1 << 7;
    /// Not every device was watched at the time.
    pub const WHILE_COUNTING: u32 = 1 << 8;
}

/// The last totals of a counter that had to make room for another.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct EvictionEvent {
    pub kind: u32,
    pub padding: u32,
    pub key: u64,
    pub counter: Counter,
}

/// An `sk_buff` as one hook saw it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SkbEvent {
    pub kind: u32,
    pub hook: u32,
    pub time: u64,
    pub skb: u64,
    /// For a drop, the address of the code that freed it. For a netfilter hook, the id in [`VerdictEvent::call`].
    /// At a device, the epoch of a counter that pauses.
    pub location: u64,
    pub headers: Headers,
    /// Conntrack's tuples for the two directions.
    pub original: Tuple,
    pub reply: Tuple,
    pub counter: Counter,
    pub counter_key: u64,
    /// Where the counter is in its table.
    pub counter_place: u64,
    /// The id of the cgroup whose socket sent it, if that is in the node's own namespace; else 0.
    pub cgroup: u64,
    /// The namespace's inode. It is 0 for a dropped packet that has no device, route or socket left.
    pub netns: u32,
    pub ifindex: u32,
    /// The device that last received it.
    pub ingress: u32,
    /// The device of the route attached to it.
    pub routed_to: u32,
    pub mark: u32,
    pub flags: u32,
    /// The drop reason, or the netfilter family and hook as `family << 8 | hook`.
    pub detail: u32,
    /// `skb->cb[2]` as tc programs see it. Cilium leaves its drop code there.
    pub tc_control_word: u32,
    /// The payload of each packet that GSO cuts it into, or that GRO merged; else 0.
    pub segment_size: u32,
    /// The frame's destination and source MAC, then the device's own MAC. They are pairs of bytes, which take fewer moves.
    pub macs: [[u16; 3]; 3],
    /// The low bits of the skb's conntrack field: its `ip_conntrack_info`. [`HAS_CONNTRACK_ENTRY`] is added to them.
    pub conntrack_info: u16,
}

/// The first event of a packet that may be DNS, with the bytes that hold its header and question.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SkbEventWithBytes {
    pub event: SkbEvent,
    pub snap: Snap,
}

/// A followed packet has left a qdisc after a wait.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct QueueEvent {
    pub kind: u32,
    pub netns: u32,
    pub ifindex: u32,
    /// The `sk_buff`'s length.
    pub length: u32,
    pub enqueued: u64,
    pub dequeued: u64,
    pub tuple: Tuple,
}

/// How a netfilter hook ended. `result` is 1 for an accept, 0 for a queued or stolen packet, and negative for a drop.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct VerdictEvent {
    pub kind: u32,
    pub result: i32,
    pub call: u64,
}

/// An nftables rule matched the packet and ran its last expression.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FirewallRuleEvent {
    pub kind: u32,
    /// The rule's number within its table.
    pub handle: u32,
    pub skb: u64,
}

/// One step of a route decision: a rule that matched, or a table that was tried.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RouteEvent {
    pub kind: u32,
    /// The namespace's inode, or 0 if the probe's arguments do not lead to it.
    pub netns: u32,
    /// The packet being routed, or 0 when a socket looks up its route before it has a packet.
    pub skb: u64,
    pub src: Address,
    pub dst: Address,
    pub gateway: Address,
    pub mark: u32,
    /// The device that received the packet. It is 1 (loopback) for a locally generated packet.
    pub ingress: u32,
    pub table: u32,
    /// A rule's priority.
    pub priority: u32,
    /// A lookup's result: 0 or a negative errno.
    pub error: i32,
    pub device: u32,
}

pub const HAS_CONNTRACK_ENTRY: u16 = 8;

/// How many events a CPU could not report.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LossCounts {
    /// Their packets' addresses were put in a map.
    pub of_noted_flows: u64,
    pub of_any_flow: u64,
}
