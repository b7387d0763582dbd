//! podpath's kernel programs: the entry points. They only observe, and tc programs always return "next".
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, stmt_expr_attributes)]
#![expect(clippy::needless_borrows_for_generic_args, reason = "a map key passed by value is copied to the small stack")]

mod counters;
mod details;
mod encryption;
mod filter;
mod follow;
mod fragments;
mod handoff;
mod kernel;
mod maps;
mod netfilter;
mod observe;
mod queue;
mod report;
mod route;
mod routine;
mod scratch;
mod tier;

use aya_ebpf::{
    EbpfContext,
    bindings::TC_ACT_UNSPEC,
    macros::{btf_tracepoint, classifier, kprobe, kretprobe, map, raw_tracepoint, socket_filter},
    maps::ProgramArray,
    programs::{BtfTracePointContext, ProbeContext, RawTracePointContext, RetProbeContext, SkBuffContext, TcContext},
};
use podpath_ebpf::event::hook;

use crate::{
    kernel::{BtfPointer, Device, Skb, layout},
    route::Family,
    scratch::Program,
};

#[classifier]
fn pp_tc_ingress(ctx: TcContext) -> i32 {
    observe::at_device_hook(ctx.skb.skb, Program::TcIngress, hook::RECEIVE);
    TC_ACT_UNSPEC
}

#[classifier]
fn pp_tc_egress(ctx: TcContext) -> i32 {
    observe::at_device_hook(ctx.skb.skb, Program::TcEgress, hook::TRANSMIT);
    TC_ACT_UNSPEC
}

/// Holds `pp_socket`.
#[map]
static SOCKET_PROGRAM: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// A filter must fit in `net.core.optmem_max`, which is 20 kB on older kernels. What it calls is not charged.
#[socket_filter]
fn pp_socket_entry(ctx: SkBuffContext) -> i64 {
    // SAFETY: the call does not return unless it fails, and nothing here needs dropping.
    unsafe { SOCKET_PROGRAM.tail_call(&ctx, 0) };
    0
}

/// It returns 0, so the socket itself gets no packet.
#[socket_filter]
fn pp_socket(ctx: SkBuffContext) -> i64 {
    observe::at_device_hook(ctx.skb.skb, Program::Socket, hook::RECEIVE);
    0
}

#[btf_tracepoint(function = "netif_receive_skb")]
fn pp_receive(ctx: BtfTracePointContext) {
    observe::at_tracepoint(BtfPointer(ctx.arg(0)), Program::Receive, hook::RECEIVE);
}

#[btf_tracepoint(function = "net_dev_queue")]
fn pp_transmit(ctx: BtfTracePointContext) {
    observe::at_tracepoint(BtfPointer(ctx.arg(0)), Program::Transmit, hook::TRANSMIT);
}

#[raw_tracepoint(tracepoint = "kfree_skb")]
fn pp_drop(ctx: RawTracePointContext) {
    // The verifier knows this constant, so on an older kernel it never sees the argument that is not there.
    let reason = (layout!(has_drop_reasons) != 0).then(|| ctx.arg(2));
    observe::at_drop(Skb(ctx.arg(0)), ctx.arg(1), reason);
}

#[raw_tracepoint(tracepoint = "qdisc_dequeue")]
fn pp_dequeue(ctx: RawTracePointContext) {
    queue::on_dequeue(Skb(ctx.arg(3)), ctx.arg(2));
}

#[raw_tracepoint(tracepoint = "fib_table_lookup")]
fn pp_table4(ctx: RawTracePointContext) {
    route::table4(ctx.arg(0), ctx.arg(1), ctx.arg(2), ctx.arg(3));
}

#[raw_tracepoint(tracepoint = "fib6_table_lookup")]
fn pp_table6(ctx: RawTracePointContext) {
    route::table6(ctx.arg(0), ctx.arg(1), ctx.arg(2), ctx.arg(3));
}

#[kprobe]
fn pp_rule4(ctx: ProbeContext) -> u32 {
    route::rule(Family::V4, argument(&ctx, 0), argument(&ctx, 1));
    0
}

#[kprobe]
fn pp_rule6(ctx: ProbeContext) -> u32 {
    route::rule(Family::V6, argument(&ctx, 0), argument(&ctx, 1));
    0
}

#[kprobe]
fn pp_hook_enter(ctx: ProbeContext) -> u32 {
    netfilter::enter(&ctx, Skb(argument(&ctx, 0)), argument(&ctx, 1));
    0
}

#[kretprobe]
fn pp_hook_leave(ctx: RetProbeContext) -> u32 {
    netfilter::leave(&ctx);
    0
}

#[kprobe]
fn pp_nft_rule(ctx: ProbeContext) -> u32 {
    netfilter::rule_acts(argument(&ctx, 0), argument(&ctx, 2));
    0
}

#[kprobe]
fn pp_vxlan_xmit(ctx: ProbeContext) -> u32 {
    observe::at_tunnel(Skb(argument(&ctx, 0)), Device(argument(&ctx, 1)), Program::Encapsulate, hook::ENCAPSULATE);
    0
}

#[kprobe]
fn pp_vxlan_rcv(ctx: ProbeContext) -> u32 {
    let skb = Skb(argument(&ctx, 1));
    observe::at_tunnel(skb, skb.device(), Program::Decapsulate, hook::DECAPSULATE);
    0
}

#[inline(always)]
fn argument(ctx: &ProbeContext, index: usize) -> u64 {
    ctx.arg(index).unwrap_or(0)
}

/// aya-log wants a context, and uses nothing of it.
struct NoContext;

impl EbpfContext for NoContext {
    fn as_ptr(&self) -> *mut core::ffi::c_void {
        core::ptr::null_mut()
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // No path leads here: the verifier would refuse the loop.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
