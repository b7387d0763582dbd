//! Findings and flows, for people and for programs.

pub mod about;
pub mod check;
mod clean;
pub mod diff;
pub mod json;
pub mod markdown;
pub mod nodes;
mod parting;
mod path_nodes;
pub mod pcapng;
mod repeats;
mod sheet;
pub mod text;
pub mod tui;
pub mod words;

pub use clean::clean;
pub use repeats::Repeats;
pub use words::{counted, coverage_notes};
