//! Decides which packets are reported.
//!
//! A packet that one hook reports is "followed": later hooks report it too, whatever NAT has made of it. This is only
//! a hint about what is interesting. User space decides which events belong to one packet.

use aya_ebpf::{macros::map, maps::Array};
use podpath_ebpf::event::SkbEvent;

use crate::kernel::Skb;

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

/// A cheap test that needs no parsing. It has no false negatives.
#[inline(always)]
pub fn may_be_followed(skb: Skb) -> bool {
    slot(skb).is_some_and(|slot| slot.skb == skb.0)
}

#[inline(always)]
pub fn is_followed(event: &SkbEvent) -> bool {
    let Some(slot) = slot(Skb(event.skb)).filter(|slot| slot.skb == event.skb) else { return false };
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
        *slot = Slot {
            skb: event.skb,
            fingerprint: event.headers.fingerprint(),
            origin: hook_point(event),
            ttl: event.headers.ttl,
        };
    }
}

#[inline(always)]
pub fn stop(skb: Skb) {
    if let Some(slot) = slot(skb).filter(|slot| slot.skb == skb.0) {
        slot.skb = 0;
    }
}
