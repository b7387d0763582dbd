//! Decides which hooks count a packet.
//!
//! While packets are followed, every device of the node counts them. Otherwise a packet is counted once, where it enters
//! the node, and the later hooks look only for the packets that were picked there.

use aya_ebpf::{macros::map, maps::Array};
use podpath_ebpf::settings::{DEVICE_SLOTS, POD_END_SLOT_BITS, PodEnds, Settings, Tier, device, pod_end, slot};

#[map]
static TIER: Array<Tier> = Array::with_max_entries(1, 0);
#[map]
static DEVICES: Array<u32> = Array::with_max_entries(DEVICE_SLOTS, 0);
#[map]
static POD_ENDS: Array<PodEnds> = Array::with_max_entries(1 << POD_END_SLOT_BITS, 0);

/// What a hook does with the packets that it sees.
#[derive(Clone, Copy)]
pub enum Duty {
    /// The number is part of the counter's key. It is 0 at a hook that counts in every tier.
    Count {
        epoch: u32,
    },
    Follow,
}

impl Duty {
    pub const ALWAYS_COUNT: Self = Self::Count { epoch: 0 };
}

#[inline(always)]
pub fn is_counting() -> bool {
    TIER.get(0).is_some_and(|tier| tier.is_counting != 0)
}

#[inline(always)]
fn count_while_following() -> Duty {
    match TIER.get(0) {
        Some(tier) if tier.is_counting == 0 => Duty::Count { epoch: tier.epoch },
        _ => Duty::Follow,
    }
}

#[inline(always)]
fn flags(ifindex: u32) -> u32 {
    DEVICES.get(ifindex % DEVICE_SLOTS).copied().filter(|entry| entry >> device::BITS == ifindex).unwrap_or(0)
}

/// For the receive tracepoint, at a device of the node.
#[inline(always)]
pub fn on_receive(ifindex: u32) -> Duty {
    let has_own_hook = flags(ifindex) & (device::COUNTED_ON_ENTRY | device::COUNTED_IN_POD) == device::COUNTED_ON_ENTRY;
    if has_own_hook { Duty::ALWAYS_COUNT } else { count_while_following() }
}

/// For a device of the node. `ingress` is the device that the packet came in by, or 0.
#[inline(always)]
pub fn on_transmit(ifindex: u32, ingress: u32, settings: &Settings) -> Duty {
    // NAT can make a packet match the filter, and a program that sends a packet back can have made it into another.
    let may_be_new = settings.has_address_or_port_filter()
        || ingress == ifindex
        || flags(ingress) & device::COUNTED_ON_ENTRY == 0
        || flags(ifindex) & device::GETS_COPIES != 0;
    if may_be_new { Duty::ALWAYS_COUNT } else { count_while_following() }
}

/// Whether what this device of a pod sends is counted here, since the node's end has no hook.
#[inline(always)]
pub fn is_counted_in_pod(netns: u32, ifindex: u32) -> bool {
    let end = pod_end(netns, ifindex);
    POD_ENDS.get(slot(end, POD_END_SLOT_BITS)).is_some_and(|&[a, b, c, d]| a == end || b == end || c == end || d == end)
}
