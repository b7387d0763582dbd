//! The flow counters' hash table. It is made of two arrays, which a program reads without calling the kernel.
//!
//! A key can be in either of two buckets, and a new key takes the place that has been idle longest in them.

use core::ptr::{read_volatile, write_volatile};

use bytemuck::{Pod, Zeroable};

use crate::counter::{Counter, REFRESH_INTERVAL, add};

/// The places in a bucket.
pub const WAYS: u32 = 8;
/// A tick is 2^27 nanoseconds, or 134 ms, so a `u32` of them lasts for 18 years of uptime.
const TIME_SHIFT: u32 = 27;
/// User space reads a counter a refresh interval after it was last used, or a little later.
const UNREAD_TICKS: u32 = ticks(REFRESH_INTERVAL * 5 / 4);
/// How often a CPU tries again when another is taking the same place.
const ATTEMPTS: u32 = 3;

/// One cache line.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Bucket {
    /// A part of each place's key, and 0 for a free one.
    tags: [u32; WAYS as usize],
    last_used: [u32; WAYS as usize],
}

/// Two cache lines.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Entry {
    pub key: u64,
    /// How many CPUs are trying to take it. Linux 5.10 has no compare-and-swap, and tracing programs have no locks.
    takers: u64,
    pub counter: Counter,
}

/// It is never 0, so a free place is the idlest.
#[inline(always)]
const fn ticks(nanoseconds: u64) -> u32 {
    (nanoseconds >> TIME_SHIFT) as u32 + 1
}

#[inline(always)]
fn tag_of(key: u64) -> u32 {
    (key >> 32) as u32 | 1
}

/// Every CPU shares the arrays, so they are reached through pointers.
///
/// # Safety
///
/// The pointers must stay valid for reads and writes as long as the table exists.
pub unsafe trait Table {
    /// One less than the number of buckets, which is a power of two up to 65,536.
    fn bucket_mask(&self) -> u32;
    fn bucket(&self, index: u32) -> Option<*mut Bucket>;
    /// A place is its bucket's index times [`WAYS`], plus its position there.
    fn entry(&self, place: u32) -> Option<*mut Entry>;
    /// Takes an entry that has to make room although user space may have yet to read it.
    fn evict_unread(&self, entry: &Entry);

    #[inline(always)]
    fn find(&self, key: u64) -> Option<*mut Counter> {
        let entry = self.entry(place_with_tag(self, key)?)?;
        // SAFETY: the trait's promise.
        unsafe { (read_volatile(&raw const (*entry).key) == key).then(|| &raw mut (*entry).counter) }
    }

    /// The key's place, with a zeroed counter if it had none. It then counts as used at `now`.
    #[inline(always)]
    fn find_or_insert(&self, key: u64, now: u64) -> Option<u32> {
        (0..ATTEMPTS).find_map(|_| try_insert(self, key, ticks(now)))
    }
}

#[inline(always)]
fn buckets_of(table: &(impl Table + ?Sized), key: u64) -> [u32; 2] {
    [key as u32 & table.bucket_mask(), key as u32 >> 16 & table.bucket_mask()]
}

#[inline(always)]
fn place_with_tag(table: &(impl Table + ?Sized), key: u64) -> Option<u32> {
    for index in buckets_of(table, key) {
        let bucket = table.bucket(index)?;
        for way in 0..WAYS {
            // SAFETY: the trait's promise.
            if unsafe { read_volatile(&raw const (*bucket).tags[way as usize]) } == tag_of(key) {
                return Some(index * WAYS + way);
            }
        }
    }
    None
}

/// The place, and when it was last used. Of equal ones it picks the lowest in its bucket, so both buckets fill evenly.
#[inline(always)]
fn idlest_place(table: &(impl Table + ?Sized), key: u64) -> Option<(u32, u32)> {
    let [first, second] = buckets_of(table, key);
    let choices = [(first, table.bucket(first)?), (second, table.bucket(second)?)];
    let mut idlest = (0, u32::MAX);
    for way in 0..WAYS {
        for (index, bucket) in choices {
            // SAFETY: the trait's promise.
            let last_used = unsafe { read_volatile(&raw const (*bucket).last_used[way as usize]) };
            if last_used < idlest.1 {
                idlest = (index * WAYS + way, last_used);
            }
        }
    }
    Some(idlest)
}

#[inline(always)]
fn try_insert(table: &(impl Table + ?Sized), key: u64, now: u32) -> Option<u32> {
    let tagged = place_with_tag(table, key);
    let (place, seen_used) = match tagged {
        Some(place) => (place, 0),
        None => idlest_place(table, key)?,
    };
    let (bucket, way, entry) = (table.bucket(place / WAYS)?, (place % WAYS) as usize, table.entry(place)?);
    // SAFETY: the trait's promise. Only the one CPU that finds itself alone among the takers rewrites an entry.
    unsafe {
        let last_used = &raw mut (*bucket).last_used[way];
        if tagged.is_some() && read_volatile(&raw const (*entry).key) == key {
            write_volatile(last_used, now);
            return Some(place);
        }
        add(&mut (*entry).takers, 1);
        // Another CPU may have finished taking this place, or one for the same key, since it was chosen.
        let is_free = read_volatile(&raw const (*entry).takers) == 1
            && read_volatile(&raw const (*entry).key) != key
            && (tagged.is_some() || read_volatile(last_used) == seen_used && place_with_tag(table, key).is_none());
        if is_free {
            let idle_since = read_volatile(last_used);
            if idle_since != 0 && idle_since + UNREAD_TICKS >= now {
                table.evict_unread(&*entry);
            }
            write_volatile(&raw mut (*bucket).tags[way], tag_of(key));
            write_volatile(last_used, now);
            for word in 0..size_of::<Counter>() / 8 {
                write_volatile((&raw mut (*entry).counter).cast::<u64>().add(word), 0);
            }
            write_volatile(&raw mut (*entry).key, key);
        }
        add(&mut (*entry).takers, u64::MAX);
        is_free.then_some(place)
    }
}
