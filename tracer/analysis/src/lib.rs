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
pub mod firewall;
pub mod flow;
mod hops;
pub mod playback;
mod probe_run;
mod ranking;
mod route;
mod snapshots;
pub mod testing;
mod words;

pub use analysis::Analysis;
pub use case::evidence_at;
pub use causes::dns::NO_SUCH_NAME;
pub use cluster::{ClockOffset, ClockSync, Cluster, FlowRef, FlowSummary, Member};
pub use finding::{Basis, Cause, Conclusion, Evidence, Finding, Verdict};
pub use hops::{Hop, HopStep};
pub use ranking::rank;
pub use route::RouteDecision;
pub use words::{counted, destination_label, netns_label, shell_word, source_label, table_label};
