//! Gives a dropped IP fragment the protocol and ports of its packet's first fragment, which alone has them.

use aya_ebpf::{macros::map, maps::Array};
use podpath_ebpf::{
    event::{SkbEvent, hook},
    headers::{Tuple, content},
    key::EndpointHashes,
    settings::Settings,
};

const SLOT_BITS: u32 = 10;

/// A packet's fragments follow each other at once, so a collision hardly ever hides one.
#[map]
static FIRST_FRAGMENTS: Array<FirstFragment> = Array::with_max_entries(1 << SLOT_BITS, 0);

#[repr(C)]
struct FirstFragment {
    key: u64,
    protocol: u32,
    src_port: u16,
    dst_port: u16,
}

/// Takes any fragment. Returns false for a later one, unless it is being dropped and its first fragment was seen.
#[inline(always)]
pub fn complete(event: &mut SkbEvent, settings: &Settings) -> bool {
    let headers = &mut event.headers;
    let is_later = headers.content == content::LATER_FRAGMENT;
    if headers.content == content::ICMP_ERROR || is_later && event.hook != hook::DROP {
        return !is_later;
    }
    let Tuple { protocol, src_port, dst_port, .. } = headers.tuple;
    let addresses = Tuple { protocol: 0, src_port: 0, dst_port: 0, ..headers.tuple };
    let key = EndpointHashes::of(&addresses, settings.key_secret).counter([headers.fragment_id, 0, 0, 0]);
    let Some(first) = FIRST_FRAGMENTS.get_ptr_mut((key >> (64 - SLOT_BITS)) as u32) else { return !is_later };
    // SAFETY: array entries live as long as the program. A race between CPUs gives one fragment wrong ports at worst.
    let first = unsafe { &mut *first };
    if !is_later {
        *first = FirstFragment { key, protocol, src_port, dst_port };
        return true;
    }
    let tuple = &mut headers.tuple;
    (tuple.protocol, tuple.src_port, tuple.dst_port) = (first.protocol, first.src_port, first.dst_port);
    first.key == key
}
