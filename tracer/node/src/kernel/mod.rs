//! The node's state, read from the kernel's own interfaces. Nothing here changes it, not even by loading a module.

mod allowances;
mod author;
mod changes;
mod firewall;
mod host;
mod ipvs;
mod namespace;
mod netlink;
mod privilege;
mod routing;
mod settings;
mod sockets;
mod symbols;
mod traffic_control;
pub mod versions;

pub use allowances::allowances;
pub use author::Authors;
pub use changes::{Change, Changes};
pub use firewall::{Excerpt, Firewall, Revision};
pub use host::Host;
pub use ipvs::virtual_services;
pub use namespace::{Locator, NetnsHandle};
pub use privilege::is_privileged;
pub use routing::Routing;
pub use settings::sysctls;
pub use sockets::{listen_overflows, listeners};
pub use symbols::Symbols;
