//! What user space tells the running programs.

use bytemuck::{Pod, Zeroable};

use crate::{
    headers::{Address, Headers, Tuple, content, tcp},
    parse::ParseSettings,
};

/// The size of the array of devices that have hooks of their own. A device's slot is its ifindex modulo this.
pub const HOOK_SLOTS: u32 = 1024;
/// The size of the array of [`device`] flags, whose entries are an ifindex shifted left by [`device::BITS`], plus its flags.
pub const DEVICE_SLOTS: u32 = 4096;
pub const MAX_FILTER_ADDRESSES: u32 = 16_384;
pub const MAX_PODS: u32 = 4096;
pub const POD_END_SLOT_BITS: u32 = 12;
/// For the array of drop sites that free only spare copies. Each is an address in the kernel's code and a reason.
pub const SPARE_SITE_SLOT_BITS: u32 = 8;

/// What the programs know about a device of the node.
pub mod device {
    /// What it receives has been counted in every tier, at the device or at the pod's end of it.
    pub const COUNTED_ON_ENTRY: u32 = 1 << 0;
    pub const COUNTED_IN_POD: u32 = 1 << 1;
    /// A port of a bridge, which may send it a copy that nothing has followed.
    pub const GETS_COPIES: u32 = 1 << 2;
    pub const BITS: u32 = 3;
}

/// Which hooks there are. The thread that attaches them keeps this current.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Tier {
    /// The receive tracepoint may be detached, and a forwarded packet is counted only where it enters the node.
    pub is_counting: u32,
    /// Rises whenever following resumes. The counters that have paused then start afresh.
    pub epoch: u32,
}

/// A device's entry among those that have hooks. A packet socket sees only what the device receives.
#[inline(always)]
pub fn hooked(ifindex: u32, sees_both_ways: bool) -> u32 {
    ifindex << 1 | u32::from(sees_both_ways)
}

/// The key of a pod's end of its veth.
#[inline(always)]
pub fn pod_end(netns: u32, ifindex: u32) -> u64 {
    u64::from(netns) << 32 | u64::from(ifindex)
}

/// The pods' ends that have the same [`slot`]. An unused one is 0.
pub type PodEnds = [u64; 4];

/// A word's place in an array of `1 << bits` entries.
#[inline(always)]
pub fn slot(word: u64, bits: u32) -> u32 {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as u32
}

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
    /// A proxy or a DNS server whose own connections are admitted on any port. All zeroes for none.
    pub relay: Address,
    /// The UDP port that the relay serves, or 0 to admit only its TCP connections.
    pub relay_port: u32,
    /// Whether one end of a flow must be in `ports`.
    pub by_port: u32,
    /// The inode of the node's namespace. Nothing is reported while it is 0.
    pub node: u32,
    /// One less than the number of buckets in the counters' table.
    pub bucket_mask: u32,
    /// Whether one end of a flow must be in the address map.
    pub by_address: u32,
    /// Follow every packet that the filter admits, from its first netfilter hook on.
    pub follow_all: u32,
    /// The route probes are attached, so hooks must say which packet is being routed.
    pub observe_routes: u32,
    /// The thread whose socket's route lookups are reported; 0 for none.
    pub probing_thread: u32,
    /// A bit for each port.
    pub ports: [u64; 1024],
}

impl Settings {
    #[inline(always)]
    pub fn has_address_or_port_filter(&self) -> bool {
        self.by_address != 0 || self.by_port != 0
    }

    #[inline(always)]
    pub fn admits_protocol(&self, protocol: u32) -> bool {
        self.protocols == 0 || self.protocols >> (protocol & 63) & 1 != 0
    }

    #[inline(always)]
    pub fn admits_ports(&self, tuple: &Tuple) -> bool {
        let listed = |port: u16| self.ports[usize::from(port >> 6)] >> (port & 63) & 1 != 0;
        self.by_port == 0 || listed(tuple.src_port) || listed(tuple.dst_port)
    }

    pub fn set_port(&mut self, port: u16, is_admitted: bool) {
        let word = &mut self.ports[usize::from(port >> 6)];
        *word = *word & !(1 << (port & 63)) | u64::from(is_admitted) << (port & 63);
    }

    /// Whether the packet starts a connection of the relay's own.
    #[inline(always)]
    pub fn is_relayed(&self, headers: &Headers) -> bool {
        headers.tuple.src == self.relay
            && match headers.content {
                content::TCP => headers.tcp_flags & (tcp::SYN | tcp::ACK) == tcp::SYN,
                content::UDP => self.relay_port != 0 && u32::from(headers.tuple.src_port) != self.relay_port,
                _ => false,
            }
    }
}
