//! The node's state, read from the kernel's own interfaces. Nothing here changes it, not even by loading a module.

mod changes;
mod firewall;
mod host;
mod namespace;
mod netlink;
mod nftables;
mod privilege;
mod routing;
mod symbols;
mod xtables;

pub use changes::{Change, Changes};
pub use firewall::{Firewall, FirewallRule, MapElement, Revision, address};
pub use host::Host;
pub use namespace::{Locator, NetnsHandle};
pub use privilege::is_privileged;
pub use routing::Routing;
pub use symbols::Symbols;
