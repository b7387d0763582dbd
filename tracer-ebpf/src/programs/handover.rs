//! Which of two hooks watches a device: its tc programs, or the tracepoints that fire there anyway.
//!
//! Somebody else's program can get ahead of podpath's and end the chain, and a new device can take over an ifindex. So
//! the tracepoints check that the tc programs do run, and take the device back once a packet has passed them by.

use aya_ebpf::{
    macros::map,
    maps::{Array, PerCpuArray},
};
use podpath_ebpf::{event::hook, settings::TC_SLOTS};

use crate::kernel::Skb;

#[map]
static TC_DEVICES: Array<u32> = Array::with_max_entries(TC_SLOTS, 0);
#[map]
static BATONS: PerCpuArray<Baton> = PerCpuArray::with_max_entries(1, 0);

/// A packet meets the tracepoint before tc on its way in, and after tc on its way out.
#[repr(C)]
struct Baton {
    /// The packet that tc saw leave last.
    sent: u64,
    /// The device at which tc has yet to see a packet come in, or 0.
    receiving: u32,
}

#[inline(always)]
fn baton() -> Option<&'static mut Baton> {
    // SAFETY: the entry belongs to this CPU, and these hooks do not interrupt each other.
    BATONS.get_ptr_mut(0).map(|baton| unsafe { &mut *baton })
}

#[inline(always)]
fn has_tc(ifindex: u32) -> bool {
    TC_DEVICES.get(ifindex % TC_SLOTS) == Some(&ifindex)
}

#[inline(always)]
fn take_back(ifindex: u32) {
    if let Some(slot) = TC_DEVICES.get_ptr_mut(ifindex % TC_SLOTS) {
        // SAFETY: array entries live as long as the program.
        unsafe { *slot = 0 };
    }
}

#[inline(always)]
pub fn is_for_tc(skb: Skb, hook: u32, ifindex: u32) -> bool {
    let Some(baton) = baton() else { return false };
    if hook == hook::RECEIVE {
        core::mem::take(&mut baton.receiving) == ifindex
    } else {
        baton.sent = skb.0;
        has_tc(ifindex)
    }
}

/// For a device of the node.
#[inline(always)]
pub fn is_for_tracepoint(skb: Skb, hook: u32, ifindex: u32) -> bool {
    let Some(baton) = baton() else { return true };
    if baton.receiving != 0 {
        take_back(core::mem::take(&mut baton.receiving));
    }
    let sent = core::mem::take(&mut baton.sent);
    if !has_tc(ifindex) {
        return true;
    }
    if hook == hook::RECEIVE {
        baton.receiving = ifindex;
    } else if sent != skb.0 {
        take_back(ifindex);
        return true;
    }
    false
}
