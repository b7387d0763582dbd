//! Decides which packets are reported.
//!
//! A packet that one hook reports is "followed": later hooks report it too, whatever NAT has made of it. This is only
//! a hint about what is interesting. Which sightings are one packet is decided in user space.

use aya_ebpf::{
    bindings::BPF_ANY,
    macros::map,
    maps::{Array, lpm_trie::Key},
};
use podpath_ebpf::{
    event::{PacketEvent, flag},
    headers::{Address, Tuple},
    settings::Settings,
};

use crate::{
    kernel::Skb,
    maps::{ADDRESSES, ADMITTED},
};

const SLOT_BITS: u32 = 14;

/// Indexed by a hash of the skb's address. A collision costs the older packet its later hops, and nothing else.
#[map]
static FOLLOWED: Array<Slot> = Array::with_max_entries(1 << SLOT_BITS, 0);

#[repr(C)]
pub struct Slot {
    skb: u64,
    fingerprint: u32,
    /// Where following began. A packet seen there again is another one in the same memory.
    origin: u32,
    /// A packet with more than this left is another one too.
    ttl: u8,
}

#[inline(always)]
fn slot(skb: Skb) -> Option<&'static mut Slot> {
    let index = skb.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS);
    // SAFETY: array entries live as long as the program. A race between CPUs spoils a hint at worst.
    FOLLOWED.get_ptr_mut(index as u32).map(|slot| unsafe { &mut *slot })
}

#[inline(always)]
fn place(event: &PacketEvent) -> u32 {
    event.netns ^ (event.ifindex << 4 | event.hook).wrapping_mul(0x9e37_79b1) ^ event.detail
}

/// A cheap test that needs no parsing. False is certain.
#[inline(always)]
pub fn may_be_followed(skb: Skb) -> bool {
    slot(skb).is_some_and(|slot| slot.skb == skb.0)
}

#[inline(always)]
pub fn is_followed(event: &PacketEvent) -> bool {
    let Some(slot) = slot(Skb(event.skb)).filter(|slot| slot.skb == event.skb) else { return false };
    let same_packet =
        slot.fingerprint == event.headers.fingerprint() && slot.origin != place(event) && event.headers.ttl <= slot.ttl;
    slot.ttl = event.headers.ttl;
    if !same_packet {
        slot.skb = 0;
    }
    same_packet
}

#[inline(always)]
pub fn start(event: &PacketEvent) {
    if let Some(slot) = slot(Skb(event.skb)) {
        *slot = Slot {
            skb: event.skb,
            fingerprint: event.headers.fingerprint(),
            origin: place(event),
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

/// Whether the filter admits this packet's flow. Each form of its tuple is remembered, so that replies and later
/// packets are admitted before and after NAT.
#[inline(always)]
pub fn admits(event: &mut PacketEvent, settings: &Settings) -> bool {
    if !settings.admits_protocol(event.headers.tuple.protocol) {
        return false;
    }
    if !settings.filters() || ADMITTED.get_ptr(&event.headers.tuple).is_some() {
        return true;
    }
    if event.flags & flag::FOLLOWED == 0 && !matches(&event.headers.tuple, settings) {
        Skb(event.skb).read_conntrack(event);
        let tracked = event.original.protocol != 0;
        if !(tracked && (matches(&event.original, settings) || matches(&event.reply, settings))) {
            return false;
        }
        remember(&event.original);
        remember(&event.reply);
    }
    remember(&event.headers.tuple);
    true
}

#[inline(never)]
fn matches(tuple: &Tuple, settings: &Settings) -> bool {
    let listed = |address: Address| ADDRESSES.get(Key::new(128, address)).is_some();
    settings.admits_ports(tuple) && (settings.by_address == 0 || listed(tuple.src) || listed(tuple.dst))
}

#[inline(never)]
fn remember(tuple: &Tuple) {
    // A failed insert only means that the next packet is matched the slow way.
    let _ = ADMITTED.insert(tuple, 1, BPF_ANY.into());
    let _ = ADMITTED.insert(tuple.reversed(), 1, BPF_ANY.into());
}
