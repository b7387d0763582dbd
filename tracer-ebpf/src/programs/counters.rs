//! The counters' table in the kernel's maps.

use aya_ebpf::{bindings::BPF_F_MMAPABLE, macros::map, maps::Array};
use podpath_ebpf::{
    settings::Settings,
    table::{Bucket, Entry, Table},
};

use crate::maps::{SIZED_BY_LOADER, settings, submit_eviction};

/// The flag makes an array start at a page, so that no element straddles more cache lines than it must.
#[map]
static BUCKETS: Array<Bucket> = Array::with_max_entries(SIZED_BY_LOADER, BPF_F_MMAPABLE);
#[map]
static COUNTERS: Array<Entry> = Array::with_max_entries(SIZED_BY_LOADER, BPF_F_MMAPABLE);

pub struct Counters<'a>(pub &'a Settings);

// SAFETY: array entries live as long as the program.
unsafe impl Table for Counters<'_> {
    #[inline(always)]
    fn bucket_mask(&self) -> u32 {
        self.0.bucket_mask
    }

    #[inline(always)]
    fn bucket(&self, index: u32) -> Option<*mut Bucket> {
        BUCKETS.get_ptr_mut(index)
    }

    #[inline(always)]
    fn entry(&self, place: u32) -> Option<*mut Entry> {
        COUNTERS.get_ptr_mut(place)
    }

    #[inline(always)]
    fn evict_unread(&self, entry: &Entry) {
        submit_eviction(entry);
    }
}

/// The key's place, or one beyond the table. It is a global function, so the verifier checks it only once.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn pp_counter_place(key: u64, now: u64) -> u32 {
    settings().and_then(|settings| Counters(settings).find_or_insert(key, now)).unwrap_or(u32::MAX)
}
