//! The maps that several stages share, and the ring buffer to user space.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::{Array, HashMap, PerCpuArray, RingBuf},
};
use podpath_ebpf::{
    counter,
    event::{EvictionEvent, LossCounts, SkbEvent, SkbEventWithBytes, kind},
    headers::{Address, Tuple},
    settings::{MAX_PODS, SPARE_SITE_SLOT_BITS, Settings, slot},
    table::Entry,
};

use crate::kernel::copy;

pub const SIZED_BY_LOADER: u32 = 0;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(SIZED_BY_LOADER, 0);
/// How many events could not be reported, as when the ring buffer is full.
#[map]
static LOST: PerCpuArray<LossCounts> = PerCpuArray::with_max_entries(1, 0);
/// The source and destination of the packets whose events were lost. User space takes them out.
#[map]
static LOST_BETWEEN: HashMap<[Address; 2], u8> = HashMap::with_max_entries(512, 0);
#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
/// The inodes of the pods' namespaces.
#[map]
static PODS: HashMap<u32, u8> = HashMap::with_max_entries(MAX_PODS, 0);
/// The ifindexes of the node's tunnel devices.
#[map]
static TUNNELS: HashMap<u32, u8> = HashMap::with_max_entries(1024, 0);
/// User space adds a drop site when it has seen that what is freed there is no loss.
#[map]
static SPARE_SITES: Array<[u64; 2]> = Array::with_max_entries(1 << SPARE_SITE_SLOT_BITS, 0);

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

#[inline(always)]
pub fn frees_spare_copies(location: u64, reason: u32) -> bool {
    SPARE_SITES
        .get(slot(location, SPARE_SITE_SLOT_BITS))
        .is_some_and(|site| site[0] == location && site[1] == reason.into())
}

/// User space polls, so nothing here pays for a wake-up.
#[inline(always)]
fn try_submit<T>(event: &T) -> bool {
    EVENTS.output::<T>(event, BPF_RB_NO_WAKEUP.into()).is_ok()
}

#[inline(always)]
pub fn submit<T>(event: &T) {
    if !try_submit(event) {
        count_lost();
    }
}

#[inline(always)]
pub fn submit_packet(event: &SkbEvent) {
    if !try_submit(event) {
        count_lost_packet(event);
    }
}

#[inline(always)]
pub fn submit_packet_with_bytes(packet: &SkbEventWithBytes) {
    if !try_submit(packet) {
        count_lost_packet(&packet.event);
    }
}

/// If there is no room, user space finds the counter gone, and counts the loss itself.
#[inline(always)]
pub fn submit_eviction(entry: &Entry) {
    if let Some(mut room) = EVENTS.reserve::<EvictionEvent>(0) {
        // SAFETY: any bytes make a `Pod`.
        let event = unsafe { room.assume_init_mut() };
        (event.kind, event.key) = (kind::EVICTED_COUNTER, entry.key);
        copy(&mut event.counter, &entry.counter);
        room.submit(BPF_RB_NO_WAKEUP.into());
    }
}

#[inline(always)]
fn loss_counts() -> Option<&'static mut LossCounts> {
    // SAFETY: array entries live as long as the program.
    LOST.get_ptr_mut(0).map(|counts| unsafe { &mut *counts })
}

/// For an event that may have been about any flow.
#[inline(always)]
pub fn count_lost() {
    if let Some(counts) = loss_counts() {
        counter::add(&mut counts.of_any_flow, 1);
    }
}

/// The addresses from before NAT are noted too, since user space may never learn of the later ones.
#[inline(never)]
pub fn count_lost_packet(event: &SkbEvent) {
    let note = |tuple: &Tuple| {
        let addresses = tuple.addresses();
        LOST_BETWEEN.get_ptr(addresses).is_some() || LOST_BETWEEN.insert(addresses, &1, BPF_ANY.into()).is_ok()
    };
    let is_noted = note(&event.headers.tuple) && (event.original.protocol == 0 || note(&event.original));
    if let Some(counts) = loss_counts() {
        counter::add(if is_noted { &mut counts.of_noted_flows } else { &mut counts.of_any_flow }, 1);
    }
}
