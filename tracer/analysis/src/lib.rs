//! From records to flows, and from flows and the node's state to findings.
//!
//! A failed flow becomes a `case`, every one of the `causes` is run on it, and `explain` makes a [`Finding`] of the
//! strongest. Findings are data: podpath-view puts them into words.

mod analysis;
mod applied_by;
mod author;
mod case;
mod causes;
mod changes;
pub mod check;
mod cluster;
mod datapaths;
mod doctor;
mod dry_run;
mod expected;
mod explain;
mod finding;
pub mod firewall;
pub mod flow;
mod hops;
mod names;
mod network_policies;
pub mod playback;
mod prefetch;
mod ranking;
mod recent_causes;
mod route;
mod snapshots;
pub mod testing;
mod turnover;
mod why;

pub use analysis::Analysis;
pub use causes::{ALL as CAUSES, Cause, Class};
pub use cluster::{ClockOffset, ClockSync, Cluster, DnsReplica, DnsSummary, FlowRef, FlowSummary, Member, PairSummary};
pub use doctor::Checked;
pub use finding::*;
pub use names::netns_name;
pub use ranking::rank;
