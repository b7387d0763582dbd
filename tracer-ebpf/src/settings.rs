//! What user space tells the running programs.

use bytemuck::{Pod, Zeroable};

use crate::{headers::Tuple, parse::ParseSettings};

/// The size of the array of devices that have tc programs. A device's slot is its ifindex modulo this.
pub const TC_SLOTS: u32 = 1024;
pub const MAX_FILTER_PORTS: usize = 4;
pub const MAX_FILTER_ADDRESSES: u32 = 16_384;
pub const MAX_PODS: u32 = 4096;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    pub parse: ParseSettings,
    /// Bit `n` admits IP protocol `n`; 0 admits all.
    pub protocols: u64,
    /// The device and inode of podpath's pid namespace, in which `probing_thread` is numbered.
    pub pid_namespace: [u64; 2],
    pub key_secret: u64,
    /// Changes with the filter, which invalidates the cache of flows that the old filter excluded.
    pub filter_version: u64,
    /// A flow's next packet is followed unless one has been followed since this time.
    pub follow_again_from: u64,
    /// Unused entries repeat the first; all zeroes admit every port.
    pub ports: [u16; MAX_FILTER_PORTS],
    /// The inode of the node's namespace. Nothing is reported while it is 0.
    pub node: u32,
    pub padding: u32,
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
    pub fn has_address_or_port_filter(&self) -> bool {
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
