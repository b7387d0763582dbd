//! Decides which packets are reported.
//!
//! A packet that one hook reports is "followed": later hooks report it too, whatever NAT has made of it. This is only
//! a hint about what is interesting. User space decides which events belong to one packet.

use aya_ebpf::{macros::map, maps::Array};
use podpath_ebpf::{
    event::{QueueEvent, SkbEvent, hook, kind},
    headers::Headers,
};

use crate::kernel::{Skb, copy};

const SLOT_BITS: u32 = 14;

/// Indexed by a hash of the skb's address. After a collision, the older packet's later hops are not reported.
#[map]
static FOLLOWED: Array<Slot> = Array::with_max_entries(1 << SLOT_BITS, 0);

#[repr(C)]
pub struct Slot {
    skb: u64,
    fingerprint: u32,
    /// The hook point where following began. If the skb is seen there again, it has been reused for another packet.
    origin: u32,
    /// The last TTL seen. A higher one also means that the skb has been reused.
    ttl: u8,
    /// Where it was last handed to a device. `enqueued` is 0 once it has been seen anywhere else.
    pub queueing: QueueEvent,
}

#[inline(always)]
fn slot(skb: Skb) -> Option<&'static mut Slot> {
    // SAFETY: array entries live as long as the program. A race between CPUs spoils a hint at worst.
    FOLLOWED.get_ptr_mut(skb.slot(SLOT_BITS)).map(|slot| unsafe { &mut *slot })
}

#[inline(always)]
fn hook_point(event: &SkbEvent) -> u32 {
    event.netns ^ (event.ifindex << 4 | event.hook).wrapping_mul(0x9e37_79b1) ^ event.detail
}

#[inline(always)]
pub fn slot_of_followed(skb: Skb) -> Option<&'static mut Slot> {
    slot(skb).filter(|slot| slot.skb == skb.0)
}

/// A cheap test that needs no parsing. It has no false negatives.
#[inline(always)]
pub fn may_be_followed(skb: Skb) -> bool {
    slot_of_followed(skb).is_some()
}

/// For the fast path. An skb that holds another packet by now is no longer followed.
#[inline(always)]
pub fn may_still_be_followed(skb: Skb, headers: &Headers) -> bool {
    let Some(slot) = slot_of_followed(skb) else { return false };
    let same_packet = slot.fingerprint == headers.fingerprint();
    if !same_packet {
        slot.skb = 0;
    }
    same_packet
}

#[inline(always)]
pub fn is_followed(event: &SkbEvent) -> bool {
    let Some(slot) = slot_of_followed(Skb(event.skb)) else { return false };
    let same_packet = slot.fingerprint == event.headers.fingerprint()
        && slot.origin != hook_point(event)
        && event.headers.ttl <= slot.ttl;
    slot.ttl = event.headers.ttl;
    if !same_packet {
        slot.skb = 0;
    }
    same_packet
}

#[inline(always)]
pub fn start(event: &SkbEvent) {
    if let Some(slot) = slot(Skb(event.skb)) {
        (slot.skb, slot.fingerprint) = (event.skb, event.headers.fingerprint());
        (slot.origin, slot.ttl) = (hook_point(event), event.headers.ttl);
    }
}

#[inline(always)]
pub fn stop(skb: Skb) {
    if let Some(slot) = slot_of_followed(skb) {
        slot.skb = 0;
    }
}

/// Remembers a reported packet that may now wait in its device's qdisc.
#[inline(always)]
pub fn note_queueing(event: &SkbEvent, length: u32) {
    let Some(Slot { queueing, .. }) = slot(Skb(event.skb)) else { return };
    queueing.enqueued = if event.hook == hook::TRANSMIT { event.time } else { 0 };
    (queueing.kind, queueing.length) = (kind::QUEUE_WAIT, length);
    (queueing.netns, queueing.ifindex) = (event.netns, event.ifindex);
    copy(&mut queueing.tuple, &event.headers.tuple);
}
