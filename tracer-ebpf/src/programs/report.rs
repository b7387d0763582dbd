//! What happens to a packet once its first bytes are in a program's scratch space: parse, filter, count, report.
//!
//! The first and last stages are global functions, which take no pointers. The verifier checks such a function once,
//! but a static one again for every way to reach it, and that would make podpath several times slower to start.

use aya_ebpf::{bindings::BPF_NOEXIST, helpers::generated::bpf_ktime_get_ns};
use aya_log_ebpf::debug;
use podpath_ebpf::{
    counter::Counter,
    event::{PacketEvent, flag, hook},
    key::Ends,
    settings::Settings,
};

use crate::{
    NoContext, filter, follow,
    kernel::Skb,
    maps::{COUNTERS, Program, Scratch, count_lost, scratch_of, settings, submit},
};

const PACKET_BROADCAST: u8 = 1;
const PACKET_MULTICAST: u8 = 2;
const PACKET_OTHERHOST: u8 = 3;

static NEW_COUNTER: Counter = bytemuck::zeroed();

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// Returns whether the packet was reported. It is counted if the event has the flag `COUNTED`.
#[inline(always)]
pub fn consider(program: Program, scratch: *mut Scratch) -> bool {
    let Some(settings) = settings() else { return false };
    // SAFETY: the caller holds this scratch space, and the borrow ends before the next stage takes its own.
    pp_parse(program as u32) != 0 && select(unsafe { &mut *scratch }, settings) && pp_report(program as u32) != 0
}

#[inline(always)]
fn stage(program: u32, work: impl FnOnce(&mut Scratch, &Settings) -> bool) -> u32 {
    // SAFETY: the calling program holds this scratch space, and does not touch it during the call.
    scratch_of(program)
        .zip(settings())
        .is_some_and(|(scratch, settings)| work(unsafe { &mut *scratch }, settings))
        .into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn pp_parse(program: u32) -> u32 {
    stage(program, |scratch, settings| {
        let headers = &mut scratch.event.headers;
        scratch.snap.parse(&settings.parse, headers) && (settings.follow_all != 0 || !headers.tuple.dst.is_loopback())
    })
}

#[inline(always)]
fn select(Scratch { event, copy, .. }: &mut Scratch, settings: &Settings) -> bool {
    if follow::is_followed(event) {
        event.flags |= flag::FOLLOWED;
    } else if event.netns == 0 || event.flags & flag::COUNTED == 0 && settings.follow_all == 0 {
        return false;
    }
    let ends = Ends::of(&event.headers.tuple, settings.key_secret);
    if !filter::admits(event, copy, ends.flow(), settings) {
        return false;
    }
    event.time = now();
    event.flags & flag::COUNTED == 0 || count(event, ends, settings)
}

/// Returns whether the packet is to be reported.
#[inline(always)]
fn count(event: &mut PacketEvent, ends: Ends, settings: &Settings) -> bool {
    let drop_site = event.location as u32 ^ event.detail;
    event.counter_key = ends.at([event.netns, event.ifindex, event.hook, drop_site]);
    let Some(counter) = COUNTERS.get_ptr_mut(&event.counter_key).or_else(|| {
        // If another CPU got there first, the lookup finds its entry.
        let _ = COUNTERS.insert(&event.counter_key, &NEW_COUNTER, BPF_NOEXIST.into());
        COUNTERS.get_ptr_mut(&event.counter_key)
    }) else {
        debug!(&NoContext, "no room for a counter at device {} of namespace {}", event.ifindex, event.netns);
        count_lost();
        event.flags &= !flag::COUNTED;
        return false;
    };
    // SAFETY: the map is preallocated. A race between CPUs has one packet more or less followed, and nothing else.
    let counter = unsafe { &mut *counter };
    let notable = counter.count(&event.headers, event.time)
        || event.hook == hook::DROP
        || !counter.was_followed_since(settings.follow_anew);
    let followed = event.flags & flag::FOLLOWED != 0;
    let allowed = (notable || followed) && counter.take_allowance(event.time);
    let is_reported = allowed || followed || settings.follow_all != 0;
    if is_reported {
        event.counter = *counter;
    }
    is_reported
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn pp_report(program: u32) -> u32 {
    stage(program, |scratch, settings| {
        let (event, skb) = (&mut scratch.event, &mut scratch.copy);
        skb.take(Skb(event.skb));
        // A device takes its tc programs along to another namespace.
        if event.flags & flag::BY_TC != 0 && skb.device().namespace() != settings.node {
            return false;
        }
        // The type is that of the last receipt, which a forwarded packet shares with its way out.
        match skb.packet_type() {
            PACKET_BROADCAST | PACKET_MULTICAST => return false,
            PACKET_OTHERHOST => event.flags |= flag::OTHER_HOST,
            _ => {}
        }
        if event.flags & flag::FOLLOWED == 0 {
            follow::start(event);
            debug!(
                &NoContext,
                "following from hook {} at device {} of namespace {}", event.hook, event.ifindex, event.netns
            );
        }
        skb.read_conntrack(event);
        skb.read_details(event);
        event.cgroup = if event.netns == settings.node && event.ingress == 0 { skb.cgroup() } else { 0 };
        submit(event);
        true
    })
}
