//! The node's state, read from the kernel's own interfaces. Nothing here changes it, not even by loading a module.
//!
//! A read that fails returns its error. An empty result means that there is nothing, or that the subsystem is not loaded.

mod changes;
mod daemons;
mod ena;
pub(crate) mod error;
mod firewall;
mod host;
mod ipsec;
mod ipvs;
mod links;
mod namespace;
mod netlink;
mod port_owners;
mod privilege;
mod routing;
mod sockets;
mod symbols;
mod sysctls;
mod traffic_control;
pub mod versions;
mod wireguard;

pub use changes::{Change, Changes};
pub use daemons::network_daemons;
pub use ena::allowance_counters;
pub use firewall::{Excerpt, Firewall, Revision, with_ipsets};
pub use host::Host;
pub use ipsec::ipsec;
pub use ipvs::virtual_services;
pub use namespace::{Locator, NetnsHandle};
pub use port_owners::PortOwners;
pub use privilege::is_privileged;
pub use routing::Routing;
pub use sockets::{listen_overflows, listeners};
pub use symbols::Symbols;
pub use sysctls::sysctls;
pub use wireguard::wireguard_peers;
