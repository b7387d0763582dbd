//! One file for each part of the screen. `layout` says where each goes.

pub mod empty;
pub mod flow_table;
pub mod header;
pub mod help;
pub mod node;
pub mod prompt;
pub mod status;
pub mod timeline;
