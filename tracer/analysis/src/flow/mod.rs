//! From records to packet journeys, and from journeys to flows.

mod activity;
mod arrival;
mod backends;
mod deadlines;
mod decision;
mod dns_stats;
mod dormant;
mod drop_kind;
mod drops;
mod filter;
mod history;
mod identity;
mod journey;
mod landmarks;
mod losses;
mod made_up;
mod parties;
mod path;
mod serial;
mod servers;
mod siblings;
mod table;
mod tracker;
mod traffic;

pub use activity::{Activity, SLOT_NANOSECONDS, SLOTS};
pub use backends::BackendCounts;
pub use decision::Decision;
pub use dns_stats::{DnsExchange, DnsStats, ReplicaKey, ReplicaStats, SearchCost};
pub use drop_kind::{DropDetails, DropKind, QueueFate, queue_fate};
pub use drops::{found_no_tcp_socket, is_harmless};
pub use history::{
    Crossing, Direction, Failure, FailureKind, Flow, FlowId, Health, Pause, REPLY_TIMEOUT, REPLY_TIMEOUT_IN_TRANSIT,
    Reset, Symptom, SymptomKind,
};
pub use journey::PathStep;
pub use landmarks::Landmarks;
pub use parties::Parties;
pub use path::{End, FailureKey, Path, subinterface_taking};
pub use table::Flows;
pub use traffic::{Pair, Tally, Way};
