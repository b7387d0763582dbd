//! The records that everything downstream is computed from, and the node state they add up to.

mod api_cache;
mod attempt;
mod budget;
mod change;
mod check;
pub mod connectivity;
mod coverage;
mod dns;
mod encryption;
mod event;
mod filter;
mod firewall;
mod gaps;
mod header;
mod inbound;
mod latency;
mod names;
mod netns;
mod network_policy;
mod packet;
mod reading;
mod roles;
mod routing;
mod sample;
mod service_rules;
mod snapshot;
pub mod spec;
mod state;
pub mod testing;
mod time;
mod tunnel;
mod turnover;

use std::sync::Arc;

pub use api_cache::*;
pub use attempt::*;
pub use budget::*;
pub use change::*;
pub use check::*;
pub use coverage::*;
pub use dns::*;
pub use encryption::*;
pub use event::*;
pub use filter::*;
pub use firewall::*;
pub use gaps::*;
pub use header::*;
pub use inbound::*;
pub use latency::*;
pub use names::*;
pub use netns::*;
pub use network_policy::*;
pub use packet::*;
pub use reading::*;
pub use roles::*;
pub use routing::*;
pub use sample::*;
pub use service_rules::*;
pub use snapshot::*;
pub use state::*;
pub use time::*;
pub use tunnel::*;
pub use turnover::*;

#[derive(Clone, Debug)]
pub enum Record {
    /// The first record of every stream.
    Node {
        name: String,
        netns: NetnsId,
    },
    Coverage(Coverage),
    /// The whole state of the node's or a pod's namespace, replacing the one before.
    Netns(Arc<Netns>),
    NetnsGone(NetnsId),
    /// This process made the latest change to that entry of the node's.
    ChangedBy {
        entry: RoutingEntry,
        process: String,
    },
    EnaAllowanceRise(EnaAllowanceRise),
    Pods(Arc<[Pod]>),
    Services(Arc<[Service]>),
    Api(Arc<[ApiChange]>),
    Snapshot(Arc<NetnsSnapshot>),
    /// What the kernel reports from now on.
    Selection(Selection),
    Probe(ProbeStep),
    Packet(Arc<PacketEvent>),
    FlowCounters(FlowCounters),
    DropCounter(DropCounter),
    QueueWait(QueueWait),
    HookVerdict(HookVerdict),
    /// An nftables rule matched the packet in this buffer.
    RuleActed {
        buffer: BufferId,
        handle: u64,
    },
    Route(RouteStep),
    /// A recording has this in place of those connections' events.
    Summed(Arc<ConnectionSum>),
    Lost(LostEvents),
    /// Every event before this time has been delivered.
    Tick(Time),
}

/// What the analysis asks a live node for. The answers come back as records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// A finding waits for this namespace's firewall rules, sysctls and sockets.
    Snapshot(NetnsId),
    /// Packets from this address fail, and the kprobes might say why.
    DeepProbes(std::net::IpAddr),
    /// A packet waits for its answer, and the end of its path was not seen. Its next copy should be followed.
    Following,
    /// Another node's `why` has tested a size on a connection to this namespace. The same can be sent back.
    Echo { netns: NetnsId, handshake: Handshake, payload: u32 },
}

impl Record {
    #[inline]
    pub fn tick(&self) -> Option<Time> {
        if let Self::Tick(time) = self { Some(*time) } else { None }
    }

    /// Whether a probe made it.
    #[inline]
    pub fn is_event(&self) -> bool {
        matches!(
            self,
            Self::Packet(_)
                | Self::HookVerdict(_)
                | Self::RuleActed { .. }
                | Self::Route(_)
                | Self::FlowCounters(_)
                | Self::DropCounter(_)
                | Self::QueueWait(_)
        )
    }
}
