//! From records to packet journeys, and from journeys to flows.

mod activity;
mod backends;
mod decision;
mod drops;
mod filter;
mod history;
mod identity;
mod journey;
mod losses;
mod parties;
mod path;
mod serial;
mod table;
mod tracker;

pub use activity::{Activity, SLOT_NANOSECONDS, SLOTS};
pub use backends::Score;
pub use decision::Decision;
pub use drops::{Reason, found_no_tcp_socket, is_harmless, reason};
pub use history::{Direction, Failure, FailureKind, Flow, FlowId, Health, REPLY_TIMEOUT, REPLY_TIMEOUT_IN_TRANSIT};
pub use journey::PathStep;
pub use parties::Parties;
pub use path::{End, Path};
pub use table::Flows;
