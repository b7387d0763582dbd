//! What user space tells the running programs.

use bytemuck::{Pod, Zeroable};

use crate::{headers::Tuple, parse::ParseSettings};

/// Values in the map of traced namespaces. Namespaces that are not in it are never reported on.
pub mod role {
    pub const NODE: u32 = 1;
    pub const POD: u32 = 2;
}

/// Bits in the map of the node's devices.
pub mod device {
    /// tc programs watch it, so the tracepoints keep quiet.
    pub const HAS_TC: u32 = 1 << 0;
    pub const TUNNEL: u32 = 1 << 1;
}

pub const MAX_FILTER_PORTS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    pub parse: ParseSettings,
    /// Bit `n` admits IP protocol `n`; 0 admits all.
    pub protocols: u64,
    /// The device and inode of podpath's pid namespace, in which `probing_thread` is numbered.
    pub pid_namespace: [u64; 2],
    /// Unused entries repeat the first; all zeroes admit every port.
    pub ports: [u16; MAX_FILTER_PORTS],
    /// Whether one end of a flow must be in the address map.
    pub by_address: u32,
    /// Follow every packet that the filter admits, from its first netfilter hook on.
    pub follow_all: u32,
    /// The route probes are attached, so hooks must say which packet is being routed.
    pub observe_routes: u32,
    /// The thread whose socket's route lookups are reported; 0 for none.
    pub probing_thread: u32,
}

impl Settings {
    #[inline(always)]
    pub fn filters(&self) -> bool {
        self.by_address != 0 || self.ports[0] != 0
    }

    #[inline(always)]
    pub fn admits_protocol(&self, protocol: u32) -> bool {
        self.protocols == 0 || self.protocols >> (protocol & 63) & 1 != 0
    }

    #[inline(always)]
    pub fn admits_ports(&self, tuple: &Tuple) -> bool {
        let [a, b, c, d] = self.ports;
        let listed = |port| port == a || port == b || port == c || port == d;
        a == 0 || listed(tuple.src_port) || listed(tuple.dst_port)
    }
}
