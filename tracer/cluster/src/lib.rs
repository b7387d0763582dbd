//! The Kubernetes API, and podpath's pods on other nodes. Everything here runs on the caller's tokio runtime.

pub mod api;
pub mod launch;
pub mod plugin;
pub mod remote;
