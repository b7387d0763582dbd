//! podpath says where a Kubernetes pod's traffic dies, why, and what to change. docs/architecture.md has the map.
//!
//! This is a library only so that benchmarks and fuzzers can reach it. Nothing in it is a stable interface.

mod capture;
pub mod cli;
pub mod diagnose;
pub mod flow;
mod kube;
mod live;
mod node;
pub mod playback;
pub mod recording;
pub mod redact;
mod remote;
mod spec;
pub mod testing;
pub mod trace;
pub mod view;
