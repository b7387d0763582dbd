//! The maps, and the way out to user space.

use aya_ebpf::{
    bindings::BPF_RB_NO_WAKEUP,
    macros::map,
    maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf},
};
use podpath_ebpf::{
    counter::{self, Counter},
    event::PacketEvent,
    parse::Snap,
    settings::Settings,
};

use crate::{details::SkbCopy, report};

pub const SIZED_BY_LOADER: u32 = 0;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(SIZED_BY_LOADER, 0);
/// Events that found no room.
#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
/// The inodes of the pods' namespaces.
#[map]
static PODS: HashMap<u32, u8> = HashMap::with_max_entries(4096, 0);
#[map]
static TUNNELS: HashMap<u32, u8> = HashMap::with_max_entries(1024, 0);
#[map]
pub static COUNTERS: LruHashMap<u64, Counter> = LruHashMap::with_max_entries(SIZED_BY_LOADER, 0);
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
    pub snap: Snap,
    busy: u64,
    /// Last, so that the verifier refuses a kernel whose skb would not fit.
    pub copy: SkbCopy,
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
        let reported = fill(&mut *scratch) && report::consider(program, scratch);
        busy.write_volatile(0);
        reported
    }
}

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
