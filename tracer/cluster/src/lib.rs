//! The Kubernetes API, and podpath's pods on other nodes.

pub mod api;
pub mod launch;
pub mod remote;
