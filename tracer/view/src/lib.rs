//! Findings and flows, for people and for programs.

pub mod about;
mod clean;
pub mod json;
pub mod markdown;
pub mod nodes;
pub mod pcapng;
mod repeats;
mod sheet;
mod stations;
pub mod text;
pub mod tui;

pub use clean::clean;
pub use repeats::Repeats;
pub use sheet::coverage_notes;
