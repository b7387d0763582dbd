//! Decides whether a device's packets are seen by its tc programs or by the tracepoints, which fire there anyway.
//!
//! Another tc program can run before podpath's and end the chain, and a new device can reuse an ifindex. So the
//! tracepoints check that the tc programs do run, and take over the device once the tc programs have missed a packet.

use aya_ebpf::{
    macros::map,
    maps::{Array, PerCpuArray},
};
use podpath_ebpf::{event::hook, settings::TC_SLOTS};

use crate::kernel::Skb;

#[map]
static TC_DEVICES: Array<u32> = Array::with_max_entries(TC_SLOTS, 0);
#[map]
static TC_HANDOFF: PerCpuArray<TcHandoff> = PerCpuArray::with_max_entries(1, 0);

/// What the first of the two hooks tells the second. The tracepoint comes before tc on ingress, and after it on egress.
#[repr(C)]
struct TcHandoff {
    /// The last skb that the tc egress program saw.
    sent: u64,
    /// The device where the tracepoint has left a received packet to the tc ingress program, or 0.
    receiving: u32,
}

#[inline(always)]
fn handoff() -> Option<&'static mut TcHandoff> {
    // SAFETY: the entry belongs to this CPU, and these hooks do not interrupt each other.
    TC_HANDOFF.get_ptr_mut(0).map(|handoff| unsafe { &mut *handoff })
}

#[inline(always)]
fn has_tc(ifindex: u32) -> bool {
    TC_DEVICES.get(ifindex % TC_SLOTS) == Some(&ifindex)
}

#[inline(always)]
fn fall_back_to_tracepoints(ifindex: u32) {
    if let Some(slot) = TC_DEVICES.get_ptr_mut(ifindex % TC_SLOTS) {
        // SAFETY: array entries live as long as the program.
        unsafe { *slot = 0 };
    }
}

#[inline(always)]
pub fn is_for_tc(skb: Skb, hook: u32, ifindex: u32) -> bool {
    let Some(handoff) = handoff() else { return false };
    if hook == hook::RECEIVE {
        core::mem::take(&mut handoff.receiving) == ifindex
    } else {
        handoff.sent = skb.0;
        has_tc(ifindex)
    }
}

/// Only for devices in the node's namespace, since no others have podpath's tc programs.
#[inline(always)]
pub fn is_for_tracepoint(skb: Skb, hook: u32, ifindex: u32) -> bool {
    let Some(handoff) = handoff() else { return true };
    if handoff.receiving != 0 {
        fall_back_to_tracepoints(core::mem::take(&mut handoff.receiving));
    }
    let sent = core::mem::take(&mut handoff.sent);
    if !has_tc(ifindex) {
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
