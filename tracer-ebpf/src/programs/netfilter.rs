//! Netfilter hook verdicts, from the entry and the return of `nf_hook_slow`.
//!
//! Hooks nest and tasks move between CPUs, so a call is identified by its stack pointer. The packet is reported at the
//! entry: by the return, a dropped one is already freed.

use aya_ebpf::{
    bindings::{BPF_ANY, pt_regs},
    macros::map,
    maps::LruHashMap,
    programs::{ProbeContext, RetProbeContext},
};
use podpath_ebpf::event::{FirewallRuleEvent, VerdictEvent, hook, kind};

use crate::{
    follow,
    kernel::{Skb, layout, namespace, read},
    maps::{count_lost, is_traced, settings, submit},
    observe::may_report_uncounted,
    report::{self, now},
    scratch::Program,
};

/// The id of each call in progress, by the stack pointer at its entry.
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
    // If the kernel missed an earlier call's return, its entry is still here and would be taken for this call's.
    take_call(frame);
    let Some(settings) = settings().filter(|settings| may_report_uncounted(skb, settings)) else { return };
    let netns = namespace(read(state + layout!(hook_state_net)));
    if !is_traced(netns, settings) || !skb.is_ip() {
        return;
    }
    let call = now() ^ frame << 32;
    let reported = report::process(Program::Netfilter, |scratch| {
        let family: u8 = read(state + layout!(hook_state_family));
        let number: u8 = read(state + layout!(hook_state_hook));
        let event = scratch.begin(skb, hook::NETFILTER, netns, skb.device().ifindex());
        (event.detail, event.location) = (u32::from(family) << 8 | u32::from(number), call);
        scratch.capture(skb.bytes())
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

/// Called for the expressions that can end a rule: verdicts, verdict maps, rejects, NAT, marks and iptables targets.
///
/// A rule is a header word followed by its expressions, so the header is the word before this expression whose length
/// ends where the expression does. These are module types that older kernels have no BTF for. User space trusts a
/// handle only if it names a rule that the packet can have matched.
#[inline(always)]
pub fn rule_acts(expression: u64, packet_info: u64) {
    /// `nft_expr_ops.size` follows two function pointers.
    const SIZE_OFFSET: u64 = 16;
    const MAX_RULE_WORDS: u64 = 96;

    let skb = Skb(read(packet_info));
    if !follow::may_be_followed(skb) {
        return;
    }
    let size = u64::from(read::<u32>(read::<u64>(expression) + SIZE_OFFSET));
    for words_before in 0..MAX_RULE_WORDS {
        let header: u64 = read(expression - 8 * (words_before + 1));
        if let Some(handle) = handle_in(header, 8 * words_before + size) {
            return submit(&FirewallRuleEvent { kind: kind::FIREWALL_RULE, handle, skb: skb.0 });
        }
    }
}

/// From Linux 5.17 a header is `is_last:1, length:12, handle:42`, and before that
/// `handle:42, generation:2, length:12, has_comment:1`. No table counts its handles beyond 31 bits.
#[inline(always)]
fn handle_in(header: u64, length: u64) -> Option<u32> {
    const NEW_HANDLE: u64 = 0x7fff_ffff << 13;
    const OLD_FREE_BITS: u64 = 0x7fff_ffff | 3 << 42 | 1 << 56;
    let handle = if header & !NEW_HANDLE == length << 1 {
        header >> 13
    } else if header & !OLD_FREE_BITS == length << 44 {
        header
    } else {
        0
    };
    Some(handle as u32).filter(|&handle| handle != 0)
}
