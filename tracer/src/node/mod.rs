//! The node's state, read from the kernel's own interfaces. Nothing here changes it, not even by loading a module.

mod changes;
mod firewall;
mod host;
mod namespace;
mod netlink;
mod privilege;
mod routing;
mod settings;
mod sockets;
mod symbols;

pub use changes::{Change, Changes};
pub use firewall::{Excerpt, Firewall, Revision};
pub use host::Host;
pub use namespace::{Locator, NetnsHandle};
pub use privilege::is_privileged;
pub use routing::Routing;
pub use settings::{neighbour_entries, sysctls};
pub use sockets::{listen_overflows, listeners};
pub use symbols::Symbols;
