//! Netfilter hook verdicts, from the entry and the return of `nf_hook_slow`.
//!
//! Hooks nest and tasks move between CPUs, so a call is known by its stack pointer. The packet is reported at the
//! entry: by the return, a dropped one is already freed.

use aya_ebpf::{
    bindings::{BPF_ANY, pt_regs},
    macros::map,
    maps::LruHashMap,
    programs::{ProbeContext, RetProbeContext},
};
use podpath_ebpf::event::{VerdictEvent, hook, kind};

use crate::{
    kernel::{Skb, layout, namespace, read},
    maps::{Program, count_lost, role_of, settings, submit, with_scratch},
    observe::may_report_in_passing,
    report::now,
};

/// Stack pointer at entry to the call's name.
#[map]
static HOOK_CALLS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(4096, 0);

/// x86 has popped the return address by the time a return probe runs.
const POPPED_ON_RETURN: u64 = if cfg!(bpf_target_arch = "x86_64") { 8 } else { 0 };

#[inline(always)]
fn stack_pointer(registers: *mut pt_regs) -> u64 {
    // SAFETY: a probe's context is the saved registers.
    let registers = unsafe { &*registers };
    #[cfg(bpf_target_arch = "x86_64")]
    return registers.rsp;
    #[cfg(bpf_target_arch = "aarch64")]
    return registers.sp;
}

#[inline(always)]
pub fn enter(ctx: &ProbeContext, skb: Skb, state: u64) {
    let frame = stack_pointer(ctx.regs);
    // A return that the kernel missed must not lend its entry to this call.
    take_call(frame);
    if !settings().is_some_and(|settings| may_report_in_passing(skb, settings)) {
        return;
    }
    let netns = namespace(read(state + layout!(hook_state_net)));
    if role_of(netns) == 0 || !skb.is_ip() {
        return;
    }
    let call = now() ^ frame << 32;
    let reported = with_scratch(Program::Netfilter, |scratch| {
        let family: u8 = read(state + layout!(hook_state_family));
        let number: u8 = read(state + layout!(hook_state_hook));
        let event = scratch.begin(skb, hook::NETFILTER, netns, skb.device().ifindex());
        (event.detail, event.location) = (u32::from(family) << 8 | u32::from(number), call);
        scratch.copy(skb, skb.network_header())
    });
    if reported && HOOK_CALLS.insert(frame, call, BPF_ANY.into()).is_err() {
        count_lost();
    }
}

#[inline(always)]
pub fn leave(ctx: &RetProbeContext) {
    if let Some(call) = take_call(stack_pointer(ctx.regs) - POPPED_ON_RETURN) {
        submit(&VerdictEvent { kind: kind::VERDICT, result: ctx.ret(), call });
    }
}

#[inline(always)]
fn take_call(frame: u64) -> Option<u64> {
    // SAFETY: the map is preallocated, and only this stack uses this key.
    let call = *unsafe { HOOK_CALLS.get(frame) }?;
    let _ = HOOK_CALLS.remove(frame);
    Some(call)
}
