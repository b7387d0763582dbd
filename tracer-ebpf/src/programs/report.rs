//! The stages that a packet goes through at every hook: capture, parse, filter, count and report.
//!
//! Parsing and reporting are global functions, which take no pointers. The verifier checks a global function once, but
//! a static one again for every path that reaches it, and that would make podpath several times slower to start.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_log_ebpf::debug;
use podpath_ebpf::{
    event::{SkbEvent, flag, hook, kind},
    key::EndpointHashes,
    settings::Settings,
    table::Table,
};

use crate::{
    NoContext,
    counters::{Counters, pp_counter_place},
    encryption, filter, follow, fragments,
    kernel::{Skb, copy},
    maps::{count_lost, count_lost_packet, settings, submit_packet, submit_packet_with_bytes},
    scratch::{Program, Scratch, scratch_of},
    tier,
};

const PACKET_BROADCAST: u8 = 1;
const PACKET_MULTICAST: u8 = 2;
const PACKET_OTHERHOST: u8 = 3;

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// Lets `capture` put a packet in the program's scratch space, and runs the stages on it. The packet is counted if
/// `capture` sets the flag `COUNTED`. Returns whether the packet was reported.
#[inline(always)]
pub fn process(program: Program, capture: impl FnOnce(&mut Scratch) -> bool) -> bool {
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
        let reported = capture(&mut *scratch) && run_stages(program, scratch);
        busy.write_volatile(0);
        reported
    }
}

#[inline(always)]
fn run_stages(program: Program, scratch: *mut Scratch) -> bool {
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
        let event = &mut scratch.event;
        if !scratch.snap.parse(&settings.parse, &mut event.headers)
            || settings.follow_all == 0 && event.headers.tuple.dst.is_loopback()
        {
            return false;
        }
        if event.headers.fragment_id != 0 && !fragments::complete(event, settings) {
            return false;
        }
        if event.headers.ciphertext != 0 && event.netns == settings.node {
            encryption::on_ciphertext(event);
        }
        true
    })
}

/// Filters and counts the packet. Returns whether it is to be reported.
#[inline(always)]
fn select(Scratch { event, skb, .. }: &mut Scratch, settings: &Settings) -> bool {
    if follow::is_followed(event) {
        event.flags |= flag::FOLLOWED;
    } else if event.netns == 0 || event.flags & flag::COUNTED == 0 && settings.follow_all == 0 {
        return false;
    }
    let hashes = EndpointHashes::of(&event.headers.tuple, settings.key_secret);
    // An encrypted packet may hold one that the filter admits, so its drop is always reported.
    let is_dropped_ciphertext =
        |event: &SkbEvent| event.hook == hook::DROP && event.headers.ciphertext != 0 && event.netns == settings.node;
    if !filter::admits(event, skb, hashes.flow(), settings) && !is_dropped_ciphertext(event) {
        return false;
    }
    event.time = now();
    event.flags & flag::COUNTED == 0 || count(event, hashes, settings)
}

/// Returns whether the packet is to be reported.
#[inline(always)]
fn count(event: &mut SkbEvent, hashes: EndpointHashes, settings: &Settings) -> bool {
    let drop_site = event.location as u32 ^ event.detail;
    event.counter_key = hashes.counter([event.netns, event.ifindex, event.hook, drop_site]);
    let place = pp_counter_place(event.counter_key, event.time);
    event.counter_place = place.into();
    let Some(entry) = Counters(settings).entry(place) else {
        debug!(&NoContext, "no room for a counter at device {} of namespace {}", event.ifindex, event.netns);
        count_lost_packet(event);
        event.flags &= !flag::COUNTED;
        return false;
    };
    // SAFETY: array entries live as long as the program. At worst, a race between CPUs follows one packet more or fewer.
    let counter = unsafe { &mut (*entry).counter };
    if event.hook != hook::DROP && counter.would_lose_totals(&event.headers, event.time) {
        event.kind = kind::REPLACED_COUNTER;
        copy(&mut event.counter, counter);
        submit_packet(event);
        event.kind = kind::PACKET;
    }
    let notable = counter.is_notable(&event.headers, event.time)
        || event.hook == hook::DROP
        || !counter.was_followed_since(settings.follow_again_from);
    counter.count(&event.headers, event.time);
    let followed = event.flags & flag::FOLLOWED != 0;
    let allowed = (notable || followed) && counter.take_quota(&event.headers, event.time);
    let is_reported = allowed || followed || settings.follow_all != 0;
    if is_reported {
        copy(&mut event.counter, counter);
    }
    is_reported
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn pp_report(program: u32) -> u32 {
    stage(program, |scratch, settings| {
        let (event, skb) = (&mut scratch.event, &mut scratch.skb);
        skb.open(Skb(event.skb));
        // A device keeps its tc programs when it is moved out of the node's namespace.
        if event.flags & flag::BY_TC != 0 && skb.device().namespace() != settings.node {
            return false;
        }
        // The type is set on receipt, and a forwarded packet still has it when it is transmitted.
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
        if tier::is_counting() {
            event.flags |= flag::WHILE_COUNTING;
        }
        skb.read_conntrack(event);
        skb.read_details(event);
        event.cgroup = if event.netns == settings.node && event.ingress == 0 { skb.cgroup() } else { 0 };
        if event.netns == settings.node {
            encryption::on_report(event, skb);
        } else if event.hook == hook::TRANSMIT && event.flags & flag::WHILE_COUNTING != 0 {
            encryption::on_leaving_pod(event);
        }
        follow::note_queueing(event, skb.length());
        if event.flags & flag::FOLLOWED == 0 && event.headers.may_be_dns() {
            submit_packet_with_bytes(scratch.event_with_bytes());
        } else {
            submit_packet(event);
        }
        true
    })
}
