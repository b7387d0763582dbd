//! The records that everything downstream is computed from, and the node state they add up to.

mod attempt;
mod catalog;
mod change;
mod coverage;
mod firewall;
mod inspection;
mod names;
mod netns;
mod packet;
mod routing;
mod sighting;
mod state;
mod time;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use attempt::*;
pub use catalog::*;
pub use change::*;
pub use coverage::*;
pub use firewall::*;
pub use inspection::*;
pub use names::*;
pub use netns::*;
pub use packet::*;
pub use routing::*;
pub use sighting::*;
pub use state::*;
pub use time::*;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// Comes first.
    Node {
        name: String,
        netns: NetnsId,
    },
    Coverage(Coverage),
    /// The whole state of the node's or a pod's namespace, replacing the one before.
    Netns(Arc<Netns>),
    NetnsGone(NetnsId),
    /// This process made the latest change to that entry of the node's.
    Author {
        entry: RoutingEntry,
        process: String,
    },
    Excess(Excess),
    Pods(Arc<[Pod]>),
    Services(Arc<[Service]>),
    Catalog(Arc<[CatalogChange]>),
    Inspection(Arc<Inspection>),
    /// What the kernel reports from now on.
    Selection(Selection),
    Inquiry(InquiryStep),
    // A recording has a compact form for these two.
    #[serde(skip)]
    Sighting(Arc<Sighting>),
    #[serde(skip)]
    Tally(Tally),
    DropTally(DropTally),
    Verdict(HookVerdict),
    /// An nftables rule matched the packet in this buffer.
    RuleActed {
        buffer: BufferId,
        handle: u64,
    },
    Route(RouteStep),
    /// This many more events were lost before `time`.
    Lost {
        time: Time,
        events: u64,
    },
    /// Every event before this time has been delivered.
    Tick(Time),
}

impl Record {
    pub fn tick(&self) -> Option<Time> {
        if let Self::Tick(time) = self { Some(*time) } else { None }
    }

    /// Whether a probe made it.
    pub fn is_event(&self) -> bool {
        matches!(
            self,
            Self::Sighting(_)
                | Self::Verdict(_)
                | Self::RuleActed { .. }
                | Self::Route(_)
                | Self::Tally(_)
                | Self::DropTally(_)
        )
    }
}
