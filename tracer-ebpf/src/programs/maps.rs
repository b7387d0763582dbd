//! The maps, and the way out to user space.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf},
};
use podpath_ebpf::{
    counter::{Counter, CounterKey},
    event::PacketEvent,
    headers::{Address, Tuple},
    parse::Snap,
    settings::Settings,
};

use crate::report;

const SIZED_BY_LOADER: u32 = 0;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(SIZED_BY_LOADER, 0);
/// Events that found no room.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
/// Namespace inode to `settings::role`.
#[map]
static NAMESPACES: HashMap<u32, u32> = HashMap::with_max_entries(4096, 0);
/// The node's ifindex to `settings::device` bits.
#[map]
static DEVICES: HashMap<u32, u32> = HashMap::with_max_entries(1024, 0);
#[map]
pub static ADDRESSES: LpmTrie<Address, u32> = LpmTrie::with_max_entries(16384, BPF_F_NO_PREALLOC);
/// Tuples that belong to a flow the filter admitted, in every form that NAT gave them.
#[map]
pub static ADMITTED: LruHashMap<Tuple, u32> = LruHashMap::with_max_entries(SIZED_BY_LOADER, 0);
#[map]
pub static COUNTERS: LruHashMap<CounterKey, Counter> = LruHashMap::with_max_entries(SIZED_BY_LOADER, 0);
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(Program::Unwrap as u32 + 1, 0);

/// Each program has its own scratch space, because one can interrupt another.
#[derive(Clone, Copy)]
pub enum Program {
    TcIngress,
    TcEgress,
    Receive,
    Transmit,
    Drop,
    Netfilter,
    Wrap,
    Unwrap,
}

/// Working memory that would not fit on the BPF stack.
#[repr(C)]
pub struct Scratch {
    pub event: PacketEvent,
    pub key: CounterKey,
    pub snap: Snap,
    /// The address of the IP header that `snap` starts with.
    pub ip_header: u64,
    busy: u64,
}

#[inline(always)]
pub fn scratch_of(program: u32) -> Option<*mut Scratch> {
    SCRATCH.get_ptr_mut(program)
}

/// Lets `fill` put a packet in this program's scratch space. Returns whether the packet was then reported.
#[inline(always)]
pub fn with_scratch(program: Program, fill: impl FnOnce(&mut Scratch) -> bool) -> bool {
    let Some(scratch) = scratch_of(program as u32) else { return false };
    // SAFETY: the entry belongs to this CPU and program. Old kernels let a softirq re-enter a tracepoint's
    // program; `busy` turns that away, and is volatile so that the compiler keeps both writes.
    unsafe {
        let busy = &raw mut (*scratch).busy;
        if busy.read_volatile() != 0 {
            count_lost();
            return false;
        }
        busy.write_volatile(1);
        let reported = fill(&mut *scratch) && report::consider(program);
        busy.write_volatile(0);
        reported
    }
}

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

/// 0 for a namespace that is not traced.
#[inline(always)]
pub fn role_of(netns: u32) -> u32 {
    // SAFETY: the map is preallocated, so an entry stays readable even if user space removes it meanwhile.
    unsafe { NAMESPACES.get(netns) }.map_or(0, |role| *role)
}

#[inline(always)]
pub fn device_bits(ifindex: u32) -> u32 {
    // SAFETY: as in `role_of`.
    unsafe { DEVICES.get(ifindex) }.map_or(0, |bits| *bits)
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
        // SAFETY: the entry belongs to this CPU.
        unsafe { *lost += 1 };
    }
}
