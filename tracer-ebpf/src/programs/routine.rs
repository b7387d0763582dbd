//! The fast path. Nearly every packet is outside the filter, or only adds to a counter that exists, and ends here.

use core::ptr::read_volatile;

use podpath_ebpf::{
    glance::{Words, glance},
    key::EndpointHashes,
    settings::Settings,
    table::Table,
};

use crate::{
    counters::Counters,
    filter, follow,
    kernel::{Skb, bounded_length, can_load_directly, read, read_into},
    report::now,
    tier::Duty,
};

/// The linear part of a packet, which a tc program reads in place.
pub struct InPlace {
    pub ip_header: usize,
    pub end: usize,
}

impl Words for InPlace {
    #[inline(always)]
    fn at<const N: usize>(&self, offset: usize) -> Option<[u32; N]> {
        let start = (self.ip_header + offset) as *const u32;
        // SAFETY: the words lie within the packet. The verifier allows loads at any alignment there.
        (self.ip_header + offset + 4 * N <= self.end)
            .then(|| core::array::from_fn(|index| unsafe { read_volatile(start.add(index)) }))
    }
}

/// The first bytes of a packet, for the programs that cannot read it in place. They hold IPv6 and TCP.
#[derive(Default)]
pub struct Copied {
    words: [u32; 16],
    length: usize,
}

impl Copied {
    /// `fill` copies from the IP header on, and returns whether that worked.
    #[inline(always)]
    pub fn new(available: u64, fill: impl FnOnce(&mut [u8]) -> bool) -> Self {
        let mut copy = Self::default();
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut copy.words);
        if let Some(length) = bounded_length(available, bytes.len())
            && bytes.get_mut(..length).is_some_and(fill)
        {
            copy.length = length;
        }
        copy
    }

    #[inline(always)]
    pub fn at(ip_header: u64, available: u64) -> Self {
        if !can_load_directly() {
            return Self::new(available, |bytes| read_into(bytes, ip_header));
        }
        // The bytes past the packet's end are never looked at.
        Self { words: read(ip_header), length: available as usize }
    }
}

impl Words for Copied {
    #[inline(always)]
    fn at<const N: usize>(&self, offset: usize) -> Option<[u32; N]> {
        let words = self.words.get(offset / 4..)?.first_chunk().copied();
        words.filter(|_| offset.is_multiple_of(4) && offset + 4 * N <= self.length)
    }
}

/// Returns whether it has done all that this hook need do. `place` is the namespace, the device and the hook.
#[inline(always)]
pub fn handles<P: Words>(
    skb: Skb,
    packet: impl FnOnce() -> P,
    place: [u32; 3],
    duty: Duty,
    settings: &Settings,
) -> bool {
    let Duty::Count { epoch } = duty else { return false };
    if settings.follow_all != 0 {
        return false;
    }
    let Some(headers) = glance(&packet(), &settings.parse) else { return false };
    if follow::may_still_be_followed(skb, &headers) {
        return false;
    }
    let hashes = EndpointHashes::of(&headers.tuple, settings.key_secret);
    if filter::is_known_to_exclude(&headers, hashes.flow(), settings) {
        return true;
    }
    let [netns, ifindex, hook] = place;
    let Some(counter) = Counters(settings).find(hashes.counter([netns, ifindex, hook, epoch])) else { return false };
    // SAFETY: array entries live as long as the program. At worst, a race between CPUs follows one packet more or fewer.
    let (counter, now) = (unsafe { &mut *counter }, now());
    let is_routine = !counter.is_notable(&headers, now) && counter.was_followed_since(settings.follow_again_from);
    if is_routine {
        counter.count(&headers, now);
    }
    is_routine
}
