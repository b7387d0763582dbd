//! Whether podpath has the capabilities that it needs.

use rustix::thread::{CapabilitySet, capabilities};

/// Whether the calling thread may enter namespaces and read their firewalls. The same capabilities cover BPF.
pub fn is_privileged() -> bool {
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN;
    capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
}
