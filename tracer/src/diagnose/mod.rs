//! From flows and the node's state to findings. Each family of causes has a file in `causes`.

mod analysis;
mod attempt;
mod case;
mod causes;
mod finding;
mod hops;
mod route;
mod words;

pub use analysis::Analysis;
pub use attempt::{Inquiry, Patience, without_address};
pub use finding::{Basis, Cause, Finding, Verdict};
pub use hops::{Hop, HopStep};
pub use words::{destination_label, source_label};
