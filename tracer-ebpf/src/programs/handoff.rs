//! Decides whether a device's packets are seen by its own hooks or by the tracepoints, which fire there too if attached.
//!
//! Another tc program can run before podpath's and end the chain, and a new device can reuse an ifindex. So the
//! tracepoints check that the device's hooks do run, and take the device over once those have missed a packet.

use aya_ebpf::{
    macros::map,
    maps::{Array, PerCpuArray},
};
use podpath_ebpf::{
    event::hook,
    settings::{HOOK_SLOTS, hooked},
};

use crate::{kernel::Skb, tier};

#[map]
static HOOKED: Array<u32> = Array::with_max_entries(HOOK_SLOTS, 0);
#[map]
static HANDOFF: PerCpuArray<Handoff> = PerCpuArray::with_max_entries(1, 0);

/// What the first of the two hooks tells the second. The tracepoint comes first on ingress, and last on egress.
#[repr(C)]
struct Handoff {
    /// The last skb that the tc egress program saw.
    sent: u64,
    /// The device where the tracepoint has left a received packet to the device's own hook, or 0.
    receiving: u32,
}

#[inline(always)]
fn handoff() -> Option<&'static mut Handoff> {
    // SAFETY: the entry belongs to this CPU, and these hooks do not interrupt each other.
    HANDOFF.get_ptr_mut(0).map(|handoff| unsafe { &mut *handoff })
}

#[inline(always)]
fn has_hook(ifindex: u32, hook: u32) -> bool {
    let entry = HOOKED.get(ifindex % HOOK_SLOTS).copied().unwrap_or(0);
    entry == hooked(ifindex, true) || hook == hook::RECEIVE && entry == hooked(ifindex, false)
}

#[inline(always)]
fn fall_back_to_tracepoints(ifindex: u32) {
    if let Some(slot) = HOOKED.get_ptr_mut(ifindex % HOOK_SLOTS) {
        // SAFETY: array entries live as long as the program.
        unsafe { *slot = 0 };
    }
}

#[inline(always)]
pub fn is_for_device_hook(skb: Skb, hook: u32, ifindex: u32) -> bool {
    let Some(handoff) = handoff() else { return false };
    if hook == hook::RECEIVE {
        core::mem::take(&mut handoff.receiving) == ifindex || tier::is_counting() && has_hook(ifindex, hook)
    } else {
        handoff.sent = skb.0;
        has_hook(ifindex, hook)
    }
}

/// Only for devices in the node's namespace, since no others have hooks of their own.
#[inline(always)]
pub fn is_for_tracepoint(skb: Skb, hook: u32, ifindex: u32) -> bool {
    let Some(handoff) = handoff() else { return true };
    if handoff.receiving != 0 {
        fall_back_to_tracepoints(core::mem::take(&mut handoff.receiving));
    }
    let sent = core::mem::take(&mut handoff.sent);
    if !has_hook(ifindex, hook) {
        return true;
    }
    if hook == hook::RECEIVE {
        handoff.receiving = ifindex;
    } else if sent != skb.0 {
        fall_back_to_tracepoints(ifindex);
        return true;
    }
    false
}
