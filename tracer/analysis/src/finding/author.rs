//! The programs that undo a CNI's work.

use super::Device;

/// What changed a route, a rule or a MAC, as far as the evidence goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Author {
    /// `was_seen` says that it was recorded making the change. Otherwise it is only known to run on the node.
    Networkd {
        was_seen: bool,
        keeps_foreign_rules: bool,
    },
    NetworkManager {
        was_seen: bool,
    },
    /// NetworkManager's helper for cloud instances, known by its route tables.
    NmCloudSetup,
    /// Any other process that was recorded making the change, with its pid.
    Process(String),
    /// Whatever has given this secondary ENI routes that are not the CNI's.
    ManagerOf(Device),
    UnknownOfRouting,

    Udevd,
    /// udevd runs, and is set to leave the MACs of veths alone.
    NotUdevd,
    UnknownOfMac,
}
