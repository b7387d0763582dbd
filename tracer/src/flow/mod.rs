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

pub use activity::{Activity, SLOTS};
pub use backends::Score;
pub use decision::Decision;
pub use drops::{Reason, found_no_tcp_socket, is_harmless, reason};
pub use filter::{Filter, PodSelector};
pub use history::{Direction, Failure, FailureKind, Flow, FlowId, Health, PATIENCE, PATIENCE_IN_TRANSIT};
pub use journey::Step;
pub use parties::Parties;
pub use path::{End, Path};
pub use table::Flows;
pub use tracker::SETTLE;
