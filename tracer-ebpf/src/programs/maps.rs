//! The maps that several stages share, and the ring buffer to user space.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf},
};
use podpath_ebpf::{
    counter::{self, Counter},
    event::{LossCounts, SkbEvent, SkbEventWithBytes},
    headers::{Address, Tuple},
    settings::{MAX_PODS, Settings},
};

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
