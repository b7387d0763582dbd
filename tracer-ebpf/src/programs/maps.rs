//! The maps that several stages share, and the ring buffer to user space.

use aya_ebpf::{
    bindings::BPF_RB_NO_WAKEUP,
    macros::map,
    maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf},
};
use podpath_ebpf::{
    counter::{self, Counter},
    settings::{MAX_PODS, Settings},
};

pub const SIZED_BY_LOADER: u32 = 0;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(SIZED_BY_LOADER, 0);
/// How many events could not be reported, as when the ring buffer is full.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
/// The inodes of the pods' namespaces.
#[map]
static PODS: HashMap<u32, u8> = HashMap::with_max_entries(MAX_PODS, 0);
/// The ifindexes of the node's tunnel devices.
#[map]
static TUNNELS: HashMap<u32, u8> = HashMap::with_max_entries(1024, 0);
#[map]
pub static COUNTERS: LruHashMap<u64, Counter> = LruHashMap::with_max_entries(SIZED_BY_LOADER, 0);

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
pub fn is_traced(netns: u32, settings: &Settings) -> bool {
    netns == settings.node || PODS.get_ptr(netns).is_some()
}

#[inline(always)]
pub fn is_tunnel(ifindex: u32) -> bool {
    TUNNELS.get_ptr(ifindex).is_some()
}

/// User space polls, so nothing here pays for a wake-up.
#[inline(always)]
pub fn submit<T>(event: &T) {
    if EVENTS.output::<T>(event, BPF_RB_NO_WAKEUP.into()).is_err() {
        count_lost();
    }
}

#[inline(always)]
pub fn count_lost() {
    if let Some(lost) = LOST.get_ptr_mut(0) {
        // SAFETY: array entries live as long as the program.
        counter::add(unsafe { &mut *lost }, 1);
    }
}
