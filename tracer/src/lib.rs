//! podpath's command line. docs/architecture.md has the map of the crates behind it.
//!
//! This is a library only so that the man page can be made from it. Nothing in it is a stable interface.

pub mod cli;
