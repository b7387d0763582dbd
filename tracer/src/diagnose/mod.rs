//! From flows and the node's state to findings. Each family of causes has a file in `causes`.

mod actors;
mod analysis;
mod attempt;
mod case;
mod causes;
mod changes;
mod doctor;
mod finding;
mod firewall;
mod hops;
mod inspections;
mod ranking;
mod route;
mod words;

pub use analysis::Analysis;
pub use attempt::{Inquiry, Patience, without_address};
pub use causes::dns::{NO_SUCH_NAME, Refusal, refused as lookup_refused};
pub use doctor::examine;
pub use finding::{Basis, Cause, Finding, Verdict};
pub use hops::{Hop, HopStep};
pub use ranking::rank;
pub use words::{destination_label, source_label};
