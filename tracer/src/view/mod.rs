//! Findings and flows, for people and for programs.

mod clean;
pub mod json;
mod repeats;
mod sheet;
pub mod text;
pub mod tui;

pub use clean::clean;
pub use repeats::Repeats;
pub use sheet::coverage_notes;
