//! One file for each part of the screen. `layout` says where each goes.

pub mod compare;
pub mod dns;
pub mod empty;
pub mod finding;
pub mod flow_detail;
pub mod flow_table;
pub mod header;
pub mod help;
mod hop_details;
pub mod node;
pub mod path;
pub mod prompt;
pub mod status;
pub mod time;
pub mod timeline;
