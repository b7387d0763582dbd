//! From records to packet journeys, and from journeys to flows.

mod activity;
mod arrival;
mod backends;
mod decision;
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
mod siblings;
mod table;
mod tracker;
mod traffic;

pub use activity::{Activity, SLOT_NANOSECONDS, SLOTS};
pub use backends::BackendCounts;
pub use decision::Decision;
pub use drop_kind::{DropDetails, DropKind, QueueFate, queue_fate};
pub use drops::{found_no_tcp_socket, is_harmless};
pub use history::{Direction, Failure, FailureKind, Flow, FlowId, Health, REPLY_TIMEOUT, REPLY_TIMEOUT_IN_TRANSIT};
pub use journey::PathStep;
pub use landmarks::Landmarks;
pub use parties::Parties;
pub use path::{End, Path, subinterface_taking};
pub use table::Flows;
pub use traffic::{Pair, Tally};
