//! Whether the filter admits a packet's flow. Both answers are cached, since working one out takes several lookups.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC},
    macros::map,
    maps::{Array, LpmTrie, LruHashMap, lpm_trie::Key},
};
use podpath_ebpf::{
    event::{SkbEvent, flag, hook},
    headers::{Address, Headers, Tuple, tcp},
    key::EndpointHashes,
    settings::{MAX_FILTER_ADDRESSES, Settings},
};

use crate::{details::SkbFields, kernel::Skb, maps::SIZED_BY_LOADER};

const SLOT_BITS: u32 = 14;

#[map]
static ADDRESSES: LpmTrie<Address, u32> = LpmTrie::with_max_entries(MAX_FILTER_ADDRESSES, BPF_F_NO_PREALLOC);
/// Admitted flows, under every tuple that NAT gave them, so that their packets are admitted both before and after NAT.
#[map]
static ADMITTED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(SIZED_BY_LOADER, 0);
/// Flows that the filter excludes. A collision only means that the next packet is matched the slow way.
#[map]
static EXCLUDED: Array<u64> = Array::with_max_entries(1 << SLOT_BITS, 0);

#[inline(always)]
fn slot(flow: u64) -> Option<&'static mut u64> {
    // SAFETY: array entries live as long as the program, and a word is written whole.
    EXCLUDED.get_ptr_mut((flow >> (64 - SLOT_BITS)) as u32).map(|slot| unsafe { &mut *slot })
}

/// A SYN is matched again, since conntrack may know more now than when the flow was excluded.
#[inline(always)]
pub fn is_known_to_exclude(headers: &Headers, flow: u64, settings: &Settings) -> bool {
    !settings.admits_protocol(headers.tuple.protocol)
        || settings.has_address_or_port_filter()
            && headers.tcp_flags & tcp::SYN == 0
            && slot(flow).is_some_and(|slot| *slot == flow ^ settings.filter_version)
}

#[inline(always)]
pub fn admits(event: &mut SkbEvent, skb: &mut SkbFields, flow: u64, settings: &Settings) -> bool {
    if !settings.admits_protocol(event.headers.tuple.protocol) {
        return false;
    }
    let Some(slot) = slot(flow).filter(|_| settings.has_address_or_port_filter()) else { return true };
    let excluded = flow ^ settings.filter_version;
    let is_followed = event.flags & flag::FOLLOWED != 0;
    let is_routine = !is_followed && event.hook != hook::DROP && settings.follow_all == 0;
    if is_routine && is_known_to_exclude(&event.headers, flow, settings) {
        return false;
    }
    if *slot != excluded && ADMITTED.get_ptr(flow).is_some() {
        return true;
    }
    if !is_followed && !matches(&event.headers.tuple, settings) && !settings.is_relayed(&event.headers) {
        skb.open(Skb(event.skb));
        skb.read_conntrack(event);
        let tracked = event.original.protocol != 0;
        if !(tracked && (matches(&event.original, settings) || matches(&event.reply, settings))) {
            *slot = excluded;
            return false;
        }
        remember(&event.original, settings);
        remember(&event.reply, settings);
    }
    remember(&event.headers.tuple, settings);
    true
}

#[inline(never)]
fn matches(tuple: &Tuple, settings: &Settings) -> bool {
    let listed = |address: Address| ADDRESSES.get(Key::new(128, address)).is_some();
    settings.admits_ports(tuple) && (settings.by_address == 0 || listed(tuple.src) || listed(tuple.dst))
}

#[inline(never)]
fn remember(tuple: &Tuple, settings: &Settings) {
    let flow = EndpointHashes::of(tuple, settings.key_secret).flow();
    // A failed insert only means that the next packet is matched the slow way.
    let _ = ADMITTED.insert(flow, 1, BPF_ANY.into());
    if let Some(slot) = slot(flow) {
        *slot = 0;
    }
}
