//! From flows and the node's state to findings. Each family of causes has a file in `causes`.

mod actors;
mod analysis;
mod attempt;
mod case;
mod causes;
mod changes;
mod cluster;
mod doctor;
mod finding;
mod firewall;
mod hops;
mod inquiry;
mod inspections;
mod ranking;
mod route;
mod words;

pub use analysis::Analysis;
pub use case::evidence_at;
pub use causes::dns::NO_SUCH_NAME;
pub use cluster::{Cluster, FlowRef, FlowSummary, Member, Placement, Tie};
pub use finding::{Basis, Cause, Conclusion, Evidence, Finding, Verdict};
pub use hops::{Hop, HopStep};
pub use ranking::rank;
pub use route::RouteDecision;
pub use words::{counted, destination_label, netns_label, shell_word, source_label, table_label};
